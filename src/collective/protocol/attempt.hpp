#pragma once

#include <compare>
#include <cstdint>

namespace roost::collective {

// Identifies one attempt at one all-reduce. Within an epoch the ranks do not change, and no
// all-reduce is attempted twice.
struct Attempt {
  static constexpr std::uint64_t closing = UINT64_MAX;

  std::uint64_t epoch = 0;
  std::uint64_t round = 0;
  // Numbers the all-reduces within a round. The last one, which is voted on, is `closing`.
  std::uint64_t operation = closing;
  auto operator<=>(const Attempt&) const = default;
};

}  // namespace roost::collective
