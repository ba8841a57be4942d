#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "actor/packets.hpp"
#include "base/recent_map.hpp"
#include "net/link.hpp"

namespace roost::actor {

// Gets a proc's messages to other procs, through its host agent or over a direct link, and puts
// those that arrive in order. The holder provides the locking.
class Router {
 public:
  struct Arrival {
    ProcRef from;
    std::uint32_t index = 0;
    PeerMessage message;
    Bytes body;
  };

  // Flows count up from `last_flow`, which must pass all those of the proc's predecessors.
  Router(ProcRef self, std::uint64_t last_flow) : self_(std::move(self)), last_flow_(last_flow) {}
  void start(net::LinkPtr agent);
  const ProcRef& self() const { return self_; }

  // Skips the ranks that are known to be gone.
  void send(const Destination& to, PeerMessage message, const Bytes& body = {});
  void send(const ProcRef& to, PeerMessage message);
  void notify(Notification notification, Bytes body = {}, bool through_agent = false);
  // Does nothing if no reply is wanted.
  void reply(const ReplyAddress& to, Outcome outcome, Bytes body);
  void request(const net::Address& host, Request what);
  bool all_sent() const;

  void receive(Mail mail, Bytes body, const std::function<void(Arrival)>& deliver);
  // What the proc has sent to itself.
  std::optional<std::pair<Packet, Bytes>> take_own();

  // A link carries nothing before the peer has confirmed it: one that is out of descriptors never
  // gets its end.
  void attach(const ProcRef& peer, const net::LinkPtr& link);
  void confirm(const ProcId& peer);
  bool is_confirmed(const ProcId& peer) const;
  net::LinkPtr direct_link(const ProcId& peer) const;
  std::vector<ProcId> procs_on(const std::optional<net::Address>& host) const;
  void forget(const ProcDown& down);
  const ProcDown* gone(const ProcId& proc) const { return gone_.find(proc); }
  // From now on every other proc counts as gone.
  void lose_agent(std::string cause) { orphaned_ = ProcDown{.cause = std::move(cause)}; }
  const ProcDown* why_unreachable(const ProcId& proc) const;

 private:
  struct Route {
    net::Address host;
    net::Position next;
    net::ReorderBuffer<Arrival> inflow;
    net::LinkPtr direct;
    bool confirmed = false;
    bool asked_for_direct = false;
  };

  Route& route_to(const ProcId& proc, const net::Address& host);

  ProcRef self_;
  std::uint64_t last_flow_;
  net::LinkPtr agent_;
  std::optional<ProcDown> orphaned_;

  std::map<ProcId, Route> routes_;
  RecentMap<ProcId, ProcDown> gone_{4096};
  std::deque<std::pair<Packet, Bytes>> own_;
};

}  // namespace roost::actor
