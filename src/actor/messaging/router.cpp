#include "actor/messaging/router.hpp"

#include <algorithm>
#include <utility>

namespace roost::actor {
namespace {

// Orders to procs stay behind what their agent is told about them.
bool may_go_direct(const PeerMessage& message) {
  const auto* envelope = std::get_if<Envelope>(&message);
  return envelope == nullptr || envelope->mailbox != proc_mailbox;
}

bool is_traffic(const PeerMessage& message) {
  const auto* envelope = std::get_if<Envelope>(&message);
  return envelope != nullptr &&
         (envelope->kind == MessageKind::endpoint || envelope->kind == MessageKind::port);
}

}  // namespace

void Router::start(net::LinkPtr agent) {
  agent_ = std::move(agent);
  agent_->send(frame_of(Ready{}));
}

void Router::send(const Destination& to, PeerMessage message, const Bytes& body) {
  Mail mail{self_, to.procs.id, {}, std::move(message)};
  Route* last = nullptr;
  for (std::uint32_t index = 0; index < to.ranks.size(); ++index) {
    const ProcId proc{to.procs.id, to.ranks[index]};
    if (why_unreachable(proc) != nullptr) continue;
    const net::Address& host = to.procs.host_of(proc.rank);
    Route& route = route_to(proc, host);
    const Target target{proc.rank, index, route.next};
    ++route.next.sequence;
    if (proc == self_.id) {
      // The receiver may write to the body, which others may have yet to read.
      own_.emplace_back(
          Mail{self_, proc.mesh, {{host, {target}}}, mail.message},
          to.ranks.size() > 1 || !is_traffic(mail.message) ? Bytes::copy_of(body.chars()) : body);
      continue;
    }
    if (mail.legs.empty() || mail.legs.back().host != host) mail.legs.push_back({host, {}});
    mail.legs.back().targets.push_back(target);
    last = &route;
  }
  if (last == nullptr) return;

  const bool single = to.ranks.size() == 1;
  const bool direct = single && last->confirmed && may_go_direct(mail.message);
  const bool worth_a_link = single && last->host == self_.host && is_traffic(mail.message);
  (direct ? last->direct : agent_)->send(frame_of(std::move(mail), body));
  if (worth_a_link && !direct && !std::exchange(last->asked_for_direct, true)) {
    request(self_.host, Connect{{to.procs.id, to.ranks.front()}});
  }
}

void Router::send(const ProcRef& to, PeerMessage message) {
  send(Destination::of(to, proc_mailbox), std::move(message));
}

void Router::notify(Notification notification, Bytes body, bool through_agent) {
  if (notification.to.id == self_.id) {
    own_.emplace_back(std::move(notification), std::move(body));
    return;
  }
  const bool go_direct = !through_agent && is_confirmed(notification.to.id);
  const net::LinkPtr link = go_direct ? direct_link(notification.to.id) : agent_;
  link->send(frame_of(std::move(notification), std::move(body)));
}

void Router::reply(const ReplyAddress& to, Outcome outcome, Bytes body) {
  if (to.call == 0) return;
  Replies replies{to.call, {{to.index, outcome, body.size()}}};
  notify({to.caller, std::move(replies)}, std::move(body), to.merge);
}

void Router::request(const net::Address& host, Request what) {
  if (orphaned_) own_.emplace_back(HostDown{host, orphaned_->cause}, Bytes());
  agent_->send(frame_of(AgentRequest{self_, host, std::move(what)}));
}

bool Router::all_sent() const {
  return agent_->all_sent() && std::ranges::all_of(routes_, [](const auto& entry) {
           return !entry.second.direct || entry.second.direct->all_sent();
         });
}

void Router::receive(Mail mail, Bytes body, const std::function<void(Arrival)>& deliver) {
  if (mail.legs.size() != 1 || mail.legs.front().targets.size() != 1) {
    throw Error(Fault::protocol, "received mail for other procs");
  }
  const Target target = mail.legs.front().targets.front();
  // No mail follows a proc's end, so this one was only out of reach.
  if (target.position.sequence == 0) gone_.erase(mail.from.id);
  if (gone(mail.from.id) != nullptr) return;
  Route& route = route_to(mail.from.id, mail.from.host);
  route.inflow.receive(
      target.position,
      {std::move(mail.from), target.index, std::move(mail.message), std::move(body)}, deliver);
}

std::optional<std::pair<Packet, Bytes>> Router::take_own() {
  if (own_.empty()) return std::nullopt;
  auto packet = std::move(own_.front());
  own_.pop_front();
  return packet;
}

void Router::attach(const ProcRef& peer, const net::LinkPtr& link) {
  if (gone(peer.id) != nullptr) {
    link->close();
    return;
  }
  route_to(peer.id, peer.host).direct = link;
  link->send(frame_of(Ready{}));
}

void Router::confirm(const ProcId& peer) {
  const auto route = routes_.find(peer);
  if (route != routes_.end()) route->second.confirmed = route->second.direct != nullptr;
}

bool Router::is_confirmed(const ProcId& peer) const {
  const auto route = routes_.find(peer);
  return route != routes_.end() && route->second.confirmed;
}

net::LinkPtr Router::direct_link(const ProcId& peer) const {
  const auto route = routes_.find(peer);
  return route == routes_.end() ? nullptr : route->second.direct;
}

std::vector<ProcId> Router::procs_on(const std::optional<net::Address>& host) const {
  std::vector<ProcId> procs;
  for (const auto& [id, route] : routes_) {
    if (id != self_.id && (!host || route.host == *host)) procs.push_back(id);
  }
  return procs;
}

void Router::forget(const ProcDown& down) {
  if (const auto link = direct_link(down.proc)) link->close();
  routes_.erase(down.proc);
  if (!down.may_return) gone_.insert(down.proc, down);
}

const ProcDown* Router::why_unreachable(const ProcId& proc) const {
  if (const ProcDown* down = gone(proc)) return down;
  return orphaned_ && proc != self_.id ? &*orphaned_ : nullptr;
}

Router::Route& Router::route_to(const ProcId& proc, const net::Address& host) {
  const auto [entry, fresh] = routes_.try_emplace(proc);
  if (fresh) {
    entry->second.host = host;
    entry->second.next.flow = ++last_flow_;
  }
  return entry->second;
}

}  // namespace roost::actor
