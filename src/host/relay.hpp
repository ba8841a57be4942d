#pragma once

#include <functional>
#include <vector>

#include "host/proc_table.hpp"
#include "host/protocol/reply_merger.hpp"
#include "host/remote/remote_hosts.hpp"
#include "net/shared_memory.hpp"

namespace roost::host {

// Passes each packet on to its next hop, which is a proc of this host, another host, or this agent
// itself. On the way it splits casts, merges their replies, and records which procs have to be told
// of each other's end. Only the loop's thread may use it.
class Relay {
 public:
  // These receive the packets that are addressed to this agent.
  struct Handlers {
    std::function<void(const actor::AgentRequest&)> on_order;
    std::function<void(const actor::ProcId& from, const actor::Credit&)> on_credit;
    // A proc that this agent watches has ended: the owner of procs here, or a reader of their
    // output.
    std::function<void(const actor::ProcId&)> on_proc_down;
  };

  Relay(net::EventLoop& loop, ProcTable& procs, RemoteHosts& hosts, Handlers handlers);

  void receive_from_proc(const actor::ProcId& from, actor::Packet packet, Bytes body);
  void receive_from_host(actor::Packet packet, Bytes body) {
    route_any(std::move(packet), std::move(body));
  }

  void route(actor::Mail mail, Bytes body);
  void route(actor::Notification notice, Bytes body = {});
  // Sends the replies that are held back for calls to that mesh, because one of its procs has
  // ended.
  void flush_replies(std::uint64_t mesh) { route(replies_.release(mesh)); }

 private:
  void route_any(actor::Packet packet, Bytes body);
  void route(actor::AgentRequest order);
  void route(std::vector<ReplyMerger::Merged> merged);
  void deliver(const actor::Mail& mail, const actor::Mail::Leg& leg, const Bytes& body);

  ProcTable& procs_;
  RemoteHosts& hosts_;
  Handlers handlers_;
  ReplyMerger replies_;
  net::Segments segments_;
};

}  // namespace roost::host
