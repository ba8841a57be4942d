#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "actor/packets.hpp"
#include "base/recent_map.hpp"
#include "host/spawn/spawner.hpp"
#include "net/link.hpp"

namespace roost::host {

// An agent's entry for one proc. It is made when the proc is first mentioned, so that mail can wait
// in its socket before the process exists. Each successor of a restartable proc gets a new entry.
struct Proc {
  net::LinkPtr link;
  Fd far_end;                         // The proc's end of the link, until the proc is launched.
  std::set<actor::ProcRef> watchers;  // They are told when the proc ends.
  std::set<actor::ProcId> partners;   // The procs that have a direct link to it.

  std::optional<actor::ProcRef> owner;  // It is null until the order to spawn the proc arrives.
  Spawner::Id child = 0;                // It is 0 until the proc is launched.
  bool restartable = false;
  bool detached = false;
  bool killed = false;
  std::optional<actor::Exit> exit;  // Set if its end was asked for.
};

// The procs of one host with their links, and the causes of those that have ended for good. Only
// the loop's thread may use it.
class ProcTable {
 public:
  struct Handlers {
    std::function<void(const actor::ProcId& from, actor::Packet, Bytes)> on_packet;
    std::function<void(const actor::ProcId&, const Proc&)> on_link_broken;
    // The proc was mentioned a while ago, and no order to spawn it has followed.
    std::function<void(const actor::ProcId&)> on_never_spawned;
  };

  ProcTable(net::EventLoop& loop, Handlers handlers)
      : loop_(loop), handlers_(std::move(handlers)) {}

  Proc* find(const actor::ProcId& id);
  // Returns null if the proc has ended for good. final_end_of() then tells why.
  Proc* find_or_add(const actor::ProcId& id);
  // Adds a proc that this agent did not start.
  void add_running(const actor::ProcId& id, Fd socket);
  std::map<actor::ProcId, Proc>& all() { return procs_; }

  // Delivers the packets that the proc has sent, closes its link, and returns its entry.
  std::optional<Proc> remove(const actor::ProcId& id);
  void record_final_end(const actor::ProcDown& down) { ended_.insert(down.proc, down); }
  const actor::ProcDown& final_end_of(const actor::ProcId& id) const { return *ended_.find(id); }

  // Gives two procs of this host a direct link, if both have room for one.
  void connect(const actor::ProcRef& first, const actor::ProcId& second);

 private:
  net::LinkPtr link_to(const actor::ProcId& id, Fd socket);

  net::EventLoop& loop_;
  Handlers handlers_;
  std::map<actor::ProcId, Proc> procs_;
  RecentMap<actor::ProcId, actor::ProcDown> ended_{std::size_t{1} << 16};
};

}  // namespace roost::host
