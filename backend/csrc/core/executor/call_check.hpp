// Finds ranks whose calls differ, and names both calls.
//
// Every message is labelled with its sender's call, and its receiver compares that with its own.
// Ranks that differ can also wait for each other with no message between them, as when each takes
// the other for the root. So a rank that is stalled tells all others which call it is in.
#pragma once

#include <map>

#include "core/base/call.hpp"
#include "core/transports/transport.hpp"

namespace pytorch_mpi {

class CallCheck {
 public:
  CallCheck(Members& members, TypeNamer name_type) : members_(members), name_type_(name_type) {}

  // `call` must last until the next begin().
  void begin(const Call& call);
  Header header_for(int peer, size_t bytes, bool is_frame = false) const;
  bool is_for_a_later_call(const Header& header) const { return calls_since(header) < 0; }

  // These two tell the other ranks of a difference, and throw.
  void check(int peer, const Header& header, bool has_expected_size);
  void check_notices();

  // Once in a call, however often it is asked to.
  void announce_stall();
  // The peers that have not said that they are stalled in this call.
  std::vector<int> silent_peers() const;

 private:
  struct Label {
    Signature signature;
    Signature previous;  // Of a rank that took this call for one in which it only sends.
    uint64_t sends : 48;
    uint64_t callback : 16;
    uint64_t expects : 48;
    uint64_t overtakes : 1;
  };
  struct Side {
    int rank;
    std::string call;
  };

  int32_t calls_since(const Header& header) const { return number_ - header.call; }
  const Signature& signature_of(uint32_t number) const { return recent_[number % recent_.size()]; }
  void compare(int peer, const Header& header);
  void compare_origins(int peer, const Label& label);
  Side own_side(int peer) const;
  std::string describe(const Signature& signature, const std::string& sizes) const;
  std::string describe(const Label& label, int peer) const;
  [[noreturn]] void report(Side own, Side other, const char* remedy = "");

  Members& members_;
  const TypeNamer name_type_;
  const Call* call_ = nullptr;
  uint32_t number_ = 0;
  bool has_announced_ = false;
  std::map<int, uint32_t> stalled_in_;  // By peer, the call of its latest notice.
  std::array<Signature, 256> recent_{};
  std::vector<Notice> early_notices_;  // About calls that this rank has not made yet.
};

}  // namespace pytorch_mpi
