#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"
#include "referee.hpp"

namespace roost::sim {

// How often each thing happened, to show that the seeds reach what they are meant to.
using Coverage = std::map<std::string, std::uint64_t, std::less<>>;

struct LighthouseNode : Node {
  std::unique_ptr<quorum::Lighthouse> machine;
  std::uint64_t store_version = 0;
  bool has_led = false;
};

// A snapshot, or the update that leads to `state`.
struct Payload {
  quorum::CommitId state;
  Model model;
  quorum::Attempt attempt;
  Time due;  // It cannot have been read before.
};

// What a learner has read of its state transfer.
struct Receiver {
  quorum::StateTransfer transfer;
  std::size_t fetched = 0;
  std::deque<Payload> buffer;
  std::optional<std::string> failure;
};

// One incarnation of a replica: the shipping Member, and a stand-in for its trainer.
struct MemberNode : Node {
  quorum::MemberId member_id;
  std::unique_ptr<quorum::Member> machine;
  LighthouseNode* lighthouse = nullptr;
  Time heard;

  Model model;
  quorum::CommitId commit_id;  // Of the model.
  bool asks = true;            // It takes tasks, and does not run its program.
  bool started = false;        // It has had its first Proceed.
  bool busy = false;
  Time stuck_until;  // The trainer, while heartbeats go on.
  bool warm = false;
  bool slow = false;      // At replaying.
  bool has_work = false;  // It had a vote in the last round.
  bool has_left = false;
  std::uint64_t applied = 0;

  std::vector<std::uint32_t> computed;
  bool weights_hashed = false;
  std::uint64_t entered_in = 0;           // The epoch.
  quorum::Attempt reached;                // Its newest all-reduce.
  bool blocked = false;                   // In that one.
  std::optional<quorum::Attempt> result;  // Whose sum it holds.

  Receiver receiver;
  Payload received;
};

// A job under faults, decided by one seed. world.cpp has the processes, trainer.cpp the stand-in
// trainers, links.cpp the data between them, and chaos.cpp the faults and the course of a run.
class World {
 public:
  World(std::uint64_t seed, bool trace, Coverage& coverage);

  // Throws a Violation.
  void run();

 private:
  // world.cpp
  void start_lighthouse();
  void tick(LighthouseNode& node);
  void flush(LighthouseNode& node);
  void on_removal(const LighthouseNode& node, const quorum::Removal& removal);
  void store(LighthouseNode& node, const quorum::ViewRecord& record);
  void check_view(LighthouseNode& node, const quorum::View& view);
  void check_loss(const quorum::View& view) const;
  void check_ending(quorum::Reason reason) const;
  void crash(LighthouseNode& node);
  void start_member(std::uint32_t replica);
  void tick(MemberNode& node);
  void flush(MemberNode& node);
  void crash(MemberNode& node);
  MemberNode& find(const quorum::MemberId& id) { return members_.at(id.incarnation - 1); }
  bool is_current(const MemberNode& node) const {
    return node.alive && current_.at(node.member_id.replica) == &node;
  }
  bool is_holder(const MemberNode& node) const;

  // trainer.cpp
  void work(MemberNode& node);
  void run_line(MemberNode& node);
  bool take_turn(MemberNode& node);
  void occupy(MemberNode& node, Duration duration, Scheduler::Action then);
  void bootstrap(MemberNode& node, bool lost);
  void restore(MemberNode& node);
  void proceed(MemberNode& node, bool replaying);
  void compute(MemberNode& node, std::uint32_t share);
  void apply(MemberNode& node, const quorum::task::Apply& task);
  void replay(MemberNode& node);
  void update(MemberNode& node, const quorum::CommitId& state, const quorum::Attempt& attempt);
  void leave(MemberNode& node, quorum::Leaving how);
  void dismiss(MemberNode& node, quorum::Reason reason);

  // links.cpp
  void reduce(MemberNode& node, const quorum::Attempt& attempt);
  void finish_reduce(MemberNode& node, const quorum::Attempt& attempt);
  void average(MemberNode& node);
  void unblock(MemberNode& node);
  void send_snapshot(MemberNode& node, const std::vector<quorum::StateTransfer>& transfers);
  void publish(MemberNode& node, Payload payload);
  bool follow(MemberNode& node, const quorum::StateTransfer& transfer);
  void fill_receiver(MemberNode& node);
  std::optional<Payload> fetch(MemberNode& node);

  // chaos.cpp
  bool recovers();
  void rejoin_calmly();
  void finish();
  void inject_fault();
  void end_member(MemberNode& victim);
  void disturb_member(MemberNode& victim);
  void inject_lighthouse_fault(LighthouseNode& victim);
  void cut_off(const Node& victim, Duration duration);
  bool has_ended() const { return stored_.view.ending || lacks_checkpoint_; }
  bool run_until(Duration limit, const std::function<bool()>& done);

  void note(std::string_view what, const std::string& detail = {});
  void note(std::string_view what, const MemberNode& node);

  Dice dice_;
  bool trace_;
  Coverage& coverage_;
  Scheduler scheduler_{dice_};
  std::uint32_t replicas_;
  Program program_;
  quorum::LighthouseSettings settings_;
  std::size_t buffer_size_;  // In updates.
  Referee referee_{program_};
  bool chaos_ = true;
  bool flips_ = false;
  bool restarts_ = true;
  bool calm_ = false;  // No live member may be lost.

  int next_node_ = 0;
  std::deque<LighthouseNode> lighthouses_;
  std::deque<MemberNode> members_;
  std::map<std::uint32_t, MemberNode*> current_;  // By replica.

  std::uint64_t store_version_ = 0;
  quorum::ViewRecord stored_;
  LighthouseNode* stored_lighthouse_ = nullptr;
  std::optional<Model> checkpoint_;
  bool lacks_checkpoint_ = false;
  std::optional<quorum::CommitId> finished_at_;
  // By state transfer and donor.
  std::map<std::pair<std::uint64_t, quorum::MemberId>, std::vector<Payload>> feeds_;
};

}  // namespace roost::sim
