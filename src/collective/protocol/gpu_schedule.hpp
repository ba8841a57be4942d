#pragma once

#include <optional>
#include <vector>

#include "collective/protocol/reduce_args.hpp"

namespace roost::collective {

// One send or receive between two GPUs.
struct P2pOp {
  enum class Direction : std::uint8_t { send, receive };

  Direction direction = Direction::send;
  std::uint32_t peer = 0;
  Bytes memory;
};

// The schedule of one rank's transfers and additions in an all-reduce on GPUs. It does no I/O.
//
// The vector is cut into windows, and each window into one slice per rank. A rank receives its
// slice of all partial sums into its inbox, adds them along the share tree, and sends the total to
// all others. The work is pipelined in phases: in each, the addends of one window travel together
// with the totals of the window before. All ranks go through the same phases.
class GpuSchedule {
 public:
  // `holdings` lists the tree nodes that each rank holds, in ascending order.
  GpuSchedule(std::uint32_t rank, const std::vector<std::vector<ShareRange>>& holdings,
              ReduceArgs args, Bytes inbox);

  std::size_t phases() const { return windows_ == 0 ? 0 : windows_ + 1; }
  // Returns how many bytes of the input must be final before that phase.
  std::size_t needs(std::size_t phase) const;
  std::vector<P2pOp> ops(std::size_t phase) const;
  // Enqueues the phase's additions. They must follow its transfers in the stream.
  void sum(std::size_t phase, device::Stream& stream) const;

 private:
  struct Addend {
    ShareRange node;
    std::uint32_t holder = 0;
  };
  // The addition of two addends, given by their indices. The left one receives the sum.
  struct Merge {
    std::size_t left = 0;
    std::size_t right = 0;
  };

  std::optional<std::size_t> plan(ShareRange node, std::size_t& next);
  Bytes slice(const Bytes& vector, std::size_t window, std::uint32_t owner) const;
  Bytes slot(std::size_t addend, std::size_t size) const;

  std::uint32_t rank_;
  std::uint32_t ranks_;
  ReduceArgs args_;
  Bytes inbox_;
  std::vector<Addend> addends_;  // They are in the order of the shares.
  std::vector<Merge> merges_;
  std::size_t slice_size_ = 0;
  std::size_t windows_ = 0;
};

}  // namespace roost::collective
