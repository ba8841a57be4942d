#pragma once

#include <atomic>

#include "collective/protocol/partial_sums.hpp"
#include "device/scattered.hpp"

namespace roost::collective {

// One rank's arguments to an all-reduce. All but `nodes` and `result` must be the same on each
// rank.
struct ReduceArgs {
  // The size of the share tree. Leaves that no rank holds are left out of the sum.
  std::uint32_t leaves = 0;
  Nodes nodes;   // This rank's partial sums, which are on the same device as the result.
  Bytes result;  // If there is only one node, the result may be the same memory.
  bool quantized = false;
  bool with_notes = false;
  std::size_t doubles = 0;  // See device::doubles_in(). It must be 0 for a quantized sum.
  // If it is set, there is one node, and this has its contents in place of the node's own memory.
  const device::Scattered* scattered = nullptr;
};

inline void require_fit(bool condition) {
  if (!condition) throw Error(Fault::protocol, "a peer's part does not fit this all-reduce");
}

class LaunchOrder;

// Tells how many bytes of the input are final. Another thread may advance it during the all-reduce,
// so that communication overlaps with the backward pass.
struct InputProgress {
  std::atomic<std::size_t> size = 0;
  Bytes note;
  std::atomic<bool> has_note = false;
  // On a GPU, `size` counts the work that has been enqueued in this stream. The result is written
  // only after all the work that the stream had at the start.
  device::StreamId stream = 0;
  // If it is set, the thread that advances `size` then waits there for NCCL's launches.
  LaunchOrder* order = nullptr;
};

// Tells, without blocking, how much of the input the device has really written.
class InputWatch {
 public:
  // `stream` must be on the input's device, and have no other work.
  InputWatch(const InputProgress& input, device::Stream& stream) : input_(input), stream_(stream) {}

  std::size_t poll() {
    if (!is_behind() && input_.size > asked_) {
      asked_ = input_.size;
      stream_.follow(input_.stream);
    }
    if (is_behind() && stream_.is_idle()) written_ = asked_;
    return written_;
  }

  // While this is true the caller has to poll, because no event announces the device's progress.
  bool is_pending() const { return written_ < input_.size; }

 private:
  bool is_behind() const { return written_ < asked_; }

  const InputProgress& input_;
  device::Stream& stream_;
  std::size_t asked_ = 0;
  std::size_t written_ = 0;
};

}  // namespace roost::collective
