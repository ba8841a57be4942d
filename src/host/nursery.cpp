#include "host/nursery.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "host/messages.hpp"
#include "host/process.hpp"

namespace roost::host {
namespace {

constexpr std::size_t max_idle_templates = 8;

std::string cause_of_death(pid_t pid, int wait_status) {
  return text("its process (pid {}) {}", pid, describe_exit(wait_status));
}

}  // namespace

Nursery::Nursery(net::EventLoop& loop, net::Token token, net::Address agent, OnEnd on_end)
    : loop_(loop),
      token_(std::move(token)),
      agent_(std::move(agent)),
      on_end_(std::move(on_end)),
      free_beacons_(Beacons::count) {
  std::iota(free_beacons_.rbegin(), free_beacons_.rend(), 0);
}

void Nursery::launch(const actor::ProcId& proc, const actor::Recipe& recipe) {
  try {
    if (free_beacons_.empty()) {
      throw Error(Fault::limit, text("a host runs at most {} procs", Beacons::count));
    }
    Channel::check_size(net::encode(Launch{token_, {proc, agent_}, 0, recipe.command}).size());
    Template& parent = template_for(recipe);
    children_[proc].beacon = free_beacons_.back();
    beacons_.reset(free_beacons_.back());
    free_beacons_.pop_back();
    parent.queue.push_back(proc);
    if (parent.queue.size() == 1) order_next(parent);
  } catch (const Error& error) {
    on_end_(proc, text("its process could not start: {}", error.what()));
  }
}

Nursery::Template& Nursery::template_for(const actor::Recipe& recipe) {
  const auto known = std::ranges::find_if(
      templates_, [&](const Template& each) { return !each.gone && each.recipe == recipe; });
  if (known != templates_.end()) {
    templates_.splice(templates_.begin(), templates_, known);
    return templates_.front();
  }
  // A template ends by itself when its channel closes.
  while (templates_.size() >= max_idle_templates && templates_.back().queue.empty()) {
    templates_.pop_back();
  }
  auto [ours, theirs] = Channel::pair();
  const pid_t pid = start_process(recipe, {theirs.socket().get(), beacons_.memory().get()});
  auto watch = std::make_unique<net::Watch>(loop_, ours.socket());
  templates_.push_front({recipe, pid, std::move(ours), std::move(watch), {}});
  return templates_.front();
}

void Nursery::order_next(Template& parent) {
  if (parent.queue.empty()) return;
  const actor::ProcId proc = parent.queue.front();
  parent.channel.send(
      Launch{token_, {proc, agent_}, children_.at(proc).beacon, parent.recipe.command, false});
  await_report(parent);
}

// reap() may have taken the report that caused a wake-up, so each wake-up looks again.
void Nursery::await_report(Template& parent) {
  if (parent.queue.empty() || parent.gone || std::exchange(parent.awaited, true)) return;
  parent.watch->when_readable([this, &parent] {
    parent.awaited = false;
    collect_reports(parent);
    await_report(parent);
  });
}

void Nursery::collect_reports(Template& parent) {
  if (parent.queue.empty() || !parent.channel.socket().wait_readable({})) return;
  const auto report = parent.channel.receive<Launched>();
  if (!report) {
    parent.gone = true;  // Reaping it tells why.
    return;
  }
  const actor::ProcId proc = parent.queue.front();
  parent.queue.pop_front();
  order_next(parent);
  if (report->pid == 0) {
    finish(proc, text("its process could not start: {}", report->error));
    return;
  }
  Child& child = children_.at(proc);
  child.pid = report->pid;
  by_pid_[child.pid] = proc;
  if (child.doomed) kill_group(child.pid);
  start_watcher(proc, child);
}

void Nursery::watch_beacon(const actor::ProcId& proc) {
  const auto child = children_.find(proc);
  if (child == children_.end()) return;
  child->second.holds_beacon = true;
  start_watcher(proc, child->second);
}

void Nursery::start_watcher(const actor::ProcId& proc, Child& child) {
  if (child.pid == 0 || !child.holds_beacon || child.watcher.joinable()) return;
  const auto watch = [this, proc, pid = child.pid,
                      beacon = child.beacon](const std::stop_token& stop) {
    if (!beacons_.wait_for_death(beacon, stop)) return;
    if (const auto status = early_exit_status(pid)) {
      loop_.post([this, proc, cause = cause_of_death(pid, *status)] { on_end_(proc, cause); });
    }
  };
  try {
    child.watcher = std::jthread(watch);
  } catch (const std::system_error& error) {
    warn(text("a death of pid {} will be noticed later than usual: {}", child.pid, error.what()));
  }
}

void Nursery::kill(const actor::ProcId& proc) {
  const auto child = children_.find(proc);
  if (child == children_.end()) return;
  child->second.doomed = true;
  if (child->second.pid != 0) {
    kill_group(child->second.pid);
    return;
  }
  // Its template may be stuck, so nobody waits for that; and one that nobody needs is replaced.
  loop_.post([this, proc] { on_end_(proc, "its process was ended before it had started"); });
  const auto doomed = [&](const actor::ProcId& id) { return children_.at(id).doomed; };
  for (Template& parent : templates_) {
    if (parent.queue.empty() || !std::ranges::all_of(parent.queue, doomed)) continue;
    parent.gone = true;
    kill_group(parent.pid);
  }
}

void Nursery::reap() {
  for (;;) {
    siginfo_t dead{};
    if (::waitid(P_ALL, 0, &dead, WEXITED | WNOHANG | WNOWAIT) != 0 || dead.si_pid == 0) return;
    // A proc can die before its pid has been read.
    for (Template& parent : templates_) collect_reports(parent);
    if (by_pid_.contains(dead.si_pid)) kill_group(dead.si_pid);
    int wait_status = 0;
    ::waitpid(dead.si_pid, &wait_status, 0);
    on_reaped(dead.si_pid, wait_status);
  }
}

void Nursery::on_reaped(pid_t pid, int wait_status) {
  if (const auto proc = by_pid_.extract(pid)) {
    finish(proc.mapped(), cause_of_death(pid, wait_status));
    return;
  }
  const auto parent = std::ranges::find(templates_, pid, &Template::pid);
  if (parent == templates_.end()) return;
  const auto unborn = std::move(parent->queue);
  const std::string cause = text("its process could not start: {} {}",
                                 parent->recipe.command.front(), describe_exit(wait_status));
  templates_.erase(parent);
  for (const actor::ProcId& proc : unborn) finish(proc, cause);
}

void Nursery::finish(actor::ProcId proc, const std::string& cause) {
  on_end_(proc, cause);
  free_beacons_.push_back(children_.at(proc).beacon);
  children_.erase(proc);  // Joins the watcher, which frees the beacon.
}

}  // namespace roost::host
