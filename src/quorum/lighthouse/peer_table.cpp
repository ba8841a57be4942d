#include "quorum/lighthouse/peer_table.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace roost::quorum {

bool Peer::holds(const CommitId& state) const {
  if (!report || !report->state) return false;
  return *report->state == state ||
         (report->holds_result && report->state->next(report->epoch) == state);
}

bool Peer::voted_for_round_after(const CommitId& state, std::uint64_t epoch) const {
  return report && report->holds_result && report->epoch == epoch && report->state == state;
}

Peer* PeerTable::enter(const MemberId& id, Time now) {
  const auto [entry, fresh] = peers_.try_emplace(id.replica);
  Peer& peer = entry->second;
  if (fresh || peer.id < id) peer = {.id = id, .heard = now};
  if (fresh) in_order_.insert(std::ranges::lower_bound(in_order_, id, {}, &Peer::id), peer);
  return peer.id == id ? &peer : nullptr;
}

Peer* PeerTable::find(const MemberId& id) {
  const auto entry = peers_.find(id.replica);
  return entry != peers_.end() && entry->second.id == id ? &entry->second : nullptr;
}

void PeerTable::mark_voters(const View& view) {
  for (Peer& peer : in_order_) peer.is_voter = view.index_of(peer.id).has_value();
}

std::optional<Removal> PeerTable::absence(const MemberId& id, Time now) const {
  const Peer& peer = peers_.at(id.replica);
  if (peer.id != id) return Removal{id, Reason::died};
  if (peer.report && peer.report->leaving != Leaving::no) return Removal{id, Reason::left};
  if (peer.dead) return Removal{id, Reason::died};
  if (!peer.connected) return Removal{id, Reason::disconnected};
  if (now - peer.heard > silence_timeout_) return Removal{id, Reason::silent};
  if (peer.report && peer.report->silent_rank) {
    return Removal{id, Reason::silent, text("rank {}", *peer.report->silent_rank)};
  }
  return std::nullopt;
}

void PeerTable::forget_unheard_since(Time time, const View& view) {
  std::erase_if(in_order_, [&](const Peer& peer) {
    const std::uint32_t replica = peer.id.replica;
    const auto is_its = [&](const Voter& voter) { return voter.member.replica == replica; };
    return peer.heard < time && std::ranges::none_of(view.voters, is_its) &&
           peers_.erase(replica) == 1;
  });
}

void PeerTable::reset_silence_timers(Time now) {
  for (Peer& peer : in_order_) peer.heard = now;
}

std::optional<std::string> first_difference(const JoinRequest& newcomer, const View& job) {
  const JobConfig& ours = newcomer.config;
  const JobConfig& theirs = job.config;
  if (ours.shares != theirs.shares) {
    return text("shares is {} here and {} in the job", ours.shares, theirs.shares);
  }
  if (auto difference = first_difference(ours.settings, theirs.settings)) return difference;
  // Each rank works with its like, so this would break the others.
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

std::optional<std::string> first_difference(const std::vector<Setting>& newcomer,
                                            const std::vector<Setting>& job) {
  const auto [ours, theirs] = std::ranges::mismatch(newcomer, job);
  const bool has_ours = ours != newcomer.end();
  const bool has_theirs = theirs != job.end();
  if (!has_ours && !has_theirs) return std::nullopt;
  if (!has_ours) return text("the job has {}, which is missing here", theirs->name);
  if (!has_theirs) return text("the job has no {}", ours->name);
  if (ours->name != theirs->name) {
    return text("here is {} where the job has {}", ours->name, theirs->name);
  }
  return text("{} is {} here and {} in the job", ours->name, ours->value, theirs->value);
}

}  // namespace roost::quorum
