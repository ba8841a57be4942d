#include "device/parallel.hpp"

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

namespace roost::device {

void parallel_for(std::size_t count, const std::function<void(std::size_t index)>& work) {
  // Half of the cores stay free, because no priority lets a trainer interrupt the kernel while it
  // clears a page.
  static const std::size_t most_threads =
      std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
  const std::size_t threads = std::min(count, most_threads);
  const auto do_every_nth = [&](std::size_t thread) {
    for (std::size_t index = thread; index < count; index += threads) work(index);
  };
  std::vector<std::future<void>> others;
  for (std::size_t thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, do_every_nth, thread));
  }
  do_every_nth(0);
  for (auto& other : others) other.get();
}

}  // namespace roost::device
