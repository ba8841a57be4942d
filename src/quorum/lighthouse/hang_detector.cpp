#include "quorum/lighthouse/hang_detector.hpp"

#include <algorithm>
#include <utility>

namespace roost::quorum {
namespace {

constexpr std::uint32_t max_retries = 2;

}  // namespace

bool HangDetector::needs_retry(const View& view, const CommitId& base, bool is_held,
                               Liveness& liveness, Time now) {
  const Peers& present = liveness.present;
  const auto is_ready = [&](const Peer* peer) {
    return peer->is_ready_for_round_after(base, view.epoch);
  };
  const auto sets_pace = [&](const Peer* peer) {
    return is_ready(peer) && !peer->report.value().idle;
  };
  const auto lost_a_link = [&](const Peer* peer) {
    return peer->report && peer->report->epoch == view.epoch && !peer->report->unreachable.empty();
  };
  // A pause stops only the voters at an entry point. A round that all have begun must still end in
  // time.
  const bool is_paused = view.paused && std::ranges::any_of(present, &Peer::can_snapshot);
  const bool deadline_runs =
      !is_paused && !is_held && std::ranges::none_of(present, &Peer::suspends_deadline) &&
      (std::ranges::any_of(present, sets_pace) || std::ranges::all_of(present, is_ready));
  const bool is_overdue = hang_timer_.expired(deadline_runs, hang_timeout_, now);
  const bool links_fail =
      link_timer_.expired(std::ranges::any_of(present, lost_a_link), link_grace_, now);
  if (!liveness.absent.empty() || (!is_overdue && !links_fail)) return false;

  for (const Peer* peer : Peers(present)) {
    if (is_overdue && !is_ready(peer)) liveness.remove(peer, Reason::hung);
  }
  if (!liveness.absent.empty()) return true;
  assign_blame(view, present);
  if (++retries_ > max_retries) remove_most_blamed(view, liveness);
  return true;
}

// Either end of a broken link may be at fault, so both are blamed. Over a few retries, the voter
// that is on the most broken links stands out.
void HangDetector::assign_blame(const View& view, const Peers& present) {
  for (const Peer* peer : present) {
    if (!peer->report || peer->report->epoch != view.epoch) continue;
    if (!peer->report->holds_result) blame_[peer->id] += 1;
    for (const MemberId& other : peer->report->unreachable) {
      blame_[peer->id] += 2;
      blame_[other] += 2;
    }
  }
}

// Of two voters with the same score, the one that joined later is removed.
void HangDetector::remove_most_blamed(const View& view, Liveness& liveness) {
  const auto score = [&](const Peer* peer) {
    return std::pair(blame_[peer->id], view.voters[view.index_of(peer->id).value()].since);
  };
  std::string link_error;
  for (const Peer* peer : liveness.present) {
    if (link_error.empty() && peer->report) link_error = peer->report->link_error;
  }
  if (liveness.present.size() > 1) {
    liveness.remove(std::ranges::max(liveness.present, {}, score), Reason::cut_off,
                    std::move(link_error));
  }
  forget_failures();
}

void HangDetector::forget_failures() {
  retries_ = 0;
  blame_.clear();
}

}  // namespace roost::quorum
