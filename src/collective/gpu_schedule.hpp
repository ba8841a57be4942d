#pragma once

#include <optional>
#include <vector>

#include "collective/nccl.hpp"
#include "collective/terms.hpp"

namespace roost::collective {

// One rank's part in an all-reduce on GPUs, without I/O.
//
// The vector is cut into windows, and each of those into one slice for each rank. That rank gathers
// its slice of all partial sums in its inbox, and finishes the share tree. In one *turn* the
// addends of a window travel together with the totals of the window before. All ranks take the same
// turns.
class GpuSchedule {
 public:
  // `holdings` has each rank's nodes, in their order.
  GpuSchedule(std::uint32_t rank, const std::vector<std::vector<ShareRange>>& holdings, Terms terms,
              Bytes inbox);

  std::size_t turns() const { return windows_ == 0 ? 0 : windows_ + 1; }
  // How much of the nodes must be final for that turn.
  std::size_t needs(std::size_t turn) const;
  std::vector<Move> moves(std::size_t turn) const;
  // Once the turn's moves are over.
  void sum(std::size_t turn, device::Stream& stream) const;

 private:
  struct Addend {
    ShareRange node;
    std::uint32_t holder = 0;
  };
  // Of two addends, by their indices. The left one takes the sum.
  struct Merge {
    std::size_t left = 0;
    std::size_t right = 0;
  };

  std::optional<std::size_t> plan(ShareRange node, std::size_t& next);
  Bytes slice(const Bytes& vector, std::size_t window, std::uint32_t owner) const;
  Bytes slot(std::size_t addend, std::size_t size) const;

  std::uint32_t rank_;
  std::uint32_t ranks_;
  Terms terms_;
  Bytes inbox_;
  std::vector<Addend> addends_;  // In the order of the shares.
  std::vector<Merge> merges_;
  std::size_t slice_size_ = 0;
  std::size_t windows_ = 0;
};

}  // namespace roost::collective
