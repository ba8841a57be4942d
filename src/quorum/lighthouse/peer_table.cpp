#include "quorum/lighthouse/peer_table.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"

namespace roost::quorum {
namespace {

std::optional<std::string> first_difference(const JoinRequest& newcomer, const View& job) {
  const JobConfig& ours = newcomer.config;
  const JobConfig& theirs = job.config;
  if (ours.shares != theirs.shares) {
    return text("shares is {} here and {} in the job", ours.shares, theirs.shares);
  }
  if (auto difference = quorum::first_difference(ours.settings, theirs.settings)) return difference;
  // Each rank sums with the same rank of the other replicas, so all need the same number of ranks.
  if (!job.voters.empty() && newcomer.ranks.size() != job.voters.front().ranks.size()) {
    return text("a replica has {} procs here and {} in the job", newcomer.ranks.size(),
                job.voters.front().ranks.size());
  }
  if (ours.elastic != theirs.elastic || ours.replays != theirs.replays ||
      ours.striped != theirs.striped) {
    return "the job runs another kind of training loop";
  }
  return std::nullopt;
}

}  // namespace

bool Peer::holds(const CommitId& state) const {
  if (!report || !report->state) return false;
  return *report->state == state ||
         (report->holds_result && report->state->next(report->epoch) == state);
}

bool Peer::is_ready_for_round_after(const CommitId& state, std::uint64_t epoch) const {
  return report && report->ready && report->epoch == epoch && report->state == state;
}

bool Peer::voted_for_round_after(const CommitId& state, std::uint64_t epoch) const {
  return report && report->holds_result && report->epoch == epoch && report->state == state;
}

std::optional<Dismissal> Peer::refusal(const View& view) const {
  const Report& newest = report.value();
  if (newest.leaving != Leaving::no) return Dismissal{Reason::left, {}};
  if (expelled) return expelled;
  if (!newest.join_request) {  // It has been a voter, and was removed.
    const auto removal = std::ranges::find(view.removed, id, &Removal::member);
    if (removal == view.removed.end()) return Dismissal{Reason::evicted, {}};
    return Dismissal{removal->reason, removal->detail};
  }
  if (view.epoch == 0) return std::nullopt;
  const auto difference = first_difference(*newest.join_request, view);
  return difference ? std::optional(Dismissal{Reason::mismatch, *difference}) : std::nullopt;
}

void Liveness::remove(const Peer* peer, Reason reason, std::string detail) {
  absent.push_back({peer->id, reason, std::move(detail)});
  std::erase(present, peer);
}

Peer* PeerTable::enter(const MemberId& id, Time now) {
  const auto [entry, fresh] = peers_.try_emplace(id.replica);
  Peer& peer = entry->second;
  if (fresh || peer.id < id) peer = {.id = id, .heard = now};
  if (fresh) in_order_.insert(std::ranges::lower_bound(in_order_, id, {}, &Peer::id), peer);
  return peer.id == id ? &peer : nullptr;
}

const Peer* PeerTable::find(const MemberId& id) const {
  const auto entry = peers_.find(id.replica);
  return entry != peers_.end() && entry->second.id == id ? &entry->second : nullptr;
}

Peer* PeerTable::find_to_change(const MemberId& id) { return const_cast<Peer*>(find(id)); }

void PeerTable::on_view(const View& view) {
  for (Peer& peer : in_order_) peer.is_voter = view.index_of(peer.id).has_value();
}

void PeerTable::on_disconnect(const MemberId& id, const View& view) {
  if (Peer* peer = find_to_change(id)) peer->connected = false;
  for (const Peer& peer : in_order_) {
    if (peer.report && peer.connected) mark_predecessors_dead(peer, view);
  }
}

void PeerTable::mark_predecessors_dead(const Peer& newcomer, const View& view) {
  const auto& request = newcomer.report.value().join_request;
  if (!request || request->name.empty()) return;
  for (const Voter& voter : view.voters) {
    Peer* peer = voter.name == request->name ? find_to_change(voter.member) : nullptr;
    if (peer != nullptr && !peer->connected) peer->dead = true;
  }
}

void PeerTable::forget_unheard_since(Time time, const View& view) {
  std::erase_if(in_order_, [&](const Peer& peer) {
    const std::uint32_t replica = peer.id.replica;
    const auto is_same_replica = [&](const Voter& voter) {
      return voter.member.replica == replica;
    };
    return peer.heard < time && std::ranges::none_of(view.voters, is_same_replica) &&
           peers_.erase(replica) == 1;
  });
}

void PeerTable::reset_silence_timers(Time now) {
  for (Peer& peer : in_order_) peer.heard = now;
}

Liveness PeerTable::check_voters(const View& view, Time now) {
  Liveness liveness;
  liveness.present.reserve(view.voters.size());
  for (const Voter& voter : view.voters) {
    Peer& peer = peers_.at(voter.member.replica);
    if (peer.id != voter.member) {  // A newer incarnation has replaced it.
      liveness.absent.push_back({voter.member, Reason::died});
    } else if (auto removal = absence(peer, now)) {
      liveness.absent.push_back(std::move(*removal));
    } else {
      liveness.present.push_back(&peer);
    }
  }
  return liveness;
}

Peers PeerTable::learners(const View& view, Time now) {
  Peers found;
  for (Peer& peer : in_order_) {
    if (!peer.is_voter && peer.report && peer.report->join_request && !absence(peer, now) &&
        !peer.refusal(view)) {
      found.push_back(&peer);
    }
  }
  return found;
}

std::vector<Removal> PeerTable::take_silent_learners(Time now) {
  std::vector<Removal> silent;
  for (Peer& peer : in_order_) {
    if (peer.is_voter || (peer.report && !peer.report->join_request)) continue;
    auto removal = absence(peer, now);
    if (removal && removal->reason == Reason::silent &&
        !std::exchange(peer.silence_reported, true)) {
      silent.push_back(std::move(*removal));
    }
  }
  return silent;
}

std::optional<Removal> PeerTable::absence(const Peer& peer, Time now) const {
  const MemberId& id = peer.id;
  if (peer.report && peer.report->leaving != Leaving::no) return Removal{id, Reason::left};
  if (peer.dead) return Removal{id, Reason::died};
  if (!peer.connected) return Removal{id, Reason::disconnected};
  if (now - peer.heard > silence_timeout_) return Removal{id, Reason::silent};
  if (peer.report && peer.report->silent_rank) {
    return Removal{id, Reason::silent, text("rank {}", *peer.report->silent_rank)};
  }
  return std::nullopt;
}

}  // namespace roost::quorum
