#pragma once

// The fixed binary tree along which a step's shares are summed. The root is [0, shares), and a node
// splits at the largest power of two below its size. Floating-point addition is not associative,
// so this tree, and nothing about who computed what, decides the bits of the sum.

#include <bit>
#include <compare>
#include <cstdint>
#include <optional>

namespace roost::collective {

struct ShareRange {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;

  std::uint32_t size() const { return end - begin; }
  bool contains(std::uint32_t share) const { return begin <= share && share < end; }
  auto operator<=>(const ShareRange&) const = default;
};

inline ShareRange left_child(ShareRange node) {
  return {node.begin, node.begin + std::bit_floor(node.size() - 1)};
}

inline ShareRange right_child(ShareRange node) { return {left_child(node).end, node.end}; }

// Returns null for the root, and for a range that is not a node of the tree.
inline std::optional<ShareRange> sibling_of(ShareRange node, std::uint32_t shares) {
  for (ShareRange parent{0, shares}; parent.size() > 1;) {
    const ShareRange left = left_child(parent);
    const ShareRange right = right_child(parent);
    if (node == left) return right;
    if (node == right) return left;
    parent = left.contains(node.begin) ? left : right;
  }
  return std::nullopt;
}

}  // namespace roost::collective
