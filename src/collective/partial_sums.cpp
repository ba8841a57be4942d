#include "collective/partial_sums.hpp"

#include <algorithm>
#include <utility>

namespace roost::collective {

Bytes PartialSums::fresh_vector() {
  if (spare_.empty()) return device_.allocate(floats_ * sizeof(float));
  Bytes vector = std::move(spare_.back());
  spare_.pop_back();
  return vector;
}

void PartialSums::add(std::uint32_t share, Bytes vector) {
  ROOST_ASSERT(share < shares_ && vector.size() == floats_ * sizeof(float));
  for (const auto& [held, sum] : nodes_) ROOST_ASSERT(!held.contains(share));

  ShareRange node{share, share + 1};
  while (const auto sibling = sibling_of(node, shares_)) {
    auto other = nodes_.extract(*sibling);
    if (!other) break;
    Bytes right = std::move(other.mapped());
    if (sibling->begin < node.begin) std::swap(vector, right);
    device_.add(vector, vector, right);
    spare_.push_back(std::move(right));
    node = {std::min(node.begin, sibling->begin), std::max(node.end, sibling->end)};
  }
  nodes_.emplace(node, std::move(vector));
}

void PartialSums::clear() {
  for (auto& [node, vector] : nodes_) spare_.push_back(std::move(vector));
  nodes_.clear();
}

}  // namespace roost::collective
