#pragma once

#include <cstdint>
#include <vector>

#include "quorum/lighthouse/peer_table.hpp"

namespace roost::quorum {

// Settles the round after `committed_round`, in which the voters' weights differ. `digests` has the
// vote of each voter, in the view's order. Removes those that disagree with the majority from
// `liveness`, or returns false if there is no majority.
//
// Voters that have just healed only copied their weights, so they do not count towards the
// majority. If all have just joined, those from the earliest epoch count.
bool remove_diverged(const View& view, std::uint64_t committed_round,
                     const std::vector<std::uint64_t>& digests, Liveness& liveness);

}  // namespace roost::quorum
