#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"
#include "referee.hpp"
#include "scheduler.hpp"

namespace roost::sim {

// How often each thing happened, to show that the seeds reach what they are meant to.
using Coverage = std::map<std::string, std::uint64_t>;

struct LighthouseNode : Node {
  std::unique_ptr<quorum::Lighthouse> machine;
  std::uint64_t store_version = 0;
  bool has_led = false;
};

// One incarnation of a replica: the shipping Member, and a stand-in for its trainer.
struct MemberNode : Node {
  quorum::MemberId member_id;
  std::unique_ptr<quorum::Member> machine;
  LighthouseNode* lighthouse = nullptr;
  Time heard;

  Weights weights = 0;
  std::optional<quorum::Mark> weights_mark;
  std::vector<Gradient> partial_sum;
  Sum result;
  std::optional<std::uint64_t> offer_key;
  bool busy = false;
  std::optional<std::uint64_t> blocked_in_epoch;  // In an all-reduce or a transfer.
  Time stuck_until;                               // The trainer, while heartbeats go on.
  std::uint64_t last_step = UINT64_MAX;           // Its program ends after this one.
  bool has_left = false;
};

// A job under faults, decided by one seed. world.cpp has the processes, trainer.cpp the stand-in
// trainers, and chaos.cpp the faults and the course of a run.
class World {
 public:
  World(std::uint64_t seed, bool trace, Coverage& coverage);

  // Throws a Violation.
  void run();

 private:
  void start_lighthouse();
  void tick(LighthouseNode& node);
  void flush(LighthouseNode& node);
  void store(LighthouseNode& node, const quorum::Record& record);
  void check_ending(quorum::Reason reason) const;
  void crash(LighthouseNode& node);

  void start_member(std::uint32_t replica);
  void tick(MemberNode& node);
  void flush(MemberNode& node);
  void crash(MemberNode& node);
  MemberNode* find(const quorum::MemberId& id);
  bool holds_newest(const MemberNode& node) const;

  void work(MemberNode& node);
  void occupy(MemberNode& node, Duration duration, Scheduler::Action then);
  void heal(MemberNode& node, const quorum::task::Heal& task);
  void reduce(MemberNode& node, const quorum::task::Reduce& task);
  void finish_reduce(MemberNode& node, const quorum::task::Reduce& task, const Sum& sum);
  void apply(MemberNode& node, const quorum::task::Apply& task);

  void inject_fault();
  void inject_member_fault(MemberNode& victim);
  void inject_lighthouse_fault(LighthouseNode& victim);
  void cut_off(const Node& victim, Duration duration);
  bool run_until(Duration limit, const std::function<bool()>& done);
  void note(const std::string& what, const std::string& detail = {});

  Dice dice_;
  bool trace_;
  Coverage& coverage_;
  Scheduler scheduler_{dice_};
  std::uint32_t replicas_;
  std::uint32_t shares_;
  quorum::LighthouseSettings settings_;
  Referee referee_{shares_};
  bool chaos_ = true;
  bool restarts_ = true;
  std::uint64_t left_at_ = 0;  // The newest step after which a member has left.

  int next_node_ = 0;
  std::deque<LighthouseNode> lighthouses_;
  std::deque<MemberNode> members_;
  std::map<std::uint32_t, MemberNode*> current_;  // By replica.

  std::uint64_t store_version_ = 0;
  quorum::Record stored_;
  LighthouseNode* stored_lighthouse_ = nullptr;
  std::map<quorum::Attempt, std::map<std::uint32_t, std::vector<Gradient>>> contributions_;
};

}  // namespace roost::sim
