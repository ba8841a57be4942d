#pragma once

#include <compare>
#include <cstdint>

namespace roost::collective {

// Names one try at one step. Within an epoch the ranks do not change and nothing is tried twice.
struct Attempt {
  std::uint64_t epoch = 0;
  std::uint64_t step = 0;
  auto operator<=>(const Attempt&) const = default;
};

}  // namespace roost::collective
