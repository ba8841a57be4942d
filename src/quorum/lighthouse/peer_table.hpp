#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.hpp"
#include "quorum/messages.hpp"

namespace roost::quorum {

// What a lighthouse knows about the newest incarnation of one replica.
struct Peer {
  MemberId id;
  Time heard;
  bool connected = true;
  bool dead = false;
  bool is_voter = false;
  bool silence_reported = false;  // It fell silent as a learner, and its supervisor was told.
  // Its newest report to this lighthouse's term. Having one proves that the peer is fenced.
  std::optional<Report> report;
  std::optional<Dismissal> expelled;  // Set if it was given up as a learner.

  // Tells whether it has `state`, or can reach that by applying the result that it holds.
  bool holds(const CommitId& state) const;
  bool can_snapshot() const { return report && report->can_snapshot; }
  bool suspends_deadline() const { return report && report->deadline_suspended; }
  bool is_ready_for_round_after(const CommitId& state, std::uint64_t epoch) const;
  bool voted_for_round_after(const CommitId& state, std::uint64_t epoch) const;
  // For a peer that has reported and is not a voter: why it may not join the job, if it may not.
  std::optional<Dismissal> refusal(const View& view) const;
};

using Peers = std::vector<Peer*>;  // They are always in the order of their ids.

// The voters of a view, divided into those that go on and those that the next view leaves out.
struct Liveness {
  Peers present;
  std::vector<Removal> absent;

  void remove(const Peer* peer, Reason reason, std::string detail = {});
};

// All replicas that a lighthouse has heard of lately, and its failure detector for them. There is
// an entry for the replica of every voter, although it may be that of a newer incarnation.
class PeerTable {
 public:
  explicit PeerTable(Duration silence_timeout) : silence_timeout_(silence_timeout) {}
  PeerTable(PeerTable&&) = default;
  PeerTable& operator=(PeerTable&&) = default;
  ~PeerTable() = default;

  // Adds the member, replacing an older incarnation. Returns null if a newer one is known.
  Peer* enter(const MemberId& id, Time now);
  const Peer* find(const MemberId& id) const;
  // Returns them in the order of their replicas.
  const std::vector<std::reference_wrapper<Peer>>& all() const { return in_order_; }

  void on_view(const View& view);
  void on_disconnect(const MemberId& id, const View& view);
  // A disconnected voter is dead once a newcomer has its name. For a job without a supervisor, this
  // is the only sign that the voter will not come back.
  void mark_predecessors_dead(const Peer& newcomer, const View& view);
  void reset_silence_timers(Time now);
  // Forgets the peers that are not voters and have been silent since then. Otherwise members that
  // choose a new replica number at each start would pile up.
  void forget_unheard_since(Time time, const View& view);

  Liveness check_voters(const View& view, Time now);
  // Returns the live peers that have asked to join, and may.
  Peers learners(const View& view, Time now);
  // Returns each learner that has fallen silent, once. Such a learner delays nobody, but its
  // supervisor has no other way to find out that it is frozen.
  std::vector<Removal> take_silent_learners(Time now);

 private:
  Peer* find_to_change(const MemberId& id);
  // Returns why the peer cannot take part, or null if it can.
  std::optional<Removal> absence(const Peer& peer, Time now) const;

  Duration silence_timeout_;
  // A hash map and a vector, because walking a tree of thousands would take most of a round's time.
  std::unordered_map<std::uint32_t, Peer> peers_;
  std::vector<std::reference_wrapper<Peer>> in_order_;
};

}  // namespace roost::quorum
