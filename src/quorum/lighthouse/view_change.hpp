#pragma once

#include "quorum/lighthouse/peer_table.hpp"
#include "quorum/lighthouse/settings.hpp"

namespace roost::quorum {

// A decision to change the membership.
struct ViewChange {
  Liveness voters;  // Who stays, and who is removed.
  Peers admitted;   // The learners that become voters. Each of them holds `base`.
  CommitId base;
};

// Tells whether a member has reached the end of the program while holding the change's base.
bool is_finished(const View& view, const ViewChange& change, const PeerTable& peers);

// Builds the view that follows `view`, and deals the shares of its first round. `committed` is the
// newest state that the members have been told of. If the base is that same state, the voters have
// already begun the round, so they keep their shares and take over only those of removed voters.
ViewUpdate next_view(const View& view, const CommitId& committed, const ViewChange& change,
                     const PeerTable& peers, const LighthouseSettings& settings);

}  // namespace roost::quorum
