#pragma once

#include <functional>
#include <map>
#include <vector>

#include "collective/protocol/share_tree.hpp"
#include "device/arithmetic.hpp"
#include "device/device.hpp"

namespace roost::collective {

using Nodes = std::map<ShareRange, Bytes>;

// Holds the sums of the shares that one replica has computed in this round, as nodes of the share
// tree. Two siblings are added as soon as both exist, so a contiguous range of shares needs at most
// 2 log2(shares) vectors.
class PartialSums {
 public:
  // `allocate` must return vectors that are large enough for any round, since they are reused. The
  // additions run in `stream`.
  PartialSums(device::Stream& stream, std::uint32_t shares, std::function<Bytes()> allocate)
      : stream_(stream), shares_(shares), allocate_(std::move(allocate)) {}

  void begin_round(std::size_t size, std::size_t doubles = 0);
  // Gives up all vectors. Call it between rounds, when they have become too small.
  std::vector<Bytes> take_vectors();

  // Where a share's gradient goes.
  struct Leaf {
    Bytes vector;
    bool adds = false;  // The vector holds the share's sibling, so the gradient is added to it.
  };

  // The caller fills the leaf from the front. nodes() includes the share at once, but its sums are
  // valid only up to the size last passed to filled().
  Leaf open(std::uint32_t share);
  void filled(std::size_t size);

  const Nodes& nodes() const { return nodes_; }

 private:
  struct Merge {
    Bytes left;  // This one receives the sum.
    Bytes right;
  };

  Bytes spare_vector();

  device::Stream& stream_;
  std::uint32_t shares_;
  std::function<Bytes()> allocate_;
  std::size_t size_ = 0;
  std::size_t doubles_ = 0;
  Nodes nodes_;
  std::vector<Merge> merges_;  // The additions for the open share, from the leaf up.
  std::size_t merged_ = 0;
  std::vector<Bytes> vectors_;
};

}  // namespace roost::collective
