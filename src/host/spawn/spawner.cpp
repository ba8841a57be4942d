#include "host/spawn/spawner.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <numeric>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "host/spawn/process.hpp"

namespace roost::host {
namespace {

constexpr std::size_t max_idle_templates = 8;
// Silence is counted in checks, so that time for which the agent was stopped does not count.
constexpr Duration check_interval = std::chrono::seconds(1);
constexpr int max_checks_unanswered = 30;

std::string cause_of_death(pid_t pid, int wait_status) {
  return text("its process (pid {}) {}", pid, describe_exit(wait_status));
}

void add_own_environment(std::vector<std::string>& variables) {
  const auto name_of = [](std::string_view variable) {
    return variable.substr(0, variable.find('='));
  };
  for (char** own = environ; *own != nullptr; ++own) {
    if (std::ranges::find(variables, name_of(*own), name_of) == variables.end()) {
      variables.emplace_back(*own);
    }
  }
}

}  // namespace

std::string could_not_start(std::string_view why) {
  return text("its process could not start: {}", why);
}

Spawner::Spawner(net::EventLoop& loop, net::Token token, std::string program, OnEnd on_end)
    : loop_(loop),
      token_(std::move(token)),
      program_(std::move(program)),
      on_end_(std::move(on_end)),
      free_locks_(LivenessLocks::count) {
  std::iota(free_locks_.rbegin(), free_locks_.rend(), 0);
}

Spawner::Id Spawner::launch(const actor::ProcRef& proc, actor::TemplateSpec spec,
                            MakeDescriptors make_descriptors) {
  const Id id = ++last_id_;
  if (!spec.command.empty() && spec.command.front().empty()) spec.command.front() = program_;
  if (spec.adds_to_host_environment) add_own_environment(spec.environment);
  try {
    if (free_locks_.empty()) {
      throw Error(Fault::limit, text("a host runs at most {} procs", LivenessLocks::count));
    }
    Template& parent = template_for(spec);
    children_[id] = {proc, std::move(make_descriptors), free_locks_.back()};
    liveness_locks_.reset(free_locks_.back());
    free_locks_.pop_back();
    parent.queue.push_back(id);
    if (parent.queue.size() == 1) order_next(parent);
  } catch (const Error& error) {
    report_later(proc.id, id, could_not_start(error.what()));
  }
  return id;
}

Spawner::Template& Spawner::template_for(const actor::TemplateSpec& spec) {
  const auto known = std::ranges::find_if(
      templates_, [&](const Template& each) { return !each.gone && each.spec == spec; });
  if (known != templates_.end()) {
    templates_.splice(templates_.begin(), templates_, known);
    return templates_.front();
  }
  // A template ends by itself when its channel closes.
  while (templates_.size() >= max_idle_templates && templates_.back().queue.empty()) {
    templates_.pop_back();
  }
  auto [ours, theirs] = Channel::pair();
  const pid_t pid = start_process(spec, {theirs.socket().get(), liveness_locks_.memory().get()});
  auto watch = std::make_unique<net::Watch>(loop_, ours.socket());
  templates_.push_front({spec, pid, std::move(ours), std::move(watch), {}});
  return templates_.front();
}

void Spawner::order_next(Template& parent) {
  for (; !parent.queue.empty(); parent.queue.pop_front()) {
    const Id id = parent.queue.front();
    const Child& child = children_.at(id);
    try {
      if (child.kill_requested) throw Error(Fault::aborted, "it was ended first");
      parent.channel.send(Launch{token_, child.proc, child.lock_index, parent.spec.command},
                          child.make_descriptors());
      parent.checks_unanswered = 0;
      await_report(parent);
      check_soon();
      return;
    } catch (const Error& error) {
      loop_.post([this, id, cause = could_not_start(error.what())] { finish(id, cause); });
    }
  }
}

// reap() may already have taken the report that caused a wake-up, so each wake-up checks again.
void Spawner::await_report(Template& parent) {
  if (parent.queue.empty() || parent.gone || std::exchange(parent.awaited, true)) return;
  parent.watch->when_readable([this, &parent] {
    parent.awaited = false;
    collect_reports(parent);
    await_report(parent);
  });
}

void Spawner::collect_reports(Template& parent) {
  if (parent.queue.empty() || !parent.channel.socket().wait_readable({})) return;
  const auto report = parent.channel.receive<Launched>();
  if (!report) {
    parent.gone = true;  // Reaping the template will tell why.
    return;
  }
  const Id id = parent.queue.front();
  parent.queue.pop_front();
  parent.is_warm = true;
  order_next(parent);
  if (report->pid == 0) {
    finish(id, could_not_start(report->error));
    return;
  }
  Child& child = children_.at(id);
  child.pid = report->pid;
  by_pid_[child.pid] = id;
  if (child.kill_requested) kill_group(child.pid);
  start_watcher(id, child);
}

// A template that has been stopped is continued. One that is stuck for another reason is killed,
// which fails the procs that wait for it. The first fork has no deadline, since imports can take
// any time.
void Spawner::check_templates() {
  check_posted_ = false;
  for (Template& parent : templates_) {
    if (parent.queue.empty() || parent.gone) continue;
    ::kill(-parent.pid, SIGCONT);
    if (parent.is_warm && ++parent.checks_unanswered > max_checks_unanswered) {
      parent.gone = true;
      kill_group(parent.pid);
    }
    check_soon();
  }
}

void Spawner::check_soon() {
  if (!std::exchange(check_posted_, true))
    loop_.after(check_interval, [this] { check_templates(); });
}

void Spawner::watch_liveness(Id id) {
  const auto child = children_.find(id);
  if (child == children_.end()) return;
  child->second.holds_lock = true;
  start_watcher(id, child->second);
}

void Spawner::start_watcher(Id id, Child& child) {
  if (child.pid == 0 || !child.holds_lock || child.watcher.joinable() || !LivenessLocks::work())
    return;
  const auto watch = [this, id, proc = child.proc.id, pid = child.pid,
                      lock_index = child.lock_index](const std::stop_token& stop) {
    if (!liveness_locks_.wait_for_death(lock_index, stop)) return;
    if (const auto status = early_exit_status(pid))
      report_later(proc, id, cause_of_death(pid, *status), true);
  };
  try {
    child.watcher = std::jthread(watch);
  } catch (const std::system_error& error) {
    warn(text("a death of pid {} will be noticed later than usual: {}", child.pid, error.what()));
  }
}

void Spawner::terminate(Id id) {
  const auto child = children_.find(id);
  if (child != children_.end() && child->second.pid != 0) {
    ::kill(child->second.pid, SIGTERM);
  } else {
    kill(id);
  }
}

void Spawner::kill(Id id) {
  const auto child = children_.find(id);
  if (child == children_.end()) return;
  child->second.kill_requested = true;
  if (child->second.pid != 0) {
    kill_group(child->second.pid);
    return;
  }
  // The template may be stuck, so the end is reported without waiting for it. A template that has
  // only killed procs in its queue is replaced.
  report_later(child->second.proc.id, id, "its process was ended before it had started");
  const auto kill_requested = [&](Id other) { return children_.at(other).kill_requested; };
  for (Template& parent : templates_) {
    if (parent.queue.empty() || !std::ranges::all_of(parent.queue, kill_requested)) continue;
    parent.gone = true;
    kill_group(parent.pid);
  }
}

void Spawner::reap() {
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

void Spawner::on_reaped(pid_t pid, int wait_status) {
  if (const auto proc = by_pid_.extract(pid)) {
    finish(proc.mapped(), cause_of_death(pid, wait_status), wait_status != 0);
    return;
  }
  const auto parent = std::ranges::find(templates_, pid, &Template::pid);
  if (parent == templates_.end()) return;
  const auto waiting = std::move(parent->queue);
  const std::string cause = could_not_start(
      parent->checks_unanswered > max_checks_unanswered
          ? text("its template has not answered for {} s", max_checks_unanswered)
          : text("{} {}", parent->spec.command.front(), describe_exit(wait_status)));
  templates_.erase(parent);
  for (const Id id : waiting) finish(id, cause);
}

void Spawner::report_later(const actor::ProcId& proc, Id id, std::string cause, bool crashed) {
  loop_.post(
      [this, proc, id, cause = std::move(cause), crashed] { on_end_(proc, id, cause, crashed); });
}

void Spawner::finish(Id id, const std::string& cause, bool crashed) {
  const actor::ProcId proc = children_.at(id).proc.id;
  const std::uint32_t lock_index = children_.at(id).lock_index;
  children_.erase(id);  // This joins the watcher, which releases the liveness lock.
  free_locks_.push_back(lock_index);
  on_end_(proc, id, cause, crashed);
}

}  // namespace roost::host
