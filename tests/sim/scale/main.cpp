// Takes 10,000 members through a death and a return.

#include <iostream>

#include "base/text.hpp"
#include "large_job.hpp"

namespace roost::sim {
namespace {

constexpr std::uint32_t size = 10'000;
constexpr std::size_t most_bytes_for_each = 1000;

void demand(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(text("it is not true that {}", what));
}

void step_until(LargeJob& job, std::size_t voters) {
  for (int steps = 0; steps < 3; ++steps) {
    demand(job.step().bytes_sent < size * most_bytes_for_each, "the bytes grow with the members");
  }
  demand(job.stored_view().voters.size() == voters, "the membership has changed");
  for (std::uint32_t replica = 0; replica < size; replica += 1000) {
    demand(net::encode(*job.member(replica).view()) == net::encode(job.stored_view()),
           "each member has worked out the stored view");
  }
}

void run() {
  LargeJob job(size);
  job.kill({4321, 1});
  step_until(job, size - 1);
  job.start({4321, 2});
  step_until(job, size);
  demand(job.most_donors() == quorum::max_donors, "the learner had 8 donors");
}

}  // namespace
}  // namespace roost::sim

int main() try { roost::sim::run(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
