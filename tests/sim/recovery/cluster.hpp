#pragma once

#include <deque>
#include <functional>
#include <iostream>
#include <map>
#include <string>

#include "../scheduler.hpp"
#include "../seeds.hpp"
#include "base/text.hpp"
#include "recovery/types.hpp"

namespace roost::sim::of_recovery {

using recovery::Cause;
using recovery::Outcome;
using recovery::ReplicaId;
using recovery::SupervisorId;

struct Machine {
  std::string name;
  bool sees_run_folder = true;
  std::uint32_t gpus = 0;

  bool is_up = true;
  bool is_cut_off = false;  // From all other machines.
  bool has_notice = false;
  // Messages that are under way are lost when this rises: at a death, and after a long cut.
  std::uint64_t session = 0;
};

// A simulated process. Its messages and timers end with it.
struct Process : Node {
  explicit Process(Machine& where) : machine(&where) {}
  Machine* machine;
};

// Something that goes on failing after the other faults have stopped.
enum class Defect : std::uint8_t {
  none,
  machine,     // Every trainer on the first host crashes.
  gpu,         // So does every trainer in that host's first slot, with a GPU's error.
  trainer,     // Replica 0 crashes wherever it runs.
  supervisor,  // So does its supervisor.
  lighthouse,
};

// Time, chance and the network, which all parts of one simulated job share.
class Cluster {
 public:
  Cluster(std::uint64_t seed, bool trace, Coverage& coverage)
      : dice(seed), trace_(trace), coverage_(coverage) {}

  Time now() const { return scheduler.now(); }
  double unix_time() const { return in_seconds(now() - Time{}) + 1; }

  static bool reaches(const Machine& from, const Machine& to) {
    return &from == &to || (from.is_up && to.is_up && !from.is_cut_off && !to.is_cut_off);
  }

  // As between actors: in order, held up by a cut, and lost only with a session.
  void send(const Machine& from, const Machine& to, Scheduler::Action deliver) {
    std::deque<Message>& queue = queues_[{&from, &to}];
    queue.push_back({from.session + to.session, std::move(deliver)});
    if (queue.size() == 1) deliver_soon(from, to, 3ms);
  }

  void send(const Process& from, const Process& to, Scheduler::Action deliver) {
    if (!from.alive) return;
    send(*from.machine, *to.machine, [&to, deliver = std::move(deliver)] {
      if (to.alive) deliver();
    });
  }

  // As between a member and the lighthouse, which repeat what is lost.
  void send_unreliably(const Process& from, const Process& to, Scheduler::Action deliver) {
    if (reaches(*from.machine, *to.machine)) scheduler.on(to, dice.up_to(3ms), std::move(deliver));
  }

  void every(const Process& process, Duration period, const Scheduler::Action& action) {
    scheduler.on(process, period, [this, &process, period, action] {
      action();
      every(process, period, action);
    });
  }

  void note(const std::string& what, const std::string& detail = {}) {
    ++coverage_[what];
    if (trace_) std::cout << text("{:9.4f}  {} {}\n", in_seconds(now() - Time{}), what, detail);
  }

  Dice dice;
  Scheduler scheduler{dice};
  recovery::Settings settings;
  Defect defect = Defect::none;
  std::deque<Machine> hosts;

 private:
  struct Message {
    std::uint64_t sessions = 0;
    Scheduler::Action deliver;
  };

  void deliver_soon(const Machine& from, const Machine& to, Duration latency) {
    scheduler.after(dice.up_to(latency), [this, &from, &to] {
      std::deque<Message>& queue = queues_[{&from, &to}];
      while (!queue.empty()) {
        const bool is_lost =
            &from != &to && (queue.front().sessions != from.session + to.session || !to.is_up);
        if (!is_lost && !reaches(from, to)) {
          deliver_soon(from, to, 200ms);
          return;
        }
        if (!is_lost) queue.front().deliver();  // It stays queued, so that this is the only reader.
        queue.pop_front();
      }
    });
  }

  bool trace_;
  Coverage& coverage_;
  std::map<std::pair<const Machine*, const Machine*>, std::deque<Message>> queues_;
};

}  // namespace roost::sim::of_recovery
