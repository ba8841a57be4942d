// Whom the lighthouse removes although they are heard from: the hung, the cut off and the diverged.

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "quorum/lighthouse.hpp"

namespace roost::quorum {
namespace {

// A round that fails this often among members who all look alive costs one of them its voter.
constexpr std::uint32_t max_retries = 2;

}  // namespace

void Lighthouse::Liveness::remove(const Peer* peer, Reason reason, std::string detail) {
  absent.push_back({peer->id, reason, std::move(detail)});
  std::erase(present, peer);
}

bool Lighthouse::is_ready(const Peer& peer, const CommitId& base) const {
  return peer.report && peer.report->epoch == view_->epoch && peer.report->ready &&
         peer.report->state == base;
}

// Whether the round is stuck although its members look alive. Removes those who are to blame.
bool Lighthouse::retry_due(Liveness& liveness, const CommitId& base, Time now) {
  const auto ready = [&](const Peer* peer) { return is_ready(*peer, base); };
  const auto sets_pace = [&](const Peer* peer) {
    return ready(peer) && !peer->report.value().idle;
  };
  const auto complains = [&](const Peer* peer) {
    return peer->report && peer->report->epoch == view_->epoch &&
           !peer->report->unreachable.empty();
  };
  // A pause stops only those who can offer their state. A round past that point must still end.
  const bool stopped = view_->paused && std::ranges::any_of(liveness.present, &Peer::can_snapshot);
  const bool due = !stopped && !transfers_.holding() &&
                   std::ranges::none_of(liveness.present, &Peer::suspends_deadline) &&
                   (std::ranges::any_of(liveness.present, sets_pace) ||
                    std::ranges::all_of(liveness.present, ready));
  const bool overdue = has_waited(ready_since_, due, settings_.hang_timeout, now);
  // A link mostly breaks because a member died, and then word of that comes within the wait.
  const bool troubled = has_waited(trouble_since_, std::ranges::any_of(liveness.present, complains),
                                   settings_.heartbeat(), now);
  if (!liveness.absent.empty() || (!overdue && !troubled)) return false;

  if (overdue) {
    for (const Peer* peer : std::vector(liveness.present)) {
      if (!ready(peer)) liveness.remove(peer, Reason::hung);
    }
  }
  if (!liveness.absent.empty()) return true;
  assign_blame(liveness);
  if (++retries_ > max_retries) remove_most_blamed(liveness);
  return true;
}

// Either end of a broken link may be at fault, so the one that is on the most of them is.
void Lighthouse::assign_blame(const Liveness& liveness) {
  for (const Peer* peer : liveness.present) {
    if (!peer->report || peer->report->epoch != view_->epoch) continue;
    if (!peer->report->holds_result) blame_[peer->id] += 1;
    for (const MemberId& other : peer->report->unreachable) {
      blame_[peer->id] += 2;
      blame_[other] += 2;
    }
  }
}

void Lighthouse::remove_most_blamed(Liveness& liveness) {
  const auto guilt = [&](const Peer* peer) {
    return std::pair(blame_[peer->id], view_->voters[view_->index_of(peer->id).value()].since);
  };
  std::string link_error;
  for (const Peer* peer : liveness.present) {
    if (link_error.empty() && peer->report) link_error = peer->report->link_error;
  }
  if (liveness.present.size() > 1) {
    liveness.remove(std::ranges::max(liveness.present, {}, guilt), Reason::cut_off,
                    std::move(link_error));
  }
  retries_ = 0;
  blame_.clear();
}

// For a round in which all have voted, with different weights. False if no majority agrees. Those
// who have just healed have no say, unless all have.
bool Lighthouse::remove_minority(Liveness& liveness) {
  std::uint64_t seniority = UINT64_MAX;
  for (const Voter& voter : view_->voters) {
    if (voter.joined == committed_.round) seniority = std::min(seniority, voter.since);
  }
  if (std::ranges::any_of(view_->voters,
                          [&](const Voter& voter) { return voter.joined < committed_.round; })) {
    --seniority;
  }
  std::map<std::uint64_t, std::size_t> support;
  std::size_t counted = 0;
  for (const Voter& voter : view_->voters) {
    if (voter.since > seniority) continue;
    ++support[peers_.find(voter.member)->report.value().digest];
    ++counted;
  }
  const auto [digest, count] =
      *std::ranges::max_element(support, {}, [](const auto& entry) { return entry.second; });
  if (2 * count <= counted) return false;
  const auto agrees = [&, prevailing = digest](const MemberId& member) {
    return peers_.find(member)->report.value().digest == prevailing;
  };
  const auto agreeing = std::ranges::count_if(view_->voters, agrees, &Voter::member);
  for (const Peer* peer : std::vector(liveness.present)) {
    if (agrees(peer->id)) continue;
    liveness.remove(peer, Reason::diverged, text("{} of {} agree", agreeing, view_->voters.size()));
  }
  return true;
}

}  // namespace roost::quorum
