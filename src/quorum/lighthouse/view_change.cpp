#include "quorum/lighthouse/view_change.hpp"

#include <algorithm>
#include <utility>

namespace roost::quorum {
namespace {

void deal_evenly(View& view) {
  for (std::size_t index = 0; index < view.voters.size(); ++index) {
    view.voters[index].first_shares = view.even_shares(index);
  }
}

void deal_leftovers(View& view) {
  std::vector<ShareList> plan;
  plan.reserve(view.voters.size());
  for (Voter& voter : view.voters) plan.push_back(std::move(voter.first_shares));
  plan = fill_gaps(view.config.shares, std::move(plan));
  for (std::size_t index = 0; index < plan.size(); ++index) {
    view.voters[index].first_shares = std::move(plan[index]);
  }
}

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

View next_view(const View& view, const CommitId& committed, const ViewChange& change,
               const PeerTable& peers, const LighthouseSettings& settings) {
  View next{.epoch = view.epoch + 1,
            .base = change.base,
            .config = view.config,
            .full_size = settings.start_replicas,
            .lost = view.lost,
            .finished = is_finished(view, change, peers),
            .removed = change.voters.absent};
  for (const Peer* peer : change.voters.present) {
    const std::size_t index = view.index_of(peer->id).value();
    Voter& voter = next.voters.emplace_back(view.voters[index]);
    voter.first_shares = view.shares_of(index, committed.round + 1);
  }
  for (const Peer* peer : change.admitted) {
    const JoinRequest& request = peer->report.value().join_request.value();
    next.voters.push_back({peer->id, request.name, request.ranks, next.epoch, next.base.round, {}});
  }
  std::ranges::sort(next.voters, {}, &Voter::member);
  next.paused = next.voters.size() < settings.min_replicas;
  if (change.base != committed || view.bootstrapping || stand_still(view, change)) {
    deal_evenly(next);
  } else if (!next.config.elastic) {
    deal_leftovers(next);
  }
  return next;
}

}  // namespace roost::quorum
