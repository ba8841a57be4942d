// Runs the shipping recovery policies, with the shipping Lighthouse and Member, on hosts that die,
// flap, get notice and come late.
//
//   roost-recovery-sim             seeds 0 to $ROOST_SIM_SEEDS - 1, by default 2,000 of them
//   roost-recovery-sim SEED        replays one seed, and prints all that happens

#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "scenario.hpp"

namespace roost::sim::of_recovery {
namespace {

// Ready before it is needed, since an assertion that fails ends in a signal handler.
std::string replay_hint;  // NOLINT(*-avoid-non-const-global-variables)

extern "C" void print_replay_hint(int /*signal*/) {
  [[maybe_unused]] const auto written =
      ::write(STDERR_FILENO, replay_hint.data(), replay_hint.size());
}

bool passes(const char* program, std::uint64_t seed, bool trace, Coverage& coverage) {
  replay_hint = text("seed {} failed; replay it with: {} {}\n", seed, program, seed);
  try {
    Scenario(seed, trace, coverage).run();
    return true;
  } catch (const std::exception& violation) {
    std::cerr << violation.what() << '\n' << replay_hint;
    return false;
  }
}

// A simulation that does not reach these is not testing the hard parts.
bool covers_enough(const Coverage& coverage) {
  bool enough = true;
  for (const char* what :
       {"recovered", "a host came late", "a host had notice", "a host was set aside",
        "all hosts left on notice", "a GPU was set aside", "a replica moved",
        "a replica used up its restarts", "a replica was given up", "a lighthouse froze",
        "a lighthouse was deposed", "moved the lighthouse: its host does not answer",
        "a controller died amid its changes", "a controller lost touch", "a controller attached",
        "stopped a supervisor late", "gave up on what fails everywhere",
        "gave up with the only view store"}) {
    if (coverage.contains(what)) continue;
    std::cerr << "no seed reached: " << what << '\n';
    enough = false;
  }
  return enough;
}

int run(int count, char** arguments) {
  std::ignore = std::signal(SIGABRT, print_replay_hint);
  Coverage coverage;
  if (count > 1) {
    std::cout << std::unitbuf;
    return passes(arguments[0], std::stoull(arguments[1]), true, coverage) ? 0 : 1;
  }
  const char* wanted = std::getenv("ROOST_SIM_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  const std::uint64_t seeds = wanted == nullptr ? 2000 : std::stoull(wanted);
  int failures = 0;
  for (std::uint64_t seed = 0; seed < seeds && failures < 10; ++seed) {
    if (!passes(arguments[0], seed, false, coverage)) ++failures;
  }
  if (failures > 0) return 1;
  for (const auto& [what, times] : coverage) std::cout << text("{:10}  {}\n", times, what);
  std::cout << seeds << " seeds passed\n";
  return seeds < 2000 || covers_enough(coverage) ? 0 : 1;
}

}  // namespace
}  // namespace roost::sim::of_recovery

int main(int count, char** arguments) {
  try {
    return roost::sim::of_recovery::run(count, arguments);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
