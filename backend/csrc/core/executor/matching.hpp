// Receives, or messages, that wait for their match. Finding one does not visit the others.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

namespace pytorch_mpi {

constexpr int kAnySource = -1;

template <typename Item>
class Unmatched {
 public:
  // Of several that fit, the one with the lowest `order` is taken.
  void add(int tag, int peer, uint64_t order, Item item) {
    items_.emplace(Key{tag, peer, order}, std::move(item));
  }
  void remove(int tag, int peer, uint64_t order) { items_.erase({tag, peer, order}); }

  // Either side may be kAnySource.
  std::optional<Item> take(int tag, int peer) {
    auto best = items_.end();
    auto first = items_.lower_bound({tag, kAnySource, 0});
    while (first != items_.end() && std::get<0>(first->first) == tag) {
      const auto [its_tag, its_peer, order] = first->first;
      const bool fits = peer == kAnySource || its_peer == kAnySource || its_peer == peer;
      if (fits && (best == items_.end() || order < std::get<2>(best->first))) best = first;
      if (peer != kAnySource && its_peer >= peer) break;
      first = items_.lower_bound({tag, peer == kAnySource ? its_peer + 1 : peer, 0});
    }
    if (best == items_.end()) return std::nullopt;
    return std::move(items_.extract(best).mapped());
  }

 private:
  using Key = std::tuple<int, int, uint64_t>;
  std::map<Key, Item> items_;
};

}  // namespace pytorch_mpi
