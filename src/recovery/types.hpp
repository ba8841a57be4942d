#pragma once

// What the three recovery policies share. JobPolicy runs in the controller and decides what runs
// where. ReplicaPolicy and LighthousePolicy run on the hosts and restart in place, so that a
// detached job goes on without its controller. None of them does I/O, reads a clock or locks: a
// driver calls a method for each event, and then carries out what take_actions() returns.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "actor/restart_budget.hpp"
#include "base/clock.hpp"

namespace roost::recovery {

using ReplicaId = std::uint32_t;
using HostId = std::string;

// A supervisor is the process that looks after one host, one replica or the lighthouse. Ids rise,
// and a replica's trainers take their incarnations from the range that follows their supervisor's.
using SupervisorId = std::uint64_t;
constexpr SupervisorId incarnations_per_supervisor = 1U << 20U;

enum class Role : std::uint8_t { host, lighthouse, replica };

// Why something failed. The names are the values of `kind` in the event log.
enum class Cause : std::uint8_t {
  crash,
  exception,
  gpu,
  collective,  // A drill broke an all-reduce.
  lost,        // A host has gone.
  unfit,       // A host cannot run what it was given.
  // The lighthouse dismisses a trainer for these. quorum::Reason explains them.
  died,
  left,
  disconnected,
  silent,
  hung,
  cut_off,
  diverged,
  evicted,
  lost_track,
  no_lighthouse,
  no_majority,
  state_lost,
  too_few_replicas,
  job_over,
};

// How a replica's time on its hosts has ended.
enum class Outcome : std::uint8_t {
  finished,
  late,       // It came after the job's end.
  left,       // It was asked to leave the job.
  abandoned,  // It keeps failing, and is given up.
  displaced,  // It needs other hosts or other GPUs.
  failing,    // Its restarts are used up. JobPolicy turns that into one of the two above.
};

struct Settings {
  std::uint32_t replicas = 1;
  std::uint32_t working_hosts = 1;  // All but the spares.
  std::uint32_t replicas_per_host = 1;
  std::uint32_t hosts_per_replica = 1;
  std::uint32_t ranks_per_host = 1;
  bool is_local = false;  // The job has one machine, and will get no other.
  bool is_detached = false;
  std::optional<std::uint32_t> max_restarts;

  Duration tick = std::chrono::seconds(1);
  Duration silence_timeout = std::chrono::seconds(5);
  Duration hang_timeout = std::chrono::minutes(5);
  Duration host_timeout = std::chrono::seconds(30);
  Duration write_timeout = std::chrono::minutes(10);  // For one checkpoint.

  std::uint32_t ranks() const { return hosts_per_replica * ranks_per_host; }

  // Timeouts are counted in ticks, so that time for which the watcher was suspended does not count.
  std::uint64_t ticks_in(Duration span) const {
    span = std::max<Duration>(span, std::chrono::seconds(1));
    return static_cast<std::uint64_t>((span + tick - Duration(1)) / tick);
  }
};

// For every process of a job: ten restarts in a row, however long they take. Progress resets it.
inline actor::RestartBudget fresh_budget() {
  using namespace std::chrono_literals;
  const RestartPolicy policy{
      .budget = 10, .window = std::chrono::years(100), .backoff = 10ms, .max_backoff = 2s};
  return actor::RestartBudget(policy, /*first_is_immediate=*/true);
}

// Counts the ticks for which a process has left a question unanswered.
struct Silence {
  std::uint64_t ticks = 0;
  bool has_ever_answered = false;
  bool has_just_answered = false;

  void on_answer() { has_ever_answered = has_just_answered = true; }
  void tick() {
    ticks = has_just_answered ? 0 : ticks + 1;
    has_just_answered = false;
  }
};

// An action of the two policies on the hosts: call take_actions() again after this long.
struct Wake {
  Duration delay{};
};

// Another: log this fault, which the policy has found by itself and has already acted on.
struct Timeout {
  Cause cause = Cause::silent;
  std::string detail;
  std::optional<std::uint32_t> rank;
  bool suspects_gpu = false;
};

}  // namespace roost::recovery
