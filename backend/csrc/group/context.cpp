#include "group/context.hpp"

namespace pytorch_mpi {
namespace {

template <typename T>
Span bytes_of(T* items, size_t count) {
  return {reinterpret_cast<std::byte*>(items), count * sizeof(T)};
}

}  // namespace

void Context::run(Call call) const {
  call.device = device;
  call.signature.overtaken_by = overtaken_by;
  executor.start(call, choose(call, rank(), topology), bounded(timeout));
  executor.finish();
}

std::vector<std::string> Context::all_gather_text(CallKind kind, std::string text) const {
  const Context on_host{members, topology, executor, nullptr, timeout, overtaken_by};
  uint64_t length = text.size();
  std::vector<uint64_t> lengths(size());
  on_host.run({{kind},
               {},
               {},
               Spans(size(), bytes_of(&length, 1)),
               split_evenly(bytes_of(lengths.data(), size()), size())});

  std::vector<std::string> texts(size());
  Spans outputs(size());
  for (int peer = 0; peer < size(); ++peer) {
    texts[peer].resize(lengths[peer]);
    outputs[peer] = bytes_of(texts[peer].data(), lengths[peer]);
  }
  on_host.run({{kind}, {}, {}, Spans(size(), bytes_of(text.data(), text.size())), outputs});
  return texts;
}

// A peer with a newer PyTorch may have a type that this one lacks.
std::string name_type(uint8_t code) {
  if (code >= static_cast<uint8_t>(c10::ScalarType::Undefined))
    return "type " + std::to_string(code);
  try {
    return std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(code)).first);
  } catch (const std::exception&) {
    return c10::toString(static_cast<c10::ScalarType>(code));
  }
}

}  // namespace pytorch_mpi
