#pragma once

#include <set>
#include <variant>
#include <vector>

#include "recovery/types.hpp"

namespace roost::recovery {

// Restarts one replica's trainer in place after each fault, until it ends or has to go elsewhere.
// "The trainer" is all ranks of one incarnation, which start and end together.
class ReplicaPolicy {
 public:
  struct StartTrainer {
    std::uint64_t incarnation = 0;
    std::uint32_t restarts = 0;
  };
  struct StopTrainer {
    bool gracefully = false;  // Its program has ended. Wait for its processes to exit.
  };
  // Tell the lighthouse, so that the other replicas go on at once.
  struct ReportDeath {
    std::uint64_t incarnation = 0;
  };
  struct AskToLeave {};
  // Have each rank say whether it is writing a checkpoint, through on_writer().
  struct WatchWriters {};
  // Tell the controller that a trainer which is to be stopped still writes a checkpoint.
  struct ReportWriting {
    bool is_news = false;
  };
  // The last action.
  struct Retire {
    Outcome outcome = Outcome::left;
  };
  using Action = std::variant<StartTrainer, StopTrainer, ReportDeath, AskToLeave, WatchWriters,
                              ReportWriting, Retire, Timeout, Wake>;

  // `restarts` counts those under the replica's earlier supervisors.
  ReplicaPolicy(const Settings& settings, SupervisorId id, std::uint32_t restarts, bool has_gpus);

  // Reports of the current trainer. The driver drops those of earlier incarnations.
  void on_rank_started() { ++trainer_.ranks_started; }
  void on_warming_up() { trainer_.ticks_warming_up = 0; }
  void on_joining() { trainer_.ticks_warming_up.reset(); }
  void on_joined() { trainer_.has_joined = true; }
  void on_committed(bool has_contributed);
  void on_leaving();
  void on_rank_ended(std::uint32_t rank, Outcome outcome);
  void on_fault(Cause cause, bool suspects_gpu);
  void on_writer(std::uint32_t rank, bool is_done);
  // One of its processes has died, after the trainer had failed or been halted.
  void on_writer_died();

  // The replica leaves at the end of a step, and with `to_move` asks for other hosts.
  void wind_down(bool to_move);
  // The same for other GPUs, but a trainer that has nothing to hand over is stopped at once.
  void leave_gpus();
  // Stops the trainer where it is, but for a checkpoint that it is writing.
  void halt();
  void on_notice() { has_notice_ = true; }
  void on_job_finished();
  // For a drill: the restart after the next fault waits this much longer.
  void stay_down(Duration pause) { extra_pause_ = pause; }

  // `frozen` is a rank whose process is stopped. The driver looks only if watches_for_freezes().
  void tick(std::optional<std::uint32_t> frozen);
  std::vector<Action> take_actions(Time now);

  std::uint64_t incarnation() const { return incarnation_; }
  bool is_running() const { return phase_ == Phase::running; }
  bool has_joined() const { return trainer_.has_joined; }
  // The lighthouse misses a trainer that freezes before its first heartbeat, or after its last.
  bool watches_for_freezes() const {
    return is_running() && (!trainer_.has_joined || trainer_.is_leaving);
  }

 private:
  enum class Phase : std::uint8_t {
    waiting,  // For `due_`.
    running,
    finishing,  // The trainer is out of the job, and may still write a checkpoint.
    stopped,    // The next take_actions() decides what follows.
    parked,     // The job is about to stop, so no restart is worth it.
    retired,
  };

  struct Trainer {
    std::uint32_t ranks_started = 0;
    bool has_joined = false;
    bool is_leaving = false;
    std::set<std::uint32_t> ended;
    Outcome outcome = Outcome::left;  // Of rank 0.
    std::optional<Cause> fault;
    bool suspects_gpu = false;

    std::uint64_t ticks_starting = 0;
    std::optional<std::uint64_t> ticks_warming_up;
    std::uint64_t ticks_frozen = 0;

    // While it is finishing.
    std::set<std::uint32_t> done_writing;
    bool is_writing = false;
    std::uint64_t ticks_finishing = 0;
    std::uint64_t ticks_silent = 0;
  };

  void check_running(std::optional<std::uint32_t> frozen);
  void check_finishing();
  void time_out(Timeout timeout);
  void take_out(bool may_finish_writing);
  void stop_trainer();
  void plan_restart(Time now);
  void retire(Outcome outcome);
  Outcome departure() const;

  Settings settings_;
  std::uint64_t incarnation_;
  std::uint32_t restarts_;
  bool has_gpus_;
  actor::RestartBudget budget_ = fresh_budget();
  Phase phase_ = Phase::waiting;
  Time due_ = Time::min();
  Duration extra_pause_{};
  Trainer trainer_;

  bool is_leaving_ = false;
  bool is_displaced_ = false;
  bool is_halted_ = false;
  bool has_notice_ = false;
  bool is_healing_ = false;  // It has committed no step since its last fault.
  std::vector<Action> actions_;
};

}  // namespace roost::recovery
