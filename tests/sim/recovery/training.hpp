#pragma once

// The shipping Lighthouse and Member, in processes that the recovery policies start and stop. The
// trainers are minimal, since the other simulation tests the commit protocol.

#include <memory>
#include <set>

#include "cluster.hpp"
#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"

namespace roost::sim::of_recovery {

class Trainer;

// What the trainers and lighthouses of a job share: the view store, and the data between trainers.
struct Training {
  quorum::LighthouseSettings settings;
  std::uint64_t store_version = 0;
  quorum::ViewRecord stored;
  const Machine* store_machine = nullptr;  // If the store is not in the run folder.

  std::map<quorum::MemberId, Trainer*> trainers;
  std::map<quorum::Attempt, std::vector<Trainer*>> all_reduces;
  std::map<std::uint64_t, std::pair<quorum::CommitId, std::uint64_t>> snapshots;  // With the step.
  // The incarnation that has applied each commit, by its history and the replica.
  std::map<std::pair<std::uint64_t, ReplicaId>, std::uint64_t> appliers;
  std::uint64_t checkpoint = 0;
  std::uint64_t step = 0;  // The one committed last.
};

class LighthouseProcess : public Process {
 public:
  struct Hooks {
    std::function<void()> on_listening;
    std::function<void(quorum::MemberId, Cause)> on_evicted;
    std::function<void()> on_deposed;
  };

  LighthouseProcess(Cluster& cluster, Training& training, Machine& where, Hooks hooks);

  void on_report(const quorum::Report& report);
  void on_death(const quorum::MemberId& member);
  std::uint64_t term() const { return lighthouse_.term(); }
  bool may_be_isolated() const { return lighthouse_.may_be_isolated(); }

 private:
  void flush();
  void store(const quorum::ViewRecord& record);

  Cluster& cluster_;
  Training& training_;
  Hooks hooks_;
  quorum::Lighthouse lighthouse_;
  std::uint64_t store_version_;
  bool is_listening_ = false;
};

class Trainer : public Process {
 public:
  struct Hooks {
    std::function<LighthouseProcess*()> find_lighthouse;
    std::function<void()> on_joined;
    std::function<void(std::uint64_t step)> on_committed;
    std::function<void(std::uint64_t step)> on_resumed;
    std::function<void(std::uint64_t step, bool writes)> on_leaving;
    std::function<void(Cause)> on_dismissed;
  };

  Trainer(Cluster& cluster, Training& training, Machine& where, quorum::MemberId member,
          Hooks hooks);

  void on_directive(const quorum::Directive& directive);
  void ask_to_leave() { member_.ask_to_leave(); }

  std::uint64_t step() const { return step_; }
  std::uint64_t commits() const { return commits_; }

 private:
  void flush();
  bool take_task();
  void occupy(Duration duration, Scheduler::Action then);
  void reduce(const quorum::Attempt& attempt);
  void apply(const quorum::task::Apply& task);
  bool receive(const quorum::StateTransfer& transfer);

  Cluster& cluster_;
  Training& training_;
  Hooks hooks_;
  quorum::MemberId id_;
  quorum::Member member_;
  std::uint64_t step_ = 0;
  std::uint64_t received_step_ = 0;
  std::uint64_t commits_ = 0;
  std::optional<quorum::Attempt> reducing_;
  bool is_busy_ = false;
  bool has_begun_ = false;
  bool has_joined_ = false;
  bool leads_ = false;
  bool is_out_ = false;
};

}  // namespace roost::sim::of_recovery
