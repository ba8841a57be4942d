#include "device/parallel.hpp"

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

namespace roost::device {
namespace {

thread_local bool is_one_of_several = false;

}  // namespace

void parallel_for(std::size_t count, const std::function<void(std::size_t index)>& work) {
  // Half of the cores stay free, because no priority lets a trainer interrupt the kernel while it
  // clears a page.
  static const std::size_t most_threads =
      std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
  const std::size_t threads = std::min(count, most_threads);
  if (threads < 2 || is_one_of_several) {
    for (std::size_t index = 0; index < count; ++index) work(index);
    return;
  }
  const auto do_every_nth = [&](std::size_t thread) {
    is_one_of_several = true;
    for (std::size_t index = thread; index < count; index += threads) work(index);
  };
  std::vector<std::future<void>> workers;
  workers.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    workers.push_back(std::async(std::launch::async, do_every_nth, thread));
  }
  for (auto& worker : workers) worker.get();
}

}  // namespace roost::device
