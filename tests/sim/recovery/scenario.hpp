#pragma once

#include "controller.hpp"

namespace roost::sim::of_recovery {

// One job under faults, decided by one seed. Faults strike for a while, and then the job must
// recover, and stop with a checkpoint when it is asked to.
class Scenario {
 public:
  Scenario(std::uint64_t seed, bool trace, Coverage& coverage);

  // Throws a Violation.
  void run();

 private:
  void inject_fault();
  void disturb_process();
  void disturb_controller();
  void kill(Machine& host, bool is_silent);
  void cut_off(Machine& machine, Duration duration);
  void give_notice(Machine& host);
  void lose_session(Machine& host);
  void attach_if_needed();

  bool run_until(Duration limit, const std::function<bool()>& is_done);
  bool has_recovered() const;
  void check_giving_up();
  void stop();
  Controller& controller() { return controllers_.back(); }

  template <typename T>
  T* pick(const std::vector<T*>& choices) {
    return choices.empty() ? nullptr : choices[cluster_.dice.below(choices.size())];
  }

  Cluster cluster_;
  Machine login_node_{.name = "login"};
  Job job_;
  std::deque<Controller> controllers_;
  bool is_attaching_ = false;
};

}  // namespace roost::sim::of_recovery
