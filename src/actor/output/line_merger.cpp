#include "actor/output/line_merger.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace roost::actor {
namespace {

constexpr Duration default_window = std::chrono::milliseconds(50);
constexpr std::size_t max_batch_bytes = std::size_t{4} << 20;
constexpr std::size_t bytes_per_line = 256;

// "0-3,8"
std::string describe(const std::set<std::uint32_t>& ranks) {
  std::string runs;
  for (const std::uint32_t rank : ranks) {
    if (!ranks.contains(rank - 1)) {
      runs += text("{}{}", runs.empty() ? "" : ",", rank);
    } else if (!ranks.contains(rank + 1)) {
      runs += text("-{}", rank);
    }
  }
  return runs;
}

}  // namespace

void LineMerger::add(const Output& output, Time now) {
  const auto chosen = windows_.find(output.mesh);
  const Duration window = chosen == windows_.end() ? default_window : chosen->second;
  Batch& batch =
      batches_.try_emplace(output.mesh, Batch{output.mesh_name, now + window, window > Duration()})
          .first->second;
  std::size_t& next_position = batch.next_position[output.rank];
  for (const std::string& line : output.lines) {
    std::set<std::size_t>& equal = batch.positions[{output.is_error, line}];
    auto position = batch.merges ? equal.lower_bound(next_position) : equal.end();
    if (position == equal.end()) {
      position = equal.insert(batch.lines.size()).first;
      batch.lines.push_back({output.is_error, line, {}});
    }
    batch.lines[*position].ranks.insert(output.rank);
    next_position = *position + 1;
    batch.bytes += line.size() + bytes_per_line;
  }
  if (batch.bytes > max_batch_bytes) batch.due = now;
}

std::optional<Time> LineMerger::next_due() const {
  std::optional<Time> first;
  for (const auto& [mesh, batch] : batches_) first = std::min(first.value_or(batch.due), batch.due);
  return first;
}

std::vector<PrintedLine> LineMerger::take_due(Time now) {
  std::multimap<Time, Batch> due;
  for (auto batch = batches_.begin(); batch != batches_.end();) {
    const auto next = std::next(batch);
    if (const Time time = batch->second.due; time <= now) {
      due.emplace(time, std::move(batches_.extract(batch).mapped()));
    }
    batch = next;
  }
  std::vector<PrintedLine> printed;
  for (const auto& [time, batch] : due) render(batch, printed);
  return printed;
}

void LineMerger::render(const Batch& batch, std::vector<PrintedLine>& printed) {
  for (auto line = batch.lines.begin(); line != batch.lines.end();) {
    const auto other = std::find_if(line + 1, batch.lines.end(), [&](const Line& next) {
      return !batch.merges || next.text != line->text || next.is_error != line->is_error ||
             next.ranks != line->ranks;
    });
    const std::string times = other - line > 1 ? text(", {} times", other - line) : "";
    printed.push_back({line->is_error,
                       text("[{} {}{}] {}", batch.name, describe(line->ranks), times, line->text)});
    line = other;
  }
}

}  // namespace roost::actor
