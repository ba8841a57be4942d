// The lighthouse's work in a step, for 100 to 10,000 members.

#include <algorithm>
#include <iostream>
#include <vector>

#include "base/text.hpp"
#include "large_job.hpp"

namespace roost::bench {
namespace {

std::string shown(const sim::LargeJob::Cost& cost) {
  return text("{:.3f} ms, {} KiB", in_seconds(cost.time) * 1e3, cost.bytes_sent >> 10U);
}

void measure(std::uint32_t size) {
  sim::LargeJob job(size);
  std::vector<sim::LargeJob::Cost> steps(201);
  std::ranges::generate(steps, [&] { return job.step(); });
  std::ranges::sort(steps, {}, &sim::LargeJob::Cost::time);
  job.kill({size - 1, 1});
  std::cout << text("| {} | {} | {} |\n", size, shown(steps[steps.size() / 2]), shown(job.step()));
}

}  // namespace
}  // namespace roost::bench

int main() {  // NOLINT(*-exception-escape)
  std::cout << "| members | a step | a step with a death |\n|---|---|---|\n";
  for (const std::uint32_t size : {100U, 1'000U, 10'000U}) roost::bench::measure(size);
}
