#pragma once

#include <optional>

#include "quorum/lighthouse/peer_table.hpp"

namespace roost::quorum {

// Decides when a round, such as a training step, is committed.
//
// A voter votes once it holds the round's sum, and keeps that sum until it hears the decision. The
// round is committed when every voter of the view has voted, all with the same digest of their
// weights. Lighthouse::commit() then tells the members, and each applies the sum in
// Member::commit().
//
// Commits are not stored. Because each one needs every vote, a new lighthouse can work out from any
// surviving voter how far its predecessor got: see recover().
class CommitTracker {
 public:
  explicit CommitTracker(const CommitId& base) : committed_(base) {}

  // The newest state that the members have been told of.
  const CommitId& committed() const { return committed_; }
  // Moves on to the round after `state`.
  void advance_to(const CommitId& state);

  bool has_voted(const Peer& peer, const View& view) const {
    return peer.voted_for_round_after(committed_, view.epoch);
  }
  // A running count of the votes spares a call of tally() for all but the last of them.
  void count_vote() { ++votes_; }
  bool may_be_complete(const View& view) const { return votes_ >= view.voters.size(); }

  // Returns the state after the open round if that can be committed, and otherwise committed(). If
  // the digests differ, it removes the minority from `liveness`, or returns null without a
  // majority.
  std::optional<CommitId> tally(const View& view, const PeerTable& peers, Liveness& liveness);

  // For a new lighthouse: returns the newest state that a predecessor can have committed in the
  // stored view. Returns null until all live voters have reported, and are thereby fenced.
  std::optional<CommitId> recover(const View& view, const PeerTable& peers,
                                  const Liveness& liveness);

 private:
  CommitId committed_;
  std::size_t votes_ = 0;
};

}  // namespace roost::quorum
