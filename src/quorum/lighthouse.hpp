#pragma once

// The lighthouse decides who is in a training job, and which rounds are committed.
//
// The problem. Replicas sum their gradients with each other directly, and any of them can fail in
// the middle of a sum. Some may then hold the result while others do not. All replicas that go on
// must still apply exactly the same updates, even if the lighthouse itself fails or is replaced
// while it is alive.
//
// The protocol. A *view* is a numbered membership. Its members are *voters*, and a replica that
// wants to join is a *learner* until it has copied the state. A *round* is what one commit decides,
// usually a training step.
//
//  1. Each voter computes its shares, takes part in the all-reduce, and votes once it has the sum.
//  2. When all voters have voted, the lighthouse commits the round, and they apply the sum.
//  3. If a voter fails, the lighthouse makes a view without it, which aborts the open round.
//  4. Each view is stored by compare-and-swap before any member sees it. Commits are not stored.
//
// A new lighthouse claims the store with a higher *term*. A member that has heard that term ignores
// older ones: it is *fenced*. The predecessor can then neither commit, since it lacks that member's
// vote, nor remove the member, since its compare-and-swap fails.
//
// This class joins the parts in lighthouse/, each of which makes one kind of decision:
//
//   PeerTable          who is alive
//   CommitTracker      when a round is committed, and how far a predecessor got
//   HangDetector       whom to remove from a round that is stuck
//   TransferScheduler  how learners catch up
//   Bootstrapper       where the first state comes from
//   StallPolicy        how long to wait when the job cannot go on
//
// None of them has I/O, a clock or locks. driver/lighthouse_server.hpp runs a lighthouse on real
// sockets, and tests/sim/ runs it under simulated faults. member.hpp has the replicas' side.

#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "quorum/lighthouse/bootstrapper.hpp"
#include "quorum/lighthouse/commit_tracker.hpp"
#include "quorum/lighthouse/hang_detector.hpp"
#include "quorum/lighthouse/stall_policy.hpp"
#include "quorum/lighthouse/transfer_scheduler.hpp"
#include "quorum/lighthouse/view_change.hpp"

namespace roost::quorum {

class Lighthouse {
 public:
  // What the driver has to do.
  struct Effects {
    // Compare-and-swap this against the last record read or written, and then call on_stored().
    std::optional<ViewRecord> store;
    std::vector<std::pair<MemberId, Directive>> directives;
    // The rest is news for the job's supervisor. A removal may repeat one that a predecessor gave.
    std::vector<Removal> removals;
    std::vector<Pause> pauses;
    std::optional<Reason> ending;
  };

  // Succeeds the lighthouse that wrote `stored`. Its first effect is to store its own term.
  Lighthouse(LighthouseSettings settings, ViewRecord stored, Time now);

  void on_report(Report report, Time now);
  void on_disconnect(const MemberId& member);
  void on_death(const MemberId& member, Time now);
  void on_stored(bool swapped, Time now);
  // Tells it that a lighthouse with this term exists.
  void on_term(std::uint64_t term);
  // Call this once per heartbeat.
  void tick(Time now);

  // All decisions are made here, so that one pass over the members serves a batch of reports.
  Effects take_effects(Time now);

  std::uint64_t term() const { return term_; }
  // Another lighthouse has taken over, and this one does nothing more.
  bool deposed() const { return phase_ == Phase::deposed; }
  // Most voters are silent, so it may be this lighthouse that is cut off.
  bool may_be_isolated() const { return stalls_.may_be_isolated(); }

 private:
  enum class Phase : std::uint8_t {
    claiming,    // Its term is being stored.
    recovering,  // It is finding out how far the stored view got.
    leading,
    deposed,
  };

  void decide(Time now);
  std::optional<CommitId> decide_base(Liveness& voters);
  void decide_round(ViewChange change, const Peers& learners, Time now);
  void decide_during_bootstrap(ViewChange change, const Peers& learners, Time now);
  void decide_without_holder(const ViewChange& change, Time now);
  void bootstrap(Time now);

  void commit(const CommitId& state, Time now);
  ViewUpdate view_after(const ViewChange& change) const;
  void propose(ViewUpdate update);
  void store(View view);
  void end_job(Reason reason);

  void send(const MemberId& member, std::optional<JobStatus> status,
            std::optional<Dismissal> dismissal);
  void add_view(JobStatus& status, std::uint64_t known_epoch) const;
  void send_directive(const Peer& peer);
  void send_directives();
  void report_removals(const std::vector<Removal>& removals);

  LighthouseSettings settings_;
  std::uint64_t term_;
  Phase phase_ = Phase::claiming;
  std::shared_ptr<const View> view_;  // The newest view that has been stored.
  std::optional<View> proposed_;      // While this is being stored, nothing else is decided.
  // Those that led to the last few views, and then that of the proposed one if it has one.
  std::deque<std::shared_ptr<const ViewUpdate>> updates_;

  PeerTable peers_;
  CommitTracker commits_;
  HangDetector hangs_;
  TransferScheduler transfers_;
  Bootstrapper bootstrapper_;
  StallPolicy stalls_;

  Effects effects_;
  bool must_decide_ = true;
  std::uint64_t directives_sent_ = 0;
  Time last_tick_;
};

}  // namespace roost::quorum
