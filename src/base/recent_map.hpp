#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <utility>

namespace roost {

// A map that forgets its oldest entries.
template <typename Key, typename Value>
class RecentMap {
 public:
  explicit RecentMap(std::size_t capacity) : capacity_(capacity) {}

  // It does nothing if the key is already there.
  void insert(const Key& key, Value value) {
    if (!entries_.emplace(key, std::move(value)).second) return;
    order_.push_back(key);
    if (order_.size() > capacity_) {
      entries_.erase(order_.front());
      order_.pop_front();
    }
  }

  void erase(const Key& key) {
    if (entries_.erase(key) > 0) std::erase(order_, key);
  }

  const Value* find(const Key& key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : &found->second;
  }

 private:
  std::size_t capacity_;
  std::map<Key, Value> entries_;
  std::deque<Key> order_;  // It has exactly the keys of `entries_`, oldest first.
};

}  // namespace roost
