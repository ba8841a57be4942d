#pragma once

#include <compare>
#include <cstdint>

namespace roost::collective {

// Names one try at one all-reduce. Within an epoch the ranks do not change and nothing is tried
// twice.
struct Attempt {
  static constexpr std::uint64_t closing = UINT64_MAX;

  std::uint64_t epoch = 0;
  std::uint64_t round = 0;
  // A round may have any number of all-reduces before the one that is voted on.
  std::uint64_t operation = closing;
  auto operator<=>(const Attempt&) const = default;
};

}  // namespace roost::collective
