#include "actor/router.hpp"

#include <utility>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::actor {
namespace {

// A link mostly breaks because its proc died, and then the host agent soon tells the cause.
constexpr Duration wait_for_cause = std::chrono::seconds(10);

}  // namespace

Router::Router(net::EventLoop& loop, net::Token token, ProcRef self, Handlers handlers)
    : loop_(loop),
      token_(std::move(token)),
      self_(std::move(self)),
      handlers_(std::move(handlers)),
      listener_(loop, net::fresh_unix_address(), token_, peer_handlers()) {}

void Router::start() {
  listener_.start();
  tell_host(self_.host, Register{self_.id, listener_.address()});
}

void Router::send(const ProcRef& to, const PeerMessage& message, Bytes body) {
  net::Frame frame{net::encode(message), std::move(body)};
  std::unique_lock lock(mutex_);
  Route* route = route_locked(to);
  if (route == nullptr) return;
  if (route->links.empty()) {
    route->backlog.push_back(std::move(frame));
    return;
  }
  const net::LinkPtr link = route->links.front();
  lock.unlock();
  link->send(std::move(frame));
}

void Router::tell_host(const net::Address& host, const ToHost& message) {
  const std::scoped_lock lock(mutex_);
  tell_host_locked(host, message);
}

Router::Route* Router::route_locked(const ProcRef& proc) {
  if (const ProcDown* down = gone_.find(proc.id)) {
    loop_.post([this, down = *down] { handlers_.on_down(down); });
    return nullptr;
  }
  const auto [entry, fresh] = routes_.try_emplace(proc.id);
  if (fresh) {
    entry->second.proc = proc;
    tell_host_locked(proc.host, WatchProc{proc.id});
  }
  return &entry->second;
}

void Router::attach_locked(Route& route, const net::LinkPtr& link) {
  peers_[link] = route.proc;
  route.links.push_back(link);
  for (net::Frame& frame : std::exchange(route.backlog, {})) link->send(std::move(frame));
}

void Router::tell_host_locked(const net::Address& host, const ToHost& message) {
  net::LinkPtr& link = hosts_[host];
  if (!link) {
    link = net::Link::dial(
        loop_, host, token_,
        {.on_frame =
             [this](const net::LinkPtr&, const net::Frame& frame) {
               std::visit(Overloaded{[this](const ProcUp& up) { on_up(up); },
                                     [this](const ProcDown& down) { on_down(down); }},
                          net::decode<FromHost>(frame.head));
             },
         .on_broken = [this, host](const net::LinkPtr&,
                                   const Error& error) { on_host_broken(host, error); }});
  }
  link->send({net::encode(message), {}});
}

net::LinkHandlers Router::peer_handlers() {
  return {.on_frame = std::bind_front(&Router::on_peer_frame, this),
          .on_broken = std::bind_front(&Router::on_peer_broken, this)};
}

void Router::on_peer_frame(const net::LinkPtr& link, net::Frame frame) {
  const auto message = net::decode<PeerMessage>(frame.head);
  std::unique_lock lock(mutex_);
  const auto peer = peers_.find(link);
  const auto* hello = std::get_if<Hello>(&message);
  if ((peer == peers_.end()) != (hello != nullptr)) {
    throw Error(Fault::protocol, "a proc must introduce itself once, first");
  }
  if (hello != nullptr) {
    Route* route = route_locked(hello->from);
    if (route == nullptr) throw Error(Fault::disconnected, "the proc was given up");
    attach_locked(*route, link);
    return;
  }
  const ProcRef from = peer->second;
  lock.unlock();
  handlers_.on_message(from, message, std::move(frame.body));
}

void Router::on_peer_broken(const net::LinkPtr& link, const Error& error) {
  const std::scoped_lock lock(mutex_);
  const auto peer = peers_.find(link);
  if (peer == peers_.end()) return;
  const ProcDown down{peer->second.id, text("the link to its process broke: {}", error.what())};
  loop_.after(wait_for_cause, [this, down] { on_down(down); });
}

void Router::on_up(const ProcUp& up) {
  const std::scoped_lock lock(mutex_);
  const auto route = routes_.find(up.proc);
  if (route == routes_.end() || !route->second.links.empty()) return;
  const auto link = net::Link::dial(loop_, up.address, token_, peer_handlers());
  link->send({net::encode(PeerMessage{Hello{self_}}), {}});
  attach_locked(route->second, link);
}

void Router::on_down(const ProcDown& down) {
  std::unique_lock lock(mutex_);
  const auto route = routes_.find(down.proc);
  if (route == routes_.end()) return;
  const std::vector<net::LinkPtr> links = route->second.links;
  lock.unlock();
  // What the proc sent before it died still counts.
  for (const auto& link : links) {
    link->drain();
    link->close();
  }
  lock.lock();
  for (const auto& link : links) peers_.erase(link);
  routes_.erase(down.proc);
  gone_.insert(down.proc, down);
  lock.unlock();
  handlers_.on_down(down);
}

void Router::on_host_broken(const net::Address& host, const Error& error) {
  handlers_.on_host_lost(host);
  std::vector<ProcId> lost;
  {
    const std::scoped_lock lock(mutex_);
    hosts_.erase(host);
    for (const auto& [id, route] : routes_) {
      // Without its agent this proc can still talk to itself, which its own actors need to end.
      const bool linked_to_self = id == self_.id && !route.links.empty();
      if (route.proc.host == host && !linked_to_self) lost.push_back(id);
    }
  }
  for (const ProcId& id : lost) on_down({id, text("its host agent was lost: {}", error.what())});
}

}  // namespace roost::actor
