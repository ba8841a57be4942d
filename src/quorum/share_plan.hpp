#pragma once

// These functions decide which voter computes which shares of a round.

#include <cstdint>
#include <vector>

#include "collective/protocol/share_tree.hpp"

namespace roost::quorum {

using collective::ShareRange;
using ShareList = std::vector<ShareRange>;

// Returns one member's part of an even split into contiguous ranges, whose sizes differ by at most
// one. The part is empty if there are too few shares for that member to get one.
ShareList even_part(std::uint32_t shares, std::size_t members, std::size_t index);

// Deals the shares that nobody has to the members that have the fewest. Every member keeps what it
// has, since it may already have computed that.
std::vector<ShareList> fill_gaps(std::uint32_t shares, std::vector<ShareList> plan);

}  // namespace roost::quorum
