#include "quorum/lighthouse/stall_policy.hpp"

#include <algorithm>
#include <utility>

namespace roost::quorum {

// Voters that are cut off together time out one by one, so no single batch of them need be a
// majority. Once one has timed out, those that are halfway there therefore count as silent too.
bool StallPolicy::waits_out_isolation(const View& view, const Liveness& liveness, Time now) {
  const auto silent = std::ranges::count(liveness.absent, Reason::silent, &Removal::reason);
  const auto fading = std::ranges::count_if(liveness.present, [&](const Peer* peer) {
    return now - peer->heard > settings_.silence_timeout / 2;
  });
  const bool most = silent > 0 && std::cmp_greater(2 * (silent + fading), view.voters.size());
  const bool expired = isolation_timer_.expired(most, settings_.isolation_timeout, now);
  return most && !expired && settings_.isolation_timeout > Duration();
}

bool StallPolicy::waits_for_holders(const std::vector<Removal>& absent, Time now) {
  const auto may_return = [](Reason reason) {
    return reason != Reason::died && reason != Reason::left && reason != Reason::diverged;
  };
  return std::ranges::any_of(absent, may_return, &Removal::reason) &&
         !holder_timer_.expired(true, settings_.holder_timeout, now);
}

// Once one member has finished the program, the others may only be busy with their last work.
bool StallPolicy::is_short_of_replicas(const View& view, const Peers& present,
                                       const CommitId& base) {
  const auto wants_a_round = [&](const Peer* peer) {
    return peer->is_ready_for_round_after(base, view.epoch) || peer->can_snapshot();
  };
  return view.paused && (!view.finished || std::ranges::any_of(present, wants_a_round));
}

void StallPolicy::on_view(const View& view) {
  holder_timer_.reset();
  if (!view.paused || view.bootstrapping) stall_timer_.reset();
}

void StallPolicy::restart_timers() {
  holder_timer_.reset();
  stall_timer_.reset();
}

}  // namespace roost::quorum
