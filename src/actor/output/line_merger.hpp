#pragma once

#include <cstdint>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "actor/packets.hpp"
#include "base/clock.hpp"

namespace roost::actor {

struct PrintedLine {
  bool is_error = false;
  std::string text;  // With its label, and without a line break.
};

// Holds what procs print for a moment, so that a line that several ranks of a mesh print, or one
// prints several times running, is shown once. Each rank's lines keep their order. No I/O.
class LineMerger {
 public:
  void add(const Output& output, Time now);
  // With a window of zero nothing is merged.
  void set_window(std::uint64_t mesh, Duration window) { windows_[mesh] = window; }

  std::optional<Time> next_due() const;

  std::vector<PrintedLine> take_due(Time now);

 private:
  struct Line {
    bool is_error = false;
    std::string text;
    std::set<std::uint32_t> ranks;
  };

  struct Batch {
    std::string name;
    Time due;
    bool merges = true;
    std::vector<Line> lines;
    std::map<std::pair<bool, std::string>, std::set<std::size_t>> positions;  // Of equal lines.
    std::map<std::uint32_t, std::size_t> next_position;  // For each rank, after its last line.
    std::size_t bytes = 0;
  };

  static void render(const Batch& batch, std::vector<PrintedLine>& printed);

  std::map<std::uint64_t, Duration> windows_;
  std::map<std::uint64_t, Batch> batches_;
};

}  // namespace roost::actor
