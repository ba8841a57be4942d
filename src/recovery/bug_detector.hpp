#pragma once

#include <deque>

#include "recovery/types.hpp"

namespace roost::recovery {

// Tells an exception that every try will meet from one that a restart cures.
class BugDetector {
 public:
  static constexpr std::size_t remembered = 1024;

  // Where in the training loop a trainer was.
  struct Position {
    std::uint64_t step = 0;
    std::optional<std::uint64_t> share;
    bool committed = false;
    bool in_once = false;
    bool operator==(const Position&) const = default;
  };

  struct Occurrence {
    std::string origin;  // Equal for the same type from the same line.
    std::optional<Position> position;
    std::optional<ReplicaId> replica;
    std::string host;
    std::optional<std::string> gpu;  // That may be to blame.
    double at = 0;                   // In Unix seconds.
  };

  // If this exception shows a bug: how many calls ago its first occurrence was added.
  std::optional<std::size_t> add(Occurrence occurrence);

 private:
  std::deque<Occurrence> recent_;  // The newest first.
};

}  // namespace roost::recovery
