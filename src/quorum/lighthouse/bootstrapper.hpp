#pragma once

#include "quorum/lighthouse/condition_timer.hpp"
#include "quorum/lighthouse/peer_table.hpp"
#include "quorum/lighthouse/settings.hpp"

namespace roost::quorum {

// Decides how a job without voters gets its first state: at its start, or after all replicas that
// held the state were lost.
//
// One learner is chosen as the source, and becomes the only voter of a bootstrapping view. Its own
// state, or its checkpoint, is the base of a new history. The other learners copy that state, and
// are then admitted together, so that each of them has shares in the first round.
class Bootstrapper {
 public:
  explicit Bootstrapper(const LighthouseSettings& settings) : settings_(settings) {}

  static bool can_be_source(const Peer* learner) {
    return learner->report.value().learner_status.can_bootstrap;
  }

  // Returns the source, or null while there is none or more learners are worth waiting for.
  Peer* choose_source(const View& view, const Peers& learners, Time now);
  // For a bootstrapping view: tells whether to end it, and admit the learners that have caught up.
  bool is_complete(const View& view, const Peers& present, bool all_caught_up, Time now);

  void on_view() { timer_.reset(); }

 private:
  LighthouseSettings settings_;
  // It runs from the first possible source's arrival, and again from the bootstrapping view on.
  ConditionTimer timer_;
};

}  // namespace roost::quorum
