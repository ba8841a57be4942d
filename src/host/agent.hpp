#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "actor/packets.hpp"
#include "base/recent_map.hpp"
#include "host/output_relay.hpp"
#include "host/peers.hpp"
#include "host/reply_merger.hpp"
#include "host/spawn/spawner.hpp"
#include "net/shared_memory.hpp"

namespace roost::host {

// Has a link to each proc of its host. It relays their mail, knows whether they live, and ends
// those whose owners have ended. Everything runs on the loop's thread.
class Agent {
 public:
  Agent(net::EventLoop& loop, const AgentSetup& setup, std::function<void()> on_shut_down);

  // For a proc that this agent did not start.
  void add_controller(const actor::ProcId& id, Fd socket);
  Peers& peers() { return peers_; }
  // Call at each SIGCHLD.
  void reap() { spawner_.reap(); }
  // The machine is about to be taken away. Each proc gets SIGTERM. A worker starts only those
  // that ask for it, and ends with the last of them or after its grace.
  void on_notice();

 private:
  // The place of one proc. It is made at the first word of the proc, so that mail can wait in its
  // socket, and anew for each successor.
  struct Proc {
    net::LinkPtr link;
    Fd far_end;  // Until the proc is launched.
    std::set<actor::ProcRef> watchers;
    std::set<actor::ProcId> partners;  // Those with a direct link to it.
    std::optional<actor::ProcRef> owner;
    Spawner::Id child = 0;
    bool restartable = false;
    bool detached = false;
    bool killed = false;
    std::optional<actor::Ending> ending;  // If it was asked for.
  };

  // Relaying, in agent_relay.cpp.
  void receive(actor::Packet packet, Bytes body, const actor::ProcId* from);
  void route(actor::Mail mail, Bytes body);
  void deliver(const actor::Mail& mail, const actor::Mail::Leg& leg, const Bytes& body);
  void route(actor::Notice notice, Bytes body = {});
  void route(std::vector<ReplyMerger::Merged> merged);
  void route(actor::Order order);
  void connect(const actor::ProcRef& first, const actor::ProcId& second);

  // Null if the proc has ended for good.
  Proc* slot_of(const actor::ProcId& id);
  void link_up(const actor::ProcId& id, Proc& proc, Fd socket);
  void spawn(const actor::Order& order, const actor::SpawnProcs& request);
  void stop(const actor::StopProcs& request);
  void end(const actor::ProcId& id, const actor::Ending& ending);
  void on_end(const actor::ProcId& id, const std::string& cause);
  void on_gone(const std::function<bool(const actor::ProcRef&)>& is_gone);
  void on_host_lost(const actor::HostDown& down);
  void end_if_idle();

  net::EventLoop& loop_;
  std::function<void()> on_shut_down_;
  std::optional<Worker> worker_;
  bool has_notice_ = false;
  bool ends_when_idle_ = false;
  Peers peers_;
  Spawner spawner_;
  OutputRelay output_;
  ReplyMerger replies_;
  net::Segments segments_;
  std::map<actor::ProcId, Proc> procs_;
  RecentMap<actor::ProcId, actor::ProcDown> ended_{std::size_t{1} << 16};
};

}  // namespace roost::host
