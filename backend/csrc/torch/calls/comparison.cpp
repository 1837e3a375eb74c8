// How ranks compare what they have called, in words.
#include <map>
#include <sstream>

#include "comm/collective_queue.hpp"
#include "torch/calls/tensor_call.hpp"

namespace pytorch_mpi {
namespace {

// The call on one line, then a pair of sizes for each rank.
std::string encode(const TensorCall& call) {
  Description description =
      call.description ? call.description(call) : Description{describe(call.tensors_read())};
  if (call.root != Signature::kNoRoot) description.text += c10::str(", root ", call.root);
  std::string text = c10::str(call.kind.name(), "(", description.text, ")\n");
  for (size_t peer = 0; peer < description.sent.size(); ++peer) {
    text += c10::str(description.sent[peer], " ", description.received[peer], " ");
  }
  return text;
}

Description decode(const std::string& text) {
  std::istringstream stream(text);
  Description description;
  std::getline(stream, description.text);
  for (size_t sent, received; stream >> sent >> received;) {
    description.sent.push_back(sent);
    description.received.push_back(received);
  }
  return description;
}

// All ranks find the same.
void require_agreement(const Members& group, const std::vector<std::string>& texts) {
  std::vector<Description> descriptions;
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (const std::string& text : texts) {
    descriptions.push_back(decode(text));
    ranks_by_call[descriptions.back().text].push_back(group.world_rank(descriptions.size() - 1));
  }

  if (ranks_by_call.size() > 1) {
    std::string message = "the ranks disagree:";
    for (const auto& [text, ranks] : ranks_by_call) {
      message += "\n  " + name_ranks(ranks) + " called " + text;
    }
    throw RefusedError(message);
  }
  for (size_t from = 0; from < descriptions.size(); ++from) {
    for (size_t to = 0; to < descriptions[from].sent.size(); ++to) {
      const size_t sent = descriptions[from].sent[to],
                   expected = descriptions[to].received.at(from);
      if (sent == expected) continue;
      throw RefusedError(c10::str("the ranks disagree: rank ", group.world_rank(from), " sends ",
                                  sent, " bytes to rank ", group.world_rank(to), ", which expects ",
                                  expected, "."));
    }
  }
}

template <typename T>
Span bytes_of(T* items, size_t count) {
  return {reinterpret_cast<std::byte*>(items), count * sizeof(T)};
}

}  // namespace

std::string describe(const Tensors& tensors) {
  std::string text;
  for (const at::Tensor& tensor : tensors)
    text += c10::str(text.empty() ? "" : ", ", type_name(tensor), tensor.sizes());
  return text;
}

Call TextGather::part(CallKind kind, const Context& context, size_t index) {
  const int size = context.size();
  if (index == 0) {
    lengths.assign(size, own.size());
    const Spans outputs = split_evenly(bytes_of(lengths.data(), size), size);
    return {{kind}, {}, {}, Spans(size, outputs[context.rank()]), outputs};
  }
  Spans outputs;
  all.resize(size);
  for (int peer = 0; peer < size; ++peer) {
    all[peer].resize(lengths[peer]);
    outputs.push_back(bytes_of(all[peer].data(), lengths[peer]));
  }
  return {{kind}, {}, {}, Spans(size, bytes_of(own.data(), own.size())), outputs};
}

void compare_first(TensorCall& call) {
  call.is_small = false;
  call.parts += TextGather::kParts;
  call.part = [part = std::move(call.part), texts = TextGather{encode(call), {}, {}}](
                  const TensorCall& call, const Context& context, size_t index) mutable {
    if (index < TextGather::kParts) return texts.part(CallKind::kDebugComparison, context, index);
    if (index == TextGather::kParts) require_agreement(context.members, texts.all);
    return part(call, context, index - TextGather::kParts);
  };
}

}  // namespace pytorch_mpi
