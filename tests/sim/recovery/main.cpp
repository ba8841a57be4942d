// Runs the shipping recovery policies, with the shipping Lighthouse and Member, on hosts that die,
// flap, get notice and come late.

#include "../seeds.hpp"
#include "scenario.hpp"

namespace roost::sim::of_recovery {
namespace {

std::vector<std::string> hard_parts() {
  return {"recovered",
          "a host came late",
          "a host had notice",
          "a host was set aside",
          "all hosts left on notice",
          "a GPU was set aside",
          "a replica moved",
          "a replica used up its restarts",
          "a replica was given up",
          "a lighthouse froze",
          "a lighthouse was deposed",
          "moved the lighthouse: its host does not answer",
          "a controller died amid its changes",
          "a controller lost touch",
          "a controller attached",
          "stopped a supervisor late",
          "gave up on what fails everywhere",
          "gave up with the only view store"};
}

}  // namespace
}  // namespace roost::sim::of_recovery

int main(int count, char** arguments) try {
  using namespace roost::sim::of_recovery;
  return roost::sim::run_seeds<Scenario>(count, arguments, hard_parts());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
