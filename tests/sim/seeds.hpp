// The command line of both simulations.
//
//   PROGRAM         seeds 0 to $ROOST_SIM_SEEDS - 1, by default 2,000 of them
//   PROGRAM SEED    replays one seed, and prints all that happens

#pragma once

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/text.hpp"

namespace roost::sim {

// How often each situation came up.
using Coverage = std::map<std::string, std::uint64_t, std::less<>>;

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// It is built in advance, since a failed assertion ends in a signal handler.
inline std::string replay_hint;  // NOLINT(*-avoid-non-const-global-variables)

extern "C" inline void print_replay_hint(int /*signal*/) {
  [[maybe_unused]] const auto written =
      ::write(STDERR_FILENO, replay_hint.data(), replay_hint.size());
}

template <typename Simulation>
bool passes(const char* program, std::uint64_t seed, bool trace, Coverage& coverage) {
  replay_hint = text("seed {} failed; replay it with: {} {}\n", seed, program, seed);
  try {
    Simulation(seed, trace, coverage).run();
    return true;
  } catch (const std::exception& violation) {
    std::cerr << violation.what() << '\n' << replay_hint;
    return false;
  }
}

// A simulation that no longer reaches all of `wanted` has stopped testing the hard parts.
template <typename Simulation>
int run_seeds(int count, char** arguments, const std::vector<std::string>& wanted) {
  constexpr std::uint64_t enough_seeds = 2000;
  std::ignore = std::signal(SIGABRT, print_replay_hint);
  Coverage coverage;
  if (count > 1) {
    std::cout << std::unitbuf;
    return passes<Simulation>(arguments[0], std::stoull(arguments[1]), true, coverage) ? 0 : 1;
  }
  const char* given = std::getenv("ROOST_SIM_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  const std::uint64_t seeds = given == nullptr ? enough_seeds : std::stoull(given);
  int failures = 0;
  for (std::uint64_t seed = 0; seed < seeds && failures < 10; ++seed) {
    if (!passes<Simulation>(arguments[0], seed, false, coverage)) ++failures;
  }
  if (failures > 0) return 1;
  for (const auto& [what, times] : coverage) std::cout << text("{:10}  {}\n", times, what);
  std::cout << seeds << " seeds passed\n";
  for (const std::string& what : wanted) {
    if (seeds < enough_seeds || coverage.contains(what)) continue;
    std::cerr << "no seed reached: " << what << '\n';
    ++failures;
  }
  return failures > 0 ? 1 : 0;
}

}  // namespace roost::sim
