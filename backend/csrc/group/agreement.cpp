#include "group/agreement.hpp"

#include <map>
#include <sstream>

namespace pytorch_mpi {
namespace {

// The call on one line, then a pair of sizes for each rank.
std::string encode(const Collective& call) {
  const Signature signature = call.signature(call);
  std::string text = c10::str(call.kind.name(), "(", signature.text, ")\n");
  for (size_t peer = 0; peer < signature.sent.size(); ++peer) {
    text += c10::str(signature.sent[peer], " ", signature.received[peer], " ");
  }
  return text;
}

Signature decode(const std::string& text) {
  std::istringstream stream(text);
  Signature signature;
  std::getline(stream, signature.text);
  for (size_t sent, received; stream >> sent >> received;) {
    signature.sent.push_back(sent);
    signature.received.push_back(received);
  }
  return signature;
}

}  // namespace

std::optional<std::string> find_disagreement(algorithms::Context& context, const Collective& call) {
  const Communicator& group = context.communicator;
  std::vector<Signature> signatures;
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (const std::string& text : algorithms::all_gather_text(context, encode(call))) {
    signatures.push_back(decode(text));
    ranks_by_call[signatures.back().text].push_back(group.world_rank(signatures.size() - 1));
  }

  if (ranks_by_call.size() > 1) {
    std::string message = "the ranks disagree:";
    for (const auto& [text, ranks] : ranks_by_call) {
      message += "\n  " + name_ranks(ranks) + " called " + text;
    }
    return message;
  }
  for (size_t from = 0; from < signatures.size(); ++from) {
    for (size_t to = 0; to < signatures[from].sent.size(); ++to) {
      const size_t sent = signatures[from].sent[to], expected = signatures[to].received.at(from);
      if (sent == expected) continue;
      return c10::str("the ranks disagree: rank ", group.world_rank(from), " sends ", sent,
                      " bytes to rank ", group.world_rank(to), ", which expects ", expected, ".");
    }
  }
  return std::nullopt;
}

}  // namespace pytorch_mpi
