#pragma once

#include <functional>
#include <optional>
#include <string>

#include "host/output_relay.hpp"
#include "host/relay.hpp"

namespace roost::host {

// The host agent, which runs once per host and is the parent of all its procs. This class decides
// their lives: it carries out the orders to spawn and stop them, announces their ends, and kills
// those whose owners have ended. Its parts do the rest:
//
//   ProcTable    each proc's entry, and its link to the agent
//   Spawner      starting and reaping processes (spawn/)
//   Relay        passing packets on
//   RemoteHosts  the sessions with other hosts (remote/)
//   OutputRelay  what the procs print
//
// All of it runs on the loop's thread.
class Agent {
 public:
  Agent(net::EventLoop& loop, const AgentSetup& setup, std::function<void()> on_shut_down);

  void add_controller(const actor::ProcId& id, Fd socket) {
    procs_.add_running(id, std::move(socket));
  }
  RemoteHosts& hosts() { return hosts_; }
  // Call this at each SIGCHLD.
  void reap() { spawner_.reap(); }
  // The machine is about to be taken away, so each proc gets SIGTERM. From then on a worker starts
  // only procs that are marked for this case, and ends with its last proc or after its grace
  // period.
  void on_notice();

 private:
  using IsGone = std::function<bool(const actor::ProcRef&)>;

  ProcTable::Handlers proc_handlers();
  Relay::Handlers relay_handlers();
  void on_order(const actor::AgentRequest& order);
  void spawn(const actor::AgentRequest& order, const actor::SpawnProcs& request);
  std::vector<Fd> descriptors_for(const actor::ProcId& id, const actor::SpawnProcs& request);
  void stop(const actor::StopProcs& request);
  void end(const actor::ProcId& id, const actor::Exit& exit);

  void on_exit(const actor::ProcId& id, Spawner::Id child, const std::string& cause, bool crashed);
  void announce_end(const actor::ProcId& id, const std::string& cause);
  void on_host_lost(const actor::HostDown& down);
  void end_leases(const IsGone& is_gone);
  void shut_down_if_idle();

  net::EventLoop& loop_;
  std::function<void()> on_shut_down_;
  std::optional<Worker> worker_;
  bool has_notice_ = false;
  bool ends_when_idle_ = false;

  ProcTable procs_;
  Spawner spawner_;
  RemoteHosts hosts_;
  Relay relay_;
  OutputRelay output_;
};

}  // namespace roost::host
