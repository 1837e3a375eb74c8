#include "group/agreement.hpp"

#include <map>
#include <sstream>

namespace pytorch_mpi {
namespace {

// The call on one line, then a pair of sizes for each rank.
std::string encode(const Collective& call) {
  const Description description = call.description(call);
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

}  // namespace

std::optional<std::string> find_disagreement(Context& context, const Collective& call) {
  const Members& group = context.members;
  std::vector<Description> descriptions;
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (const std::string& text :
       context.all_gather_text(CallKind::kDebugComparison, encode(call))) {
    descriptions.push_back(decode(text));
    ranks_by_call[descriptions.back().text].push_back(group.world_rank(descriptions.size() - 1));
  }

  if (ranks_by_call.size() > 1) {
    std::string message = "the ranks disagree:";
    for (const auto& [text, ranks] : ranks_by_call) {
      message += "\n  " + name_ranks(ranks) + " called " + text;
    }
    return message;
  }
  for (size_t from = 0; from < descriptions.size(); ++from) {
    for (size_t to = 0; to < descriptions[from].sent.size(); ++to) {
      const size_t sent = descriptions[from].sent[to],
                   expected = descriptions[to].received.at(from);
      if (sent == expected) continue;
      return c10::str("the ranks disagree: rank ", group.world_rank(from), " sends ", sent,
                      " bytes to rank ", group.world_rank(to), ", which expects ", expected, ".");
    }
  }
  return std::nullopt;
}

}  // namespace pytorch_mpi
