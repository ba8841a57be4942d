#pragma once

#include <functional>

#include "world.hpp"

namespace roost::sim {

// Runs one seed. It injects faults for a while, and then requires that the job recovers, heals one
// more replica without harm to the others, and reaches the end of its program.
class Chaos {
 public:
  Chaos(std::uint64_t seed, bool trace, Coverage& coverage) : sim_(seed, trace, coverage) {}

  // Throws a Violation if a promise is broken.
  void run();

 private:
  bool recovers();
  void rejoin_calmly();
  void finish();
  bool run_until(Duration limit, const std::function<bool()>& done);

  void inject_fault();
  void end_member(MemberNode& victim);
  void disturb_member(MemberNode& victim);
  void inject_lighthouse_fault(LighthouseNode& victim);
  void cut_off(const Node& victim, Duration duration);

  Context sim_;
  World world_{sim_};
  bool flips_ = false;  // In this run, bits of the weights may flip.
};

}  // namespace roost::sim
