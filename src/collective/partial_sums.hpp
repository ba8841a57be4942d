#pragma once

#include <map>
#include <vector>

#include "collective/share_tree.hpp"
#include "device/device.hpp"

namespace roost::collective {

// The sums that one replica holds of the shares that it has computed in this step. Two siblings are
// added as soon as both exist, so a contiguous range takes at most 2 log2(shares) vectors.
class PartialSums {
 public:
  PartialSums(const device::Device& device, std::uint32_t shares, std::size_t floats)
      : device_(device), shares_(shares), floats_(floats) {}

  // A vector to fill and give to add(). It is reused from step to step.
  Bytes fresh_vector();
  void add(std::uint32_t share, Bytes vector);
  void clear();

  const std::map<ShareRange, Bytes>& nodes() const { return nodes_; }
  const device::Device& device() const { return device_; }
  std::uint32_t shares() const { return shares_; }
  std::size_t floats() const { return floats_; }

 private:
  const device::Device& device_;
  std::uint32_t shares_;
  std::size_t floats_;
  std::map<ShareRange, Bytes> nodes_;
  std::vector<Bytes> spare_;
};

}  // namespace roost::collective
