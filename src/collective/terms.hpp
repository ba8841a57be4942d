#pragma once

#include <atomic>

#include "collective/partial_sums.hpp"

namespace roost::collective {

// What one rank brings to an all-reduce. All but `nodes` and `result` is the same on each.
struct Terms {
  std::uint32_t leaves = 0;  // Of the share tree. Those that nobody has are left out of the sum.
  Nodes nodes;               // On the result's device.
  Bytes result;              // May be the only node itself.
  bool quantized = false;
  bool with_notes = false;
  std::size_t doubles = 0;  // See doubles_in. Never with `quantized`.
};

// How far the caller is with what it brings. Another thread may raise it during the all-reduce.
struct Supply {
  std::atomic<std::size_t> size = 0;
  Bytes note;
  std::atomic<bool> has_note = false;
  // On a GPU, `size` counts work that this stream has been given. The result is written only after
  // all that it had been given at the start.
  device::StreamId stream = 0;
};

// Tells, without blocking, how much of a Supply is really in memory.
class SupplyWatch {
 public:
  // `stream` is on the supply's device, and has no other work.
  SupplyWatch(const Supply& supply, device::Stream& stream) : supply_(supply), stream_(stream) {}

  std::size_t poll() {
    if (!is_behind() && supply_.size > asked_) {
      asked_ = supply_.size;
      stream_.follow(supply_.stream);
    }
    if (is_behind() && stream_.is_idle()) written_ = asked_;
    return written_;
  }

  // Nothing will tell when that changes.
  bool is_pending() const { return written_ < supply_.size; }

 private:
  bool is_behind() const { return written_ < asked_; }

  const Supply& supply_;
  device::Stream& stream_;
  std::size_t asked_ = 0;
  std::size_t written_ = 0;
};

}  // namespace roost::collective
