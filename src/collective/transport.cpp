#include "collective/transport.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"
#include "net/shared_memory.hpp"

namespace roost::collective {

Transport::Transport(net::EventLoop& loop, const net::Address& address, net::Token token,
                     bool shares_memory, OnBroken on_broken, Duration link_timeout)
    : loop_(loop),
      token_(std::move(token)),
      on_broken_(std::move(on_broken)),
      link_timeout_(link_timeout),
      listener_(loop, address, token_, inbound_handlers()),
      local_listener_(loop, net::fresh_unix_address(), token_, inbound_handlers()),
      endpoint_{random_id(), listener_.address(), shares_memory ? net::local_domain() : "",
                local_listener_.address()} {}

net::LinkHandlers Transport::inbound_handlers() {
  return {.on_frame = [this](const net::LinkPtr&, net::Frame frame) { on_frame(std::move(frame)); },
          .pump = &pump_,
          .bulk = true};
}

void Transport::start() {
  listener_.start();
  local_listener_.start();
}

Bytes Transport::allocate(std::size_t size) {
  return endpoint_.domain.empty() ? device::cpu().allocate(size) : regions_.allocate(size);
}

void Transport::enter(std::uint64_t epoch, const std::vector<Endpoint>& ranks) {
  std::map<std::uint64_t, net::LinkPtr> earlier;  // By their peers.
  for (Route& route : routes_) {
    if (route.link) earlier.emplace(route.peer.id, std::move(route.link));
  }
  // The same ranks get a new epoch only because an all-reduce has failed among them.
  const bool is_retry = std::ranges::equal(
      routes_, ranks, {}, [](const Route& route) { return route.peer.id; }, &Endpoint::id);
  epoch_ = epoch;
  routes_.clear();
  std::vector<std::string> hosts;
  {
    const std::scoped_lock lock(links_mutex_);
    const auto unbroken = std::exchange(links_, {});
    for (const Endpoint& peer : ranks) {
      Route& route = routes_.emplace_back(Route{peer});
      const auto link = earlier.find(peer.id);
      if (!is_retry && link != earlier.end() && unbroken.contains(link->second) &&
          link->second->all_sent()) {
        route.link = std::move(earlier.extract(link).mapped());
        links_[route.link] = {epoch, hosts.size()};
      }
      hosts.push_back(peer.domain);
    }
  }
  for (const auto& [peer, link] : earlier) link->close();
  topology_ = Topology(hosts);
  drop_older_epochs(ranks);
}

void Transport::drop_older_epochs(const std::vector<Endpoint>& ranks) {
  auto stale = regions_.take_stale(epoch_, [&](std::uint64_t owner) {
    return std::ranges::count(ranks, owner, &Endpoint::id) > 0;
  });
  {
    const std::scoped_lock lock(mutex_);
    const auto current = inbox_.lower_bound({epoch_, 0, 0});
    for (auto older = inbox_.begin(); older != current; ++older) {
      for (Message& message : older->second) stale.push_back(std::move(message.body));
    }
    inbox_.erase(inbox_.begin(), current);
    if (newest_epoch_ < epoch_) reached_.clear();
    newest_epoch_ = std::max(newest_epoch_, epoch_);
  }
  // Whoever unmaps a dead rank's memory last has to wait while the kernel frees it.
  if (!stale.empty()) std::thread([stale = std::move(stale)] {}).detach();
}

bool Transport::is_on_this_host(const Endpoint& peer) const {
  return !endpoint_.domain.empty() && peer.domain == endpoint_.domain;
}

void Transport::dial(std::uint32_t rank) {
  Route& route = routes_[rank];
  const auto on_reply = [](const net::LinkPtr&, const net::Frame&) {
    throw Error(Fault::protocol, "unexpected reply");
  };
  const auto on_broken = [this, address = route.peer.address](const net::LinkPtr& link,
                                                              const Error& error) {
    std::unique_lock lock(links_mutex_);
    const auto entry = links_.extract(link);
    lock.unlock();
    if (!entry) return;
    const auto [epoch, its_rank] = entry.mapped();
    on_broken_(epoch, its_rank, {error.kind(), text("{}: {}", address, error.what())});
  };
  const auto on_connected = [this](Duration round_trip) {
    longest_round_trip_ = std::max(longest_round_trip_.load(), round_trip);
  };
  const std::scoped_lock lock(links_mutex_);
  route.link = net::Link::dial(
      loop_, is_on_this_host(route.peer) ? route.peer.local_address : route.peer.address, token_,
      {.on_frame = on_reply,
       .on_broken = on_broken,
       .on_connected = on_connected,
       .delivery_timeout = link_timeout_});
  links_[route.link] = {epoch_, rank};
}

void Transport::copy_queued_bodies() {
  for (const Route& route : routes_) {
    if (route.link) route.link->copy_queued_bodies();
  }
}

void Transport::send(std::uint32_t to, Header header, Bytes body) {
  Route& route = routes_.at(to);
  if (!route.link) dial(to);
  SharedFd file;
  if (auto location = is_on_this_host(route.peer) ? regions_.locate(body) : std::nullopt) {
    header.place = location->place;
    if (route.regions_sent.insert(location->place.region).second) file = std::move(location->file);
    body = {};
  }
  route.link->send({net::encode(header), std::move(body), std::move(file)});
}

// This runs on whichever thread is reading for the pump.
void Transport::on_frame(net::Frame frame) {
  Message message{net::decode<Header>(frame.head), std::move(frame.body)};
  const Attempt attempt = message.header.attempt;
  const std::scoped_lock lock(mutex_);
  if (attempt.epoch < newest_epoch_) return;
  if (std::exchange(newest_epoch_, attempt.epoch) != attempt.epoch) {
    inbox_.clear();
    reached_.clear();
  }
  if (const auto& place = message.header.place) {
    message.body = regions_.resolve(*place, frame.descriptor, attempt.epoch);
  }
  reached_[message.header.from] = attempt;
  inbox_[attempt].push_back(std::move(message));
  wake();
}

std::optional<Transport::Message> Transport::receive(const Attempt& attempt, const Awaits& awaits) {
  const std::scoped_lock lock(mutex_);
  inbox_.erase(inbox_.begin(), inbox_.lower_bound(attempt));
  if (const auto queue = inbox_.find(attempt); queue != inbox_.end() && !queue->second.empty()) {
    Message message = std::move(queue->second.front());
    queue->second.pop_front();
    return message;
  }
  // Links keep their order, so a rank that has begun a later attempt sends no more for this one.
  for (const auto& [rank, reached] : reached_) {
    if (reached.epoch == attempt.epoch && reached > attempt && rank < ranks() && awaits(rank)) {
      throw Error(Fault::aborted, "another replica has given up an all-reduce");
    }
  }
  return std::nullopt;
}

}  // namespace roost::collective
