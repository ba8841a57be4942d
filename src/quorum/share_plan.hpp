#pragma once

// Who computes which shares of a round.

#include <cstdint>
#include <vector>

#include "collective/protocol/share_tree.hpp"

namespace roost::quorum {

using collective::ShareRange;
using ShareList = std::vector<ShareRange>;

// One contiguous range each, with sizes that differ by at most one; none for a member left over.
ShareList even_part(std::uint32_t shares, std::size_t members, std::size_t index);

// Everybody keeps what they have, since they may have computed it. The shares that nobody has go to
// those with the fewest.
std::vector<ShareList> fill_gaps(std::uint32_t shares, std::vector<ShareList> plan);

}  // namespace roost::quorum
