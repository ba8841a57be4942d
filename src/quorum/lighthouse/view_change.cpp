#include "quorum/lighthouse/view_change.hpp"

#include <algorithm>
#include <utility>

namespace roost::quorum {
namespace {

// Such voters cannot begin the next round before they hear of another view.
bool stand_still(const View& view, const ViewChange& change) {
  return view.paused && std::ranges::all_of(change.voters.present, [&](const Peer* peer) {
           return peer->can_snapshot() && peer->report->epoch == view.epoch &&
                  peer->holds(change.base);
         });
}

}  // namespace

bool is_finished(const View& view, const ViewChange& change, const PeerTable& peers) {
  const auto has_finished = [&](const Removal& removal) {
    if (removal.reason != Reason::left) return false;
    const Peer& peer = *peers.find(removal.member);
    return peer.report.value().leaving == Leaving::finished && peer.holds(change.base);
  };
  return (view.finished && change.base == view.base) ||
         std::ranges::any_of(change.voters.absent, has_finished);
}

ViewUpdate next_view(const View& view, const CommitId& committed, const ViewChange& change,
                     const PeerTable& peers, const LighthouseSettings& settings) {
  View next{.epoch = view.epoch + 1,
            .base = change.base,
            .config = view.config,
            .full_size = settings.start_replicas,
            .lost = view.lost,
            .finished = is_finished(view, change, peers),
            .removed = change.voters.absent};
  for (const Peer* peer : change.admitted) {
    const JoinRequest& request = peer->report.value().join_request.value();
    next.voters.push_back({peer->id, request.name, request.ranks, next.epoch, next.base.round, {}});
  }
  next.paused = change.voters.present.size() + change.admitted.size() < settings.min_replicas;
  const bool is_open =
      change.base == committed && !view.bootstrapping && !stand_still(view, change);
  return {std::move(next), is_open ? std::optional(committed.round + 1) : std::nullopt};
}

}  // namespace roost::quorum
