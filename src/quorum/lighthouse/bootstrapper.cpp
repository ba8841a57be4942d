#include "quorum/lighthouse/bootstrapper.hpp"

#include <algorithm>
#include <iterator>

namespace roost::quorum {

Peer* Bootstrapper::choose_source(const View& view, const Peers& learners, Time now) {
  Peers candidates;
  std::ranges::copy_if(learners, std::back_inserter(candidates), can_be_source);
  // After a loss the wait is short, since some replicas may be gone for good and a late one can
  // still join.
  const Duration limit = view.lost ? std::min(settings_.start_timeout, settings_.silence_timeout)
                                   : settings_.start_timeout;
  const bool expired = timer_.expired(!candidates.empty(), limit, now);
  if (candidates.empty() || (learners.size() < settings_.start_replicas && !expired))
    return nullptr;
  return std::ranges::max(candidates, {}, [](const Peer* peer) {
    return peer->report.value().join_request.value().progress;
  });
}

bool Bootstrapper::is_complete(const View& view, const Peers& present, bool all_caught_up,
                               Time now) {
  const bool expired = timer_.expired(true, settings_.hang_timeout, now);
  return present.empty() || (present.front()->holds(view.base) && (all_caught_up || expired));
}

}  // namespace roost::quorum
