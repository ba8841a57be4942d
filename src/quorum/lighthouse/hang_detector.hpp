#pragma once

#include <cstdint>
#include <map>

#include "quorum/lighthouse/condition_timer.hpp"
#include "quorum/lighthouse/peer_table.hpp"
#include "quorum/lighthouse/settings.hpp"

namespace roost::quorum {

// Notices a round that is stuck although all voters send heartbeats, and finds the voter at fault.
//
// There are two cases. A voter may be hung: it has not computed its shares within the hang timeout
// of another voter finishing. It is removed. Or the links between voters may be failing. Then the
// round is tried again in a new view, with new links, and after a few such retries the voter that
// was involved in the most failures is removed.
class HangDetector {
 public:
  explicit HangDetector(const LighthouseSettings& settings)
      : hang_timeout_(settings.hang_timeout), link_grace_(settings.heartbeat()) {}

  // Tells whether the round after `base` must be tried again in a new view, and removes the voters
  // at fault from `liveness`. `is_held` means that the voters were told to wait for a learner.
  bool needs_retry(const View& view, const CommitId& base, bool is_held, Liveness& liveness,
                   Time now);

  void on_view() { link_timer_.reset(); }
  // Forgets the failures of the round that was committed.
  void on_commit() { forget_failures(); }
  void restart_deadline() { hang_timer_.reset(); }

 private:
  void assign_blame(const View& view, const Peers& present);
  void remove_most_blamed(const View& view, Liveness& liveness);
  void forget_failures();

  Duration hang_timeout_;
  // A link mostly breaks because a voter died, and the news of that arrives within this time.
  Duration link_grace_;
  ConditionTimer hang_timer_;
  ConditionTimer link_timer_;
  std::uint32_t retries_ = 0;                // Counts since the last commit.
  std::map<MemberId, std::uint32_t> blame_;  // Each voter's score over those retries.
};

}  // namespace roost::quorum
