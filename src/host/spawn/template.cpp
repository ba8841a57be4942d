#include "host/spawn/template.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>

#include "base/log.hpp"
#include "host/spawn/channel.hpp"
#include "host/spawn/liveness_locks.hpp"
#include "host/spawn/messages.hpp"
#include "host/spawn/process.hpp"

namespace roost::host {
namespace {

void reap(pid_t child) {
  while (::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool can_fork_safely() {
  if (count_own_threads() == 1) return true;
  // Some libraries, such as OpenBLAS, end their threads before a fork. Give them the chance.
  const pid_t probe = ::fork();
  if (probe == 0) ::_exit(0);
  if (probe > 0) reap(probe);
  // A joined thread stays listed for a moment.
  for (int attempt = 0; attempt < 20 && count_own_threads() > 1; ++attempt) ::usleep(1000);
  return count_own_threads() == 1;
}

// Forks twice, so that the agent, which is the subreaper, becomes the proc's parent. Returns true
// in the proc. The pid is on the channel before the agent can see the proc end.
bool fork_proc(const Channel& agent) {
  const pid_t middle = ::fork();
  if (middle < 0) agent.send(Launched{0, system_error("fork").what()});
  if (middle > 0) reap(middle);
  if (middle != 0) return false;

  const pid_t middle_pid = ::getpid();
  const pid_t proc = ::fork();
  if (proc >= 0) ::setpgid(proc, proc);  // Both processes do this, since either may run first.
  // Wait until the agent is the parent, since the proc's code may ask for its parent.
  while (proc == 0 && ::getppid() == middle_pid) ::usleep(50);
  if (proc == 0) return true;
  agent.send(proc > 0 ? Launched{proc, {}} : Launched{0, system_error("fork").what()});
  ::_exit(0);
}

[[noreturn]] void start_afresh(Launch launch, const std::vector<Fd>& descriptors) {
  launch.in_this_process = true;
  const auto [ours, theirs] = Channel::pair();
  ours.send(launch, descriptors);
  ::dup2(theirs.socket().get(), channel_descriptor);
  ::execvp(launch.command.front().c_str(), null_terminated(launch.command).data());
  warn(system_error("start " + launch.command.front()).what());
  ::_exit(127);
}

// Ends a proc, and what it started, when its agent is gone.
[[noreturn]] void end_orphaned_proc() {
  if (::getpgrp() == ::getpid()) ::kill(0, SIGKILL);
  ::_exit(1);
}

}  // namespace

std::optional<actor::Runtime::Setup> serve_as_template(const ForkHooks& hooks) {
  const Channel agent{Fd(channel_descriptor)};
  const Fd liveness_locks(liveness_descriptor);
  for (std::vector<Fd> descriptors; auto launch = agent.receive<Launch>(&descriptors);
       descriptors.clear()) {
    if (!launch->in_this_process) {
      if (!can_fork_safely()) {
        if (fork_proc(agent)) start_afresh(*launch, descriptors);
        continue;
      }
      hooks.before();
      if (!fork_proc(agent)) {
        hooks.in_parent();
        continue;
      }
      hooks.in_child();
    }
    LivenessLocks::hold_for_life(liveness_locks, launch->lock_index);
    if (descriptors.size() == 3) {
      ::dup2(descriptors[1].get(), STDOUT_FILENO);
      ::dup2(descriptors[2].get(), STDERR_FILENO);
    }
    return {{launch->token, launch->proc, std::move(descriptors.at(0)), false, end_orphaned_proc}};
  }
  return std::nullopt;
}

}  // namespace roost::host
