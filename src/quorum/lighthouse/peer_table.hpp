#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/clock.hpp"
#include "quorum/messages.hpp"

namespace roost::quorum {

// What one lighthouse knows of the newest incarnation of a replica.
struct Peer {
  MemberId id;
  Time heard;
  bool connected = true;
  bool dead = false;
  bool is_voter = false;
  bool silence_reported = false;  // While it was waiting for a vote.
  // Only one that was sent to this lighthouse, so its sender is fenced off from older ones.
  std::optional<Report> report;
  std::optional<Dismissal> expelled;  // Before it had a vote.

  // Whether it has `state`, or can reach it with the result that it holds.
  bool holds(const CommitId& state) const;
  bool can_snapshot() const { return report && report->can_snapshot; }
  bool suspends_deadline() const { return report && report->deadline_suspended; }
  bool voted_for_round_after(const CommitId& state, std::uint64_t epoch) const;
};

// All replicas that a lighthouse has heard of lately.
class PeerTable {
 public:
  explicit PeerTable(Duration silence_timeout) : silence_timeout_(silence_timeout) {}
  PeerTable(PeerTable&&) = default;
  PeerTable& operator=(PeerTable&&) = default;
  ~PeerTable() = default;

  // Adds the member, in place of an older incarnation. Null if a newer one is known.
  Peer* enter(const MemberId& id, Time now);
  Peer* find(const MemberId& id);

  // Null for a member that can take part.
  std::optional<Removal> absence(const MemberId& id, Time now) const;
  void mark_voters(const View& view);
  void reset_silence_timers(Time now);
  // Those without a vote, that is. Members that choose a new number at each start add up.
  void forget_unheard_since(Time time, const View& view);

  // In the order of their replicas.
  const std::vector<std::reference_wrapper<Peer>>& peers() { return in_order_; }

 private:
  Duration silence_timeout_;
  // No tree, since to walk one of thousands took most of a round's time.
  std::unordered_map<std::uint32_t, Peer> peers_;
  std::vector<std::reference_wrapper<Peer>> in_order_;
};

// The first way in which a newcomer differs from the job, if there is one.
std::optional<std::string> first_difference(const std::vector<Setting>& newcomer,
                                            const std::vector<Setting>& job);
std::optional<std::string> first_difference(const JoinRequest& newcomer, const View& job);

}  // namespace roost::quorum
