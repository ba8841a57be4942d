#include "host/serve.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <exception>

#include "base/log.hpp"
#include "host/agent.hpp"
#include "host/spawn/messages.hpp"
#include "host/spawn/process.hpp"

namespace roost::host {
namespace {

Fd take_over_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGUSR1}) ::sigaddset(&signals, signal);
  // A blocked signal is queued even if it is ignored, as this one is under nohup.
  struct sigaction hang_up{};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) ::sigaddset(&signals, SIGHUP);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return Fd::checked(::signalfd(-1, &signals, SFD_CLOEXEC), "wait for signals");
}

void raise_descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Returns when the controller ends or closes the channel, or at SIGINT.
void serve(const Channel& controller, const Fd& signals, net::EventLoop& loop, Agent& agent) {
  // The parent is watched too, since a forked child of the controller would keep the channel open.
  // Where the kernel lacks pidfd_open, it is checked once a second.
  const pid_t parent_id = ::getppid();
  const Fd parent(static_cast<int>(::syscall(SYS_pidfd_open, parent_id, 0)));
  std::array<pollfd, 3> events{{{controller.socket().get(), POLLIN, 0},
                                {parent.get(), POLLIN, 0},
                                {signals.get(), POLLIN, 0}}};
  for (;;) {
    const int ready = ::poll(events.data(), events.size(), parent ? -1 : 1000);
    if (::getppid() != parent_id) return;
    if (ready <= 0) continue;
    if (events[0].revents != 0 || events[1].revents != 0) return;
    signalfd_siginfo signal{};
    if (::read(signals.get(), &signal, sizeof signal) < 0) return;
    if (signal.ssi_signo == SIGINT) return;
    loop.post(
        std::bind_front(signal.ssi_signo == SIGCHLD ? &Agent::reap : &Agent::on_notice, &agent));
  }
}

[[noreturn]] void run() {
  const Channel starter{Fd(channel_descriptor)};
  std::vector<Fd> descriptors;
  const auto setup = starter.receive<AgentSetup>(&descriptors);
  if (!setup) {
    warn("roost-host is started by Roost itself; run `roost --help` instead");
    ::_exit(2);
  }
  ::fcntl(channel_descriptor, F_SETFD, FD_CLOEXEC);
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw system_error("become a subreaper");
  // An agent that has been stopped must still wake up to end the job's procs.
  ::prctl(PR_SET_PDEATHSIG, SIGCONT);
  raise_descriptor_limit();
  const Fd signals = take_over_signals();

  net::EventLoop loop("roost-host");
  Agent agent(loop, *setup, [] { ::kill(::getpid(), SIGINT); });
  net::Address name = setup->name;
  try {
    if (setup->worker) name = agent.hosts().listen(setup->worker->listen);
  } catch (const Error& error) {
    starter.send(AgentStarted{error.what()});
    ::_exit(1);
  }
  if (!descriptors.empty()) {
    loop.post([&] { agent.add_controller(setup->controller, std::move(descriptors.front())); });
  }
  starter.send(AgentStarted{.name = name});
  serve(starter, signals, loop, agent);
  loop.stop();
  kill_all_descendants(std::chrono::seconds(30));
  agent.hosts().close(setup->worker ? "its worker has ended" : "its controller has ended");
  ::_exit(0);  // Destructors are skipped, since a thread may still be waiting for a name server.
}

}  // namespace

void serve_as_agent() {
  try {
    run();
  } catch (const std::exception& error) {
    warn(error.what());
    ::_exit(1);
  }
}

}  // namespace roost::host
