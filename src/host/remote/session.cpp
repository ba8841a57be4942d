// Sessions with other hosts. How they get their links is in peers_dialling.cpp.

#include "host/peers.hpp"

#include <algorithm>
#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::host {
namespace {

// Silence is counted in checks, so that time for which this agent was held up does not count.
constexpr int checks_per_silence = 10;
// A router may have forgotten one connection, and TCP's own retries grow ever rarer.
constexpr int checks_per_search = 2;
constexpr std::size_t max_links = 2;

// A host that knows this one by two names has two sessions with it. The second only receives.
constexpr std::string_view second_name_mark = " as ";

void resend(const net::ReliableStream& stream, net::Link& link) {
  link.send(actor::frame_of(actor::Rewind{stream.confirmed()}));
  for (const net::Frame& frame : stream.unconfirmed()) link.send(frame);
}

void send_heartbeat(net::ReliableStream& stream, net::Link& link, bool wants_answer = false) {
  link.send(actor::frame_of(actor::Heartbeat{stream.take_ack(), wants_answer}));
}

std::string forgotten(const net::Address& host) {
  return text("its host {} was lost: it has restarted, or had given this one up", host);
}

}  // namespace

Peers::Peers(net::EventLoop& loop, net::Token token, net::Address own_name, Handlers handlers)
    : loop_(loop),
      token_(std::move(token)),
      own_name_(std::move(own_name)),
      own_names_{own_name_},
      handlers_(std::move(handlers)) {}

net::Address Peers::listen(const std::string& address) {
  net::Listener& listener = listener_.emplace(loop_, address, token_, link_handlers());
  own_name_ = listener.address();
  own_names_.insert(own_name_);
  listener.start();
  return listener.address();
}

void Peers::close(const std::string& cause) {
  if (listener_) net::remove_file_of(listener_->bound());
  for (const auto& [host, peer] : peers_) {
    if (!peer.links.empty()) peer.links.back()->send(actor::frame_of(actor::Farewell{cause}));
  }
}

bool Peers::confirm_delivery() {
  bool is_delivered = true;
  for (auto& [host, peer] : peers_) {
    if (peer.their_session == 0 || peer.stream.unconfirmed().empty()) continue;
    is_delivered = false;
    if (!peer.links.empty()) send_heartbeat(peer.stream, *peer.links.back(), true);
  }
  return is_delivered;
}

Peers::Peer& Peers::open_session(const net::Address& host) {
  const auto [entry, fresh] = peers_.try_emplace(host);
  if (fresh) entry->second.session = random_id() | 1U;
  return entry->second;
}

void Peers::later(const net::Address& host, Duration delay, std::function<void(Peer&)> task) {
  loop_.after(delay, [this, host, session = peers_.at(host).session, task = std::move(task)] {
    const auto peer = peers_.find(host);
    if (peer != peers_.end() && peer->second.session == session) task(peer->second);
  });
}

void Peers::on_frame(const net::LinkPtr& link, net::Frame frame) {
  actor::Packet packet = actor::packet_of(frame);
  const auto line = lines_.find(link);
  const auto* greeting = std::get_if<actor::Greeting>(&packet);
  if (line == lines_.end()) {
    if (greeting == nullptr) throw Error(Fault::protocol, "a host must introduce itself first");
    on_greeting(link, *greeting);
    return;
  }
  auto& [host, next] = line->second;
  Peer& peer = peers_.at(host);
  if (greeting != nullptr && link == peer.dialling) {
    on_answer(link, net::Address(host), *greeting);
  } else if (const auto* rewind = std::get_if<actor::Rewind>(&packet)) {
    next = rewind->next;
  } else if (const auto* heartbeat = std::get_if<actor::Heartbeat>(&packet)) {
    peer.stream.confirm(heartbeat->received);
    if (heartbeat->wants_answer) send_heartbeat(peer.stream, *link);
  } else if (const auto* farewell = std::get_if<actor::Farewell>(&packet)) {
    lose(host, text("its host {} was lost: {}", host, farewell->cause));
  } else if (!next) {
    throw Error(Fault::protocol, "a host must say where its frames begin");
  } else if (peer.stream.receive((*next)++, frame)) {
    if (peer.stream.owes_ack()) send_heartbeat(peer.stream, *link);
    handlers_.on_packet(std::move(packet), std::move(frame.body));
  }
}

