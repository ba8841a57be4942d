// Runs the shipping Lighthouse and Member under simulated faults.
//
//   roost-sim             seeds 0 to $ROOST_SIM_SEEDS - 1, by default 2,000 of them
//   roost-sim SEED        replays one seed, and prints all that happens

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>

#include "base/text.hpp"
#include "chaos.hpp"

namespace roost::sim {
namespace {

// It is built in advance, since a failed assertion ends in a signal handler.
std::string replay_hint;  // NOLINT(*-avoid-non-const-global-variables)

extern "C" void print_replay_hint(int /*signal*/) {
  [[maybe_unused]] const auto written =
      ::write(STDERR_FILENO, replay_hint.data(), replay_hint.size());
}

bool passes(const char* program, std::uint64_t seed, bool trace, Coverage& coverage) {
  replay_hint = text("seed {} failed; replay it with: {} {}\n", seed, program, seed);
  try {
    Chaos(seed, trace, coverage).run();
    return true;
  } catch (const Violation& violation) {
    std::cerr << violation.what() << '\n' << replay_hint;
    return false;
  }
}

// A simulation that no longer reaches these has stopped testing the hard parts.
bool covers_enough(const Coverage& coverage) {
  using quorum::describe;
  using quorum::Reason;
  std::vector<std::string> wanted{"job: exact",
                                  "job: elastic",
                                  "job: DiLoCo",
                                  "job: TorchFT",
                                  "recovered, and healed once more",
                                  "lighthouse deposed",
                                  "a successor committed a doubtful round",
                                  "paused",
                                  "admitted during a pause",
                                  "admitted in a running job",
                                  "held for a replay",
                                  "held for a snapshot",
                                  "replayed",
                                  "replayed a once",
                                  "restored again",
                                  "a long once",
                                  "a void round",
                                  "hashed in full",
                                  "the digests of a round differed",
                                  "a buffer was backlogged",
                                  "a buffer overflowed",
                                  "a learner lost a donor",
                                  "a donor could not dial",
                                  "a rank was silent",
                                  "left early",
                                  "bootstrapped from a checkpoint",
                                  "no checkpoint to bootstrap from",
                                  "dismissed: " + describe(Reason::lost_track)};
  for (const Reason reason : {Reason::silent, Reason::hung, Reason::cut_off, Reason::diverged}) {
    wanted.push_back("removed: " + describe(reason));
  }
  for (const Reason reason :
       {Reason::job_over, Reason::no_majority, Reason::state_lost, Reason::too_few_replicas}) {
    wanted.push_back("ended: " + describe(reason));
  }
  bool enough = true;
  for (const std::string& what : wanted) {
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
}  // namespace roost::sim

int main(int count, char** arguments) {
  try {
    return roost::sim::run(count, arguments);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n' << roost::sim::replay_hint;
    return 1;
  }
}
