#include "core/executor/call_check.hpp"

#include <utility>

#include "core/base/errors.hpp"

namespace pytorch_mpi {
namespace {

constexpr const char* kOperationNames[] = {"",    "SUM",  "AVG", "PRODUCT", "MIN",
                                           "MAX", "BAND", "BOR", "BXOR"};

// A notice is the header that a message of the call would have, and then the error, if any.
std::string encode(const Header& header, const std::string& error) {
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + error;
}

}  // namespace

void CallCheck::begin(const Call& call) {
  call_ = &call;
  recent_[++number_ % recent_.size()] = call.signature;
  has_announced_ = false;
  // A rank that never waits must still read them, while it remembers the calls that they mean.
  if (number_ % (recent_.size() / 2) == 0) check_notices();
}

Header CallCheck::header_for(int peer, size_t bytes, bool is_frame) const {
  const Label label{call_->signature,       signature_of(number_ - 1), call_->bytes_to(peer),
                    call_->origin.callback, call_->bytes_from(peer),   call_->origin.overtakes};
  return Header::with(number_, bytes, label, is_frame);
}

void CallCheck::check(int peer, const Header& header, bool has_expected_size) {
  compare(peer, header);
  if (header.call == number_ && has_expected_size) return;
  const Label label = header.label_as<Label>();
  if (calls_since(header) == -1) report(own_side(peer), {peer, describe(label.previous, "")});
  if (header.call == number_) {
    const char* difference = ", with other sizes for the remaining ranks";
    report(own_side(peer), {peer, describe(label, members_.rank()) + difference});
  }
  const char* when = is_for_a_later_call(header) ? "something else, and later " : "";
  report(own_side(peer), {peer, when + describe(label, members_.rank())});
}

// Says nothing about a call that this rank has not made, or has forgotten.
void CallCheck::compare(int peer, const Header& header) {
  const Label label = header.label_as<Label>();
  const int32_t age = calls_since(header);
  if (age < 0 || age >= static_cast<int32_t>(recent_.size())) return;
  if (age == 0) compare_origins(peer, label);
  const Signature& own = signature_of(header.call);
  const bool sizes_fit =
      age > 0 || (label.sends == call_->bytes_from(peer) && label.expects == call_->bytes_to(peer));
  if (label.signature == own && sizes_fit) return;
  report(age == 0 ? own_side(peer) : Side{members_.rank(), describe(own, "")},
         {peer, describe(label, members_.rank())});
}

void CallCheck::compare_origins(int peer, const Label& label) {
  const Origin own = call_->origin;
  if (own.callback == label.callback || !(own.overtakes || label.overtakes)) return;
  const auto from = [](uint16_t callback) {
    return callback ? " from a future's callback (number " + std::to_string(callback) + ")"
                    : " outside any callback";
  };
  report({members_.rank(), own_side(peer).call + from(own.callback)},
         {peer, describe(label, members_.rank()) + from(label.callback)},
         " Timing has decided that order here. Wait for a callback that calls on this group, as "
         "with future.then(callback).wait(), before the group's next call.");
}

void CallCheck::check_notices() {
  std::vector<Notice> notices = std::exchange(early_notices_, {});
  while (auto notice = members_.next_notice()) notices.push_back(std::move(*notice));
  for (Notice& notice : notices) {
    Header header;
    std::memcpy(&header, notice.content.data(), sizeof header);
    if (is_for_a_later_call(header)) {
      early_notices_.push_back(std::move(notice));
    } else if (notice.content.size() > sizeof header) {
      throw OutOfStepError(notice.content.substr(sizeof header));
    } else {
      compare(notice.peer, header);
      stalled_in_[notice.peer] = header.call;
    }
  }
}

void CallCheck::announce_stall() {
  if (std::exchange(has_announced_, true)) return;
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (peer != members_.rank()) members_.notify(peer, encode(header_for(peer, 0), ""));
  }
}

std::vector<int> CallCheck::silent_peers() const {
  std::vector<int> silent;
  for (int peer = 0; peer < members_.size(); ++peer) {
    const auto notice = stalled_in_.find(peer);
    const bool is_stalled = notice != stalled_in_.end() && notice->second == number_;
    if (peer != members_.rank() && !is_stalled) silent.push_back(peer);
  }
  return silent;
}

CallCheck::Side CallCheck::own_side(int peer) const {
  return {members_.rank(), describe(header_for(peer, 0).label_as<Label>(), peer)};
}

// "all_reduce(8 bytes of float32, SUM)".
std::string CallCheck::describe(const Signature& signature, const std::string& sizes) const {
  std::string text = std::string(name_of(signature.kind)) + "(";
  if (signature.type != Signature::kNoType) text += sizes + name_type_(signature.type);
  if (signature.operation != Operation::kNone) {
    text += std::string(", ") + kOperationNames[static_cast<int>(signature.operation)];
  }
  if (signature.root != Signature::kNoRoot) {
    text += ", root " + std::to_string(members_.world_rank(signature.root));
  }
  return text + ")";
}

std::string CallCheck::describe(const Label& label, int peer) const {
  const std::string sends = std::to_string(label.sends) + " bytes ";
  if (label.sends == label.expects) return describe(label.signature, sends + "of ");
  return describe(label.signature, sends + "to " + name_ranks({members_.world_rank(peer)}) +
                                       " and " + std::to_string(label.expects) + " from it, of ");
}

void CallCheck::report(Side own, Side other, const char* remedy) {
  if (own.rank > other.rank) std::swap(own, other);
  std::string error = "the ranks' calls differ:";
  for (const Side& side : {own, other}) {
    error += "\n  " + name_ranks({members_.world_rank(side.rank)}) + " called " + side.call;
  }
  error += "\nEvery rank of a group must make the same calls, in the same order.";
  error += remedy;
  for (int peer = 0; peer < members_.size(); ++peer) {
    if (peer != members_.rank()) members_.notify(peer, encode(header_for(peer, 0), error));
  }
  throw OutOfStepError(error);
}

}  // namespace pytorch_mpi
