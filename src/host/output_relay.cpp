#include "host/output_relay.hpp"

#include <fcntl.h>

#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "base/random.hpp"

namespace roost::host {
namespace {

constexpr std::size_t max_line_size = std::size_t{64} << 10;
// A prompt or a progress bar may never finish its line.
constexpr Duration wait_for_line_end = std::chrono::seconds(1);
// This empties the largest pipe. The limit is needed because a proc's children may keep writing.
constexpr int reads_per_flush = 20;

// Returns what a terminal would show of a line with carriage returns.
std::string without_overwritten(std::string_view line) {
  while (line.ends_with('\r')) line.remove_suffix(1);
  return std::string(line.substr(line.rfind('\r') + 1));
}

}  // namespace

Fd OutputRelay::open(const actor::ProcRef& controller, actor::Output label) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error("create a pipe");
  Fd reading(ends[0]);
  Fd writing(ends[1]);
  ::fcntl(reading.get(), F_SETFL, O_NONBLOCK);
  sinks_.try_emplace(controller.id,
                     Sink{controller, static_cast<std::uint32_t>(random_id()), {1, 0}});
  Pipe& pipe = pipes_[++last_id_];
  pipe.controller = controller.id;
  pipe.label = std::move(label);
  pipe.end = std::move(reading);
  pipe.watch.emplace(loop_, pipe.end);
  await(last_id_);
  return writing;
}

void OutputRelay::await(Id id) {
  const auto found = pipes_.find(id);
  if (found == pipes_.end()) return;
  Pipe& pipe = found->second;
  const auto sink = sinks_.find(pipe.controller);
  if (sink != sinks_.end() && !sink->second.spending.has_credit()) return;
  if (std::exchange(pipe.awaited, true)) return;
  pipe.watch.value().when_readable([this, id] {
    pipes_.at(id).awaited = false;
    read_some(id);
    await(id);
  });
}

bool OutputRelay::read_some(Id id) {
  Pipe& pipe = pipes_.at(id);
  std::array<char, max_line_size> buffer;  // NOLINT(*-member-init): read fills it.
  const ssize_t count = ::read(pipe.end.get(), buffer.data(), buffer.size());
  if (count < 0 && errno == EAGAIN) return false;
  if (count <= 0) {
    send_lines(pipe, true);
    pipes_.erase(id);
    return false;
  }
  pipe.unfinished.append(buffer.data(), static_cast<std::size_t>(count));
  send_lines(pipe, false);
  if (pipe.unfinished.size() >= max_line_size) send_lines(pipe, true);
  if (!pipe.unfinished.empty() && !std::exchange(pipe.timed, true)) {
    loop_.after(wait_for_line_end, [this, id, lines = pipe.lines_sent] {
      const auto still = pipes_.find(id);
      if (still == pipes_.end()) return;
      still->second.timed = false;
      if (still->second.lines_sent == lines) send_lines(still->second, true);
    });
  }
  return true;
}

void OutputRelay::send_lines(Pipe& pipe, bool also_unfinished) {
  actor::Output output = pipe.label;
  std::string_view rest = pipe.unfinished;
  for (std::size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;) {
    output.lines.push_back(without_overwritten(rest.substr(0, end)));
    rest.remove_prefix(end + 1);
  }
  if (also_unfinished && !rest.empty()) {
    output.lines.push_back(without_overwritten(std::exchange(rest, {})));
  }
  pipe.unfinished = std::string(rest);
  pipe.lines_sent += output.lines.size();
  const auto found = sinks_.find(pipe.controller);
  if (output.lines.empty() || found == sinks_.end()) return;

  Sink& sink = found->second;
  const Bytes body = actor::body_of(output);
  sink.spending.spend(net::credit_cost(body.size()));
  const actor::Target target{sink.controller.id.rank, 0, sink.next};
  ++sink.next.sequence;
  send_({{{actor::agent_mesh, sink.sender}, {}},
         sink.controller.id.mesh,
         {{sink.controller.host, {target}}},
         actor::Envelope{.kind = actor::MessageKind::port, .mailbox = actor::output_mailbox}},
        body);
}

void OutputRelay::flush(const actor::ProcId& proc) {
  std::vector<Id> ids;
  for (const auto& [id, pipe] : pipes_) {
    if (pipe.label.mesh == proc.mesh && pipe.label.rank == proc.rank) ids.push_back(id);
  }
  for (const Id id : ids) {
    for (int turn = 0; turn < reads_per_flush && read_some(id); ++turn) {
    }
    if (const auto pipe = pipes_.find(id); pipe != pipes_.end()) send_lines(pipe->second, true);
  }
}

void OutputRelay::refund(const actor::ProcId& controller, const actor::Credit& credit) {
  const auto sink = sinks_.find(controller);
  if (sink == sinks_.end()) return;
  sink->second.spending.refund(credit.amount);
  for (const auto& [id, pipe] : pipes_) await(id);
}

void OutputRelay::forget_controllers(const std::function<bool(const actor::ProcRef&)>& is_gone) {
  if (std::erase_if(sinks_, [&](const auto& entry) { return is_gone(entry.second.controller); }) >
      0) {
    for (const auto& [id, pipe] : pipes_) await(id);
  }
}

}  // namespace roost::host