void Peers::on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting) {
  net::Address host = greeting.from;
  const auto first = peers_.find(host);
  const net::Address second = text("{}{}{}", host, second_name_mark, greeting.to);
  if (peers_.contains(second) ||
      (first != peers_.end() && first->second.their_session != 0 &&
       first->second.their_session != greeting.session && first->second.calls_us != greeting.to)) {
    host = second;
  }
  const auto known = peers_.find(host);
  const bool is_known = known != peers_.end();
  if (greeting.your_session != 0 && (!is_known || known->second.session != greeting.your_session)) {
    link->send(actor::frame_of(actor::Greeting{}));  // The dialer closes the link.
    return;
  }
  if (is_known && known->second.their_session != 0 &&
      known->second.their_session != greeting.session) {
    lose(host, forgotten(host));
  }
  own_name_ = greeting.to;
  own_names_.insert(greeting.to);
  silence_ = std::chrono::milliseconds(greeting.silence_ms);
  Peer& peer = open_session(host);
  peer.calls_us = greeting.to;
  link->send(
      actor::frame_of(actor::Greeting{greeting.to, greeting.from, greeting.silence_ms, peer.session,
                                      greeting.session, peer.stream.take_ack()}));
  lines_[link] = {host};
  use(link, host, greeting);
}

void Peers::on_answer(const net::LinkPtr& link, const net::Address& host,
                      const actor::Greeting& answer) {
  Peer& peer = peers_.at(host);
  if (answer.session == 0 || (peer.their_session != 0 && peer.their_session != answer.session)) {
    lose(host, forgotten(host));
    return;
  }
  peer.dialling = nullptr;
  use(link, host, answer);
}

void Peers::use(const net::LinkPtr& link, const net::Address& host,
                const actor::Greeting& greeting) {
  Peer& peer = peers_.at(host);
  ++peer.search;
  peer.refused_since.reset();
  if (peer.links.size() == max_links) drop(net::LinkPtr(peer.links.front()));
  peer.links.push_back(link);
  peer.stream.confirm(greeting.received);
  resend(peer.stream, *link);
  if (std::exchange(peer.their_session, greeting.session) != 0) return;
  peer.silence = std::chrono::milliseconds(std::max(greeting.silence_ms, 100U));
  check_life(host, peer);
}

void Peers::on_broken(const net::LinkPtr& link, const Error& error) {
  const auto line = lines_.find(link);
  if (line == lines_.end()) return;
  const net::Address host = line->second.host;
  Peer& peer = peers_.at(host);
  const bool was_dialling = peer.dialling == link;
  const bool was_in_use = !peer.links.empty() && peer.links.back() == link;
  drop(link);
  if (was_dialling) {
    on_dial_failed(link, host, error);
  } else if (error.kind() != Fault::disconnected) {
    lose(host, text("its host {} was lost: {}", host, error.what()));  // It would come again.
  } else if (peer.links.empty()) {
    search(host, peer);
  } else if (was_in_use) {
    resend(peer.stream, *peer.links.back());
  }
}

void Peers::check_life(const net::Address& host, Peer& peer) {
  std::uint64_t heard = 0;
  for (const net::LinkPtr& link : peer.links) heard += link->bytes_received();
  // Any bytes count, since a heartbeat can be queued behind a long message.
  const bool is_silent = std::exchange(peer.bytes_heard, heard) == heard || heard == 0;
  peer.silent_checks = is_silent ? peer.silent_checks + 1 : 0;
  if (peer.silent_checks >= checks_per_silence) {
    lose(host, text("its host {} has been silent for {} s", host, in_seconds(peer.silence)));
    return;
  }
  if (is_silent && peer.silent_checks % checks_per_search == 0) search(host, peer);
  if (!peer.links.empty()) send_heartbeat(peer.stream, *peer.links.back());
  later(host, peer.silence / checks_per_silence,
        [this, host](Peer& same) { check_life(host, same); });
}

void Peers::drop(const net::LinkPtr& link) {
  Peer& peer = peers_.at(lines_.extract(link).mapped().host);
  link->close();
  std::erase(peer.links, link);
  if (peer.dialling == link) peer.dialling = nullptr;
}

void Peers::lose(net::Address host, const std::string& cause) {
  Peer& peer = peers_.at(host);
  if (peer.dialling) drop(net::LinkPtr(peer.dialling));
  while (!peer.links.empty()) drop(net::LinkPtr(peer.links.back()));
  peers_.erase(host);
  lost_.insert(host, true);
  handlers_.on_lost({std::move(host), cause});
}

net::LinkHandlers Peers::link_handlers() {
  return {std::bind_front(&Peers::on_frame, this), std::bind_front(&Peers::on_broken, this)};
}

}  // namespace roost::host
