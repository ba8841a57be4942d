#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/bytes.hpp"

namespace roost::collective {

// Lends pieces of one block of memory to the chunks of an all-reduce. It prefers those that were
// used last, which are still in the cache.
class Slots {
 public:
  Slots(Bytes memory, std::size_t slot_size) : memory_(std::move(memory)), slot_size_(slot_size) {}

  // If all are in use, this allocates.
  Bytes take(std::uint64_t chunk, std::size_t size) {
    if (free_.empty() && fresh_ + slot_size_ > memory_.size()) return Bytes::allocate(size);
    const std::size_t offset =
        free_.empty() ? std::exchange(fresh_, fresh_ + slot_size_) : free_.back();
    if (!free_.empty()) free_.pop_back();
    used_.emplace_back(chunk, offset);
    return memory_.slice(offset, size);
  }

  void free_those_before(std::uint64_t chunk) {
    std::erase_if(used_, [&](const auto& slot) {
      if (slot.first < chunk) free_.push_back(slot.second);
      return slot.first < chunk;
    });
  }

 private:
  Bytes memory_;
  std::size_t slot_size_;
  std::size_t fresh_ = 0;  // The memory from here on has not been used.
  std::vector<std::pair<std::uint64_t, std::size_t>> used_;  // Chunks, and their slots' offsets.
  std::vector<std::size_t> free_;
};

}  // namespace roost::collective
