#pragma once

#include <chrono>
#include <cstdint>
#include <tuple>

namespace roost {

// How an owner has the failed ranks of a mesh started again.
struct RestartPolicy {
  // Otherwise only the rank that failed, and each rank has a budget of its own.
  bool whole_mesh = false;
  // A failure that would need more than `budget` restarts within `window` goes to the owner.
  std::uint32_t budget = 3;
  std::chrono::milliseconds window{60'000};
  // The pause before a restart. It doubles with each restart in the window.
  std::chrono::milliseconds backoff{100};
  std::chrono::milliseconds max_backoff{10'000};

  auto fields() { return std::tie(whole_mesh, budget, window, backoff, max_backoff); }
};

}  // namespace roost
