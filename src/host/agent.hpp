#pragma once

#include <map>
#include <optional>
#include <set>

#include "actor/host_protocol.hpp"
#include "base/recent_map.hpp"
#include "host/nursery.hpp"
#include "net/listener.hpp"

namespace roost::host {

// Serves the host protocol: knows where each proc of this host listens and whether it lives, and
// ends procs whose lease has lapsed. Everything runs on the loop's thread.
class Agent {
 public:
  Agent(net::EventLoop& loop, const net::Token& token);

  const net::Address& address() const { return listener_.address(); }
  // Call at each SIGCHLD.
  void reap();

 private:
  struct Proc {
    std::optional<net::Address> address;
    std::set<net::LinkPtr> watchers;
    net::LinkPtr link;   // Its own, once it has registered.
    net::LinkPtr lease;  // Null for a proc that this agent did not start, such as a controller.
    bool stopping = false;
  };

  void on_register(const net::LinkPtr& link, const actor::Register& request);
  void on_spawn(const net::LinkPtr& link, const actor::SpawnProcs& request);
  void on_stop(const actor::StopProcs& request);
  void on_watch(const net::LinkPtr& link, const actor::ProcId& id);
  void on_link_gone(const net::LinkPtr& link);
  void on_end(const actor::ProcId& id, const std::string& cause);
  // Ends the link's watches and leases.
  void release(const net::LinkPtr& link);

  net::EventLoop& loop_;
  net::Listener listener_;
  Nursery nursery_;
  std::map<actor::ProcId, Proc> procs_;
  RecentMap<actor::ProcId, actor::ProcDown> ended_{std::size_t{1} << 16};
};

}  // namespace roost::host
