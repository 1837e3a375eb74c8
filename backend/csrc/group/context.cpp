#include "group/context.hpp"

#include <cmath>

#include "mpi/runtime.hpp"

namespace pytorch_mpi {
namespace {

template <typename T>
Span bytes_of(T* items, size_t count) {
  return {reinterpret_cast<std::byte*>(items), count * sizeof(T)};
}

std::string describe(CallKind kind, const Choice& choice, const Topology& topology) {
  const Layout& layout = topology.layout;
  const std::string text = c10::str(name_of(kind), " of ", layout.size(), " ranks: ", choice.name(),
                                    ", in pieces of up to ", choice.piece_bytes, " bytes");
  if (layout.machines() == 1) return text;
  return c10::str(text, ", between ", layout.machines(), " machines at ",
                  std::lround(topology.link_rate * 8e-6),
                  " Mbit/s, compression: ", kCodecNames[static_cast<int>(choice.codec)]);
}

}  // namespace

void Context::run(Call call) const {
  if (defer) {
    call.word_bytes = word_bytes(call.signature.type);
    CopyPlan plan = plan_copies(call, choose(call, rank(), topology), rank(), kWindowBytes);
    return (*defer)(std::move(call), std::move(plan));
  }
  start(call);
  executor.finish();
}

void Context::start(Call& call) const {
  call.device = device;
  call.word_bytes = word_bytes(call.signature.type);
  call.origin = origin;
  const Choice choice = choose(call, rank(), topology);
  if (logged && size() > 1) {
    const auto [line, is_new] = logged->insert(describe(call.signature.kind, choice, topology));
    if (is_new) runtime::log(*line);
  }
  executor.start(call, choice, bounded(timeout));
}

std::vector<std::string> Context::all_gather_text(CallKind kind, std::string text) const {
  Context on_host = *this;
  on_host.device = nullptr;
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
