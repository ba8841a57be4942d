#include "quorum/lighthouse/commit_tracker.hpp"

#include <algorithm>
#include <utility>

#include "quorum/lighthouse/divergence.hpp"

namespace roost::quorum {

void CommitTracker::advance_to(const CommitId& state) {
  committed_ = state;
  votes_ = 0;
}

std::optional<CommitId> CommitTracker::tally(const View& view, const PeerTable& peers,
                                             Liveness& liveness) {
  std::vector<std::uint64_t> digests;
  digests.reserve(view.voters.size());
  for (const Voter& voter : view.voters) {
    const Peer* peer = peers.find(voter.member);
    if (peer != nullptr && has_voted(*peer, view)) digests.push_back(peer->report.value().digest);
  }
  votes_ = digests.size();
  if (votes_ == 0 || votes_ < view.voters.size()) return committed_;
  if (std::cmp_equal(std::ranges::count(digests, digests.front()), votes_)) {
    return committed_.next(view.epoch);
  }
  if (!remove_diverged(view, committed_.round, digests, liveness)) return std::nullopt;
  return committed_;
}

// The predecessor may have committed one round more than the fenced voters know of, but only if
// each of them voted for it with the same digest. So if all of them hold that round's sum, and saw
// no other digest in it, the round is committed here too. Otherwise no lighthouse has committed it,
// and none ever will, because a fenced voter sends no more votes to the predecessor.
std::optional<CommitId> CommitTracker::recover(const View& view, const PeerTable& peers,
                                               const Liveness& liveness) {
  const auto is_fenced = [](const Peer* peer) { return peer != nullptr && peer->report; };
  if (!std::ranges::all_of(liveness.present, is_fenced)) return std::nullopt;

  std::vector<const Peer*> fenced;
  for (const Voter& voter : view.voters) {
    const Peer* peer = peers.find(voter.member);
    if (!is_fenced(peer)) continue;
    fenced.push_back(peer);
    // A bootstrap source may still report a state from the history that was given up.
    const auto& state = peer->report.value().state;
    if (state && state->round > committed_.round && !view.bootstrapping) committed_ = *state;
  }
  const bool all_voted = !fenced.empty() && std::ranges::all_of(fenced, [&](const Peer* peer) {
    return has_voted(*peer, view) && !peer->report.value().digest_mismatch;
  });
  return all_voted ? committed_.next(view.epoch) : committed_;
}

}  // namespace roost::quorum
