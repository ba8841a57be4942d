#include "recovery/replica_policy.hpp"

#include <utility>

#include "base/text.hpp"

namespace roost::recovery {
namespace {

constexpr std::chrono::seconds silent_trainer_timeout{5};
// A writer that gets no time on the processor may hold the GIL for long.
constexpr std::chrono::seconds silent_writer_timeout{60};
constexpr double least_start_seconds = 600;
// A warm-up may compile, and unlike a step it has no faster replica to be measured against.
constexpr double hang_timeouts_to_start = 6;

// After these, a checkpoint that is being written cannot be finished, or may be wrong.
bool spoils_checkpoint(Cause cause) {
  return cause == Cause::crash || cause == Cause::silent || cause == Cause::hung ||
         cause == Cause::diverged;
}

std::uint32_t restart_cost(Cause cause, bool suspects_gpu) {
  if (suspects_gpu) return 4;
  // Each time that such a replica rejoins, the others stand still until it is evicted again.
  return cause == Cause::cut_off ? 6 : 1;
}

}  // namespace

ReplicaPolicy::ReplicaPolicy(const Settings& settings, SupervisorId id, std::uint32_t restarts,
                             bool has_gpus)
    : settings_(settings), incarnation_(id), restarts_(restarts), has_gpus_(has_gpus) {}

void ReplicaPolicy::on_committed(bool has_contributed) {
  is_healing_ = false;
  if (has_contributed) budget_.reset();
}

void ReplicaPolicy::on_leaving() {
  if (is_running()) is_leaving_ = trainer_.is_leaving = true;
}

void ReplicaPolicy::on_rank_ended(std::uint32_t rank, Outcome outcome) {
  if (!is_running()) return;
  if (rank == 0) trainer_.outcome = outcome;
  trainer_.ended.insert(rank);
  if (trainer_.ended.size() < settings_.ranks()) return;
  actions_.emplace_back(StopTrainer{.gracefully = true});
  retire(trainer_.outcome == Outcome::left ? departure() : trainer_.outcome);
}

void ReplicaPolicy::on_fault(Cause cause, bool suspects_gpu) {
  if (!is_running()) return;
  trainer_.fault = cause;
  trainer_.suspects_gpu = suspects_gpu;
  is_healing_ = true;
  take_out(!spoils_checkpoint(cause));
}

void ReplicaPolicy::on_writer(std::uint32_t rank, bool is_done) {
  if (phase_ != Phase::finishing) return;
  trainer_.ticks_silent = 0;
  if (is_done) {
    trainer_.done_writing.insert(rank);
  } else if (!std::exchange(trainer_.is_writing, true)) {
    actions_.emplace_back(ReportWriting{.is_news = true});
  }
  if (trainer_.done_writing.size() == settings_.ranks()) stop_trainer();
}

void ReplicaPolicy::on_writer_died() {
  if (phase_ == Phase::finishing) stop_trainer();
}

void ReplicaPolicy::wind_down(bool to_move) {
  is_leaving_ = true;
  is_displaced_ = to_move;
  if (is_running()) actions_.emplace_back(AskToLeave{});
}

void ReplicaPolicy::leave_gpus() {
  is_leaving_ = is_displaced_ = true;
  if (!is_running()) return;
  if (is_healing_) {
    take_out(/*may_finish_writing=*/false);
  } else {
    actions_.emplace_back(AskToLeave{});
  }
}

void ReplicaPolicy::halt() {
  is_leaving_ = is_halted_ = true;
  if (is_running()) take_out(/*may_finish_writing=*/true);
  if (phase_ == Phase::parked) retire(departure());
}

void ReplicaPolicy::on_job_finished() {
  if (phase_ == Phase::waiting) retire(Outcome::late);  // Nobody is to wait for its restart.
}

void ReplicaPolicy::tick(std::optional<std::uint32_t> frozen) {
  if (phase_ == Phase::finishing) check_finishing();
  if (is_running()) check_running(frozen);
}

void ReplicaPolicy::check_running(std::optional<std::uint32_t> frozen) {
  const auto exceeds = [&](std::uint64_t ticks, double seconds) {
    return static_cast<double>(ticks) * in_seconds(settings_.tick) > std::max(seconds, 1.0);
  };
  const double to_warm_up = hang_timeouts_to_start * in_seconds(settings_.hang_timeout);
  const double to_start = std::max(to_warm_up, least_start_seconds);
  trainer_.ticks_frozen = frozen ? trainer_.ticks_frozen + 1 : 0;
  if (trainer_.ranks_started < settings_.ranks() && exceeds(++trainer_.ticks_starting, to_start)) {
    time_out({Cause::hung, text("its process has not started within {:g} s", to_start)});
  } else if (trainer_.ticks_warming_up && exceeds(++*trainer_.ticks_warming_up, to_warm_up)) {
    time_out({.cause = Cause::hung,
              .detail = text("its warm-up has taken {:g} s; if it needs more, raise --hang-timeout",
                             to_warm_up),
              .suspects_gpu = true});
  } else if (trainer_.ticks_frozen > settings_.ticks_in(settings_.silence_timeout)) {
    const char* doing = trainer_.has_joined ? "leaving" : "starting";
    time_out({Cause::silent, text("it froze while it was {}", doing), frozen});
  }
}

void ReplicaPolicy::check_finishing() {
  const Duration silence = trainer_.is_writing ? silent_writer_timeout : silent_trainer_timeout;
  if (++trainer_.ticks_finishing > settings_.ticks_in(settings_.write_timeout) ||
      ++trainer_.ticks_silent > settings_.ticks_in(silence)) {
    stop_trainer();
  } else if (trainer_.is_writing) {
    actions_.emplace_back(ReportWriting{});
  }
}

void ReplicaPolicy::time_out(Timeout timeout) {
  const Cause cause = timeout.cause;
  const bool suspects_gpu = timeout.suspects_gpu = timeout.suspects_gpu && has_gpus_;
  actions_.emplace_back(std::move(timeout));
  on_fault(cause, suspects_gpu);
}

void ReplicaPolicy::take_out(bool may_finish_writing) {
  actions_.emplace_back(ReportDeath{incarnation_});
  if (may_finish_writing && trainer_.has_joined) {
    phase_ = Phase::finishing;
    actions_.emplace_back(WatchWriters{});
  } else {
    stop_trainer();
  }
}

void ReplicaPolicy::stop_trainer() {
  actions_.emplace_back(StopTrainer{});
  phase_ = Phase::stopped;
}

std::vector<ReplicaPolicy::Action> ReplicaPolicy::take_actions(Time now) {
  if (phase_ == Phase::stopped) plan_restart(now);
  if (phase_ == Phase::waiting && (is_leaving_ || has_notice_)) retire(departure());
  if (phase_ == Phase::waiting && now >= due_) {
    phase_ = Phase::running;
    trainer_ = {};
    actions_.emplace_back(StartTrainer{++incarnation_, restarts_});
  }
  return std::exchange(actions_, {});
}

void ReplicaPolicy::plan_restart(Time now) {
  if (trainer_.fault == Cause::no_majority && !is_halted_) {
    phase_ = Phase::parked;
  } else if (!trainer_.fault || is_leaving_ || has_notice_) {
    retire(departure());
  } else if (settings_.max_restarts && restarts_ >= *settings_.max_restarts) {
    retire(Outcome::abandoned);
  } else if (const auto due =
                 budget_.spend(now, restart_cost(*trainer_.fault, trainer_.suspects_gpu))) {
    phase_ = Phase::waiting;
    due_ = *due + std::exchange(extra_pause_, {});
    ++restarts_;
    if (due_ > now) actions_.emplace_back(Wake{due_ - now});
  } else {
    retire(Outcome::failing);
  }
}

void ReplicaPolicy::retire(Outcome outcome) {
  phase_ = Phase::retired;
  actions_.emplace_back(Retire{outcome});
}

Outcome ReplicaPolicy::departure() const {
  return is_displaced_ || has_notice_ ? Outcome::displaced : Outcome::left;
}

}  // namespace roost::recovery
