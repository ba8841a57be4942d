#include "collective/protocol/partial_sums.hpp"

#include <algorithm>
#include <utility>

namespace roost::collective {

void PartialSums::begin_round(std::size_t size, std::size_t doubles) {
  size_ = merged_ = size;
  doubles_ = doubles;
  nodes_.clear();
}

std::vector<Bytes> PartialSums::take_vectors() {
  nodes_.clear();
  merges_.clear();
  return std::exchange(vectors_, {});
}

Bytes PartialSums::spare_vector() {
  auto spare = std::ranges::find_if(vectors_, [&](const Bytes& vector) {
    return std::ranges::none_of(
        nodes_, [&](const auto& node) { return node.second.data() == vector.data(); });
  });
  if (spare == vectors_.end()) spare = vectors_.insert(spare, allocate_());
  return spare->slice(0, size_);
}

PartialSums::Leaf PartialSums::open(std::uint32_t share) {
  ROOST_ASSERT(share < shares_ && merged_ == size_);
  for (const auto& [held, sum] : nodes_) ROOST_ASSERT(!held.contains(share));
  merges_.clear();
  std::optional<Leaf> leaf;
  Bytes sum;
  ShareRange node{share, share + 1};
  while (const auto sibling = sibling_of(node, shares_)) {
    auto other = nodes_.extract(*sibling);
    if (!other) break;
    Bytes right = std::move(other.mapped());
    if (leaf) {
      if (sibling->begin < node.begin) std::swap(sum, right);
      merges_.push_back({sum, std::move(right)});
    } else {
      leaf = {sum = right, true};
    }
    node = {std::min(node.begin, sibling->begin), std::max(node.end, sibling->end)};
  }
  if (!leaf) leaf = {sum = spare_vector()};
  merged_ = 0;
  nodes_.emplace(node, std::move(sum));
  return *leaf;
}

void PartialSums::filled(std::size_t size) {
  ROOST_ASSERT(merged_ <= size && size <= size_);
  for (const auto& [left, right] : merges_) {
    const Bytes sum = left.slice(merged_, size - merged_);
    stream_.add(sum, sum, right.slice(merged_, size - merged_),
                device::doubles_in(sum, left, doubles_));
  }
  merged_ = size;
}

}  // namespace roost::collective
