#pragma once

#include <map>
#include <vector>

#include "recovery/deployment.hpp"

namespace roost::recovery {

// A supervisor that has died or fallen silent.
struct Loss {
  SupervisorId supervisor = 0;
  Cause cause = Cause::crash;
  std::string detail;
};

// Decides which supervisors are lost.
//
// A detached job goes on without its controller, which must not tear it down just because the
// controller itself is cut off. So there a loss counts only once some host has answered after it.
class FailureDetector {
 public:
  struct Verdict {
    std::vector<Loss> losses;  // Those of hosts first, since they explain the others.
    bool needs_ping = false;
    bool is_out_of_touch = false;
  };

  FailureDetector(const Deployment& job, const Settings& settings)
      : job_(job), settings_(settings) {}

  void on_answer(SupervisorId id);
  void on_failure(Loss loss);
  // These need no confirmation: the controller has just reached the others.
  void on_attached(const std::vector<Loss>& gone);
  void tick();
  Verdict take_verdict();

  // For how many ticks it has not answered.
  std::uint64_t silence_of(SupervisorId id) const;

 private:
  bool is_expected(const Loss& loss) const;
  bool can_any_host_answer() const;

  const Deployment& job_;
  const Settings& settings_;
  std::map<SupervisorId, Silence> silences_;
  std::map<SupervisorId, Loss> suspected_;
  std::vector<Loss> confirmed_;
  std::optional<std::uint64_t> ticks_since_ping_;
  bool needs_ping_ = false;
};

}  // namespace roost::recovery
