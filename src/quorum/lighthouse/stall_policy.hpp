#pragma once

#include "quorum/lighthouse/condition_timer.hpp"
#include "quorum/lighthouse/peer_table.hpp"
#include "quorum/lighthouse/settings.hpp"

namespace roost::quorum {

// Decides how long the lighthouse waits when the job as a whole cannot go on. Giving up too early
// would lose state that could be saved, and never giving up would hang the job.
class StallPolicy {
 public:
  explicit StallPolicy(const LighthouseSettings& settings) : settings_(settings) {}

  // Tells whether to put off all decisions, because most voters are silent and it may be this
  // lighthouse that is cut off.
  bool waits_out_isolation(const View& view, const Liveness& liveness, Time now);
  bool may_be_isolated() const { return isolation_timer_.is_running(); }

  // For a view whose voters are all absent: tells whether to keep them, since one of them may yet
  // come back with the state.
  bool waits_for_holders(const std::vector<Removal>& absent, Time now);
  void on_holder_present() { holder_timer_.reset(); }

  // Tells whether the job is paused although it has work left.
  static bool is_short_of_replicas(const View& view, const Peers& present, const CommitId& base);
  // Tells whether the job has lacked replicas, or a source to bootstrap from, for too long.
  bool has_stalled_too_long(bool is_stalled, Time now) {
    return stall_timer_.expired(is_stalled, settings_.stall_timeout, now);
  }

  void on_view(const View& view);
  // For when the lighthouse itself was held up, since that time must not count against the job.
  void restart_timers();

 private:
  LighthouseSettings settings_;
  ConditionTimer isolation_timer_;
  ConditionTimer holder_timer_;
  ConditionTimer stall_timer_;
};

}  // namespace roost::quorum
