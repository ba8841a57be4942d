// The kernel that adds, against a copy within the device. It takes the CPU if there is no GPU.

#include <algorithm>
#include <cstdio>
#include <functional>
#include <vector>

#include "device/driver.hpp"

namespace {

using namespace roost;

// The median, in GB/s of bytes read and written.
double rate_of(device::Stream& stream, std::size_t bytes, const std::function<void()>& work) {
  constexpr int rounds = 7;
  constexpr int calls = 10;
  std::vector<double> seconds;
  for (int round = 0; round < rounds; ++round) {
    const Time began = Clock::now();
    for (int call = 0; call < calls; ++call) work();
    stream.finish();
    seconds.push_back(in_seconds(Clock::now() - began) / calls);
  }
  std::ranges::sort(seconds);
  return static_cast<double>(bytes) / seconds[rounds / 2] / 1e9;
}

}  // namespace

int main() try {
  const bool has_gpu = !device::survey().gpus.empty();
  const device::Device& device = has_gpu ? device::gpu(0) : device::cpu();
  const auto stream = device.make_stream();
  std::printf("| MiB on %s | add, GB/s | copy, GB/s | ratio |\n|---|---|---|---|\n",
              device.facts().name.c_str());
  for (const std::size_t mebibytes : {1UL, 16UL, has_gpu ? 1024UL : 128UL}) {
    const std::size_t size = mebibytes << 20U;
    const Bytes left = device.allocate(size);
    const Bytes right = device.allocate(size);
    stream->zero(left);
    stream->zero(right);
    const double add = rate_of(*stream, 3 * size, [&] { stream->add(left, left, right, 0); });
    const double copy = rate_of(*stream, 2 * size, [&] { stream->copy(left, right); });
    std::printf("| %zu | %.0f | %.0f | %.2f |\n", mebibytes, add, copy, add / copy);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
