#include "quorum/roster.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace roost::quorum {

bool Peer::holds(const Mark& state) const {
  if (!report || !report->state) return false;
  return *report->state == state ||
         (report->holds_result && report->state->next(report->epoch) == state);
}

bool Peer::voted_for_round_after(const Mark& state, std::uint64_t epoch) const {
  return report && report->holds_result && report->epoch == epoch && report->state == state;
}

Peer* Roster::enter(const MemberId& id, Time now) {
  const auto [entry, fresh] = peers_.try_emplace(id.replica);
  Peer& peer = entry->second;
  if (fresh || peer.id < id) peer = {.id = id, .heard = now};
  return peer.id == id ? &peer : nullptr;
}

Peer* Roster::find(const MemberId& id) {
  const auto entry = peers_.find(id.replica);
  return entry != peers_.end() && entry->second.id == id ? &entry->second : nullptr;
}

std::optional<Removal> Roster::absence(const MemberId& id, Time now) const {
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

void Roster::forget_unheard_since(Time time, const View& view) {
  std::erase_if(peers_, [&](const auto& entry) {
    return entry.second.heard < time &&
           std::ranges::none_of(
               view.seats, [&](const Seat& seat) { return seat.member.replica == entry.first; });
  });
}

void Roster::forgive_silence(Time now) {
  for (auto& [replica, peer] : peers_) peer.heard = now;
}

std::optional<std::string> first_difference(const Profile& newcomer, const View& job) {
  const Charter& ours = newcomer.charter;
  const Charter& theirs = job.charter;
  if (ours.shares != theirs.shares) {
    return text("shares is {} here and {} in the job", ours.shares, theirs.shares);
  }
  if (auto difference = first_difference(ours.settings, theirs.settings)) return difference;
  // Each rank works with its like, so this would break the others.
  if (!job.seats.empty() && newcomer.ranks.size() != job.seats.front().ranks.size()) {
    return text("a replica has {} procs here and {} in the job", newcomer.ranks.size(),
                job.seats.front().ranks.size());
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
