#include "host/peers.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.hpp"

namespace roost::host {
namespace {

using namespace std::chrono_literals;

// For a host that nobody here has attached. One that is in the job should be listening by now.
constexpr Duration default_patience = 10s;
constexpr Duration patience_with_the_lost = 1s;
constexpr Duration retry_pause = 50ms;
// Silence is counted in checks, so that time for which this agent was held up does not count.
constexpr int checks_per_silence = 10;

}  // namespace

Peers::Peers(net::EventLoop& loop, net::Token token, net::Address own_name, Handlers handlers)
    : loop_(loop),
      token_(std::move(token)),
      own_name_(std::move(own_name)),
      own_names_{own_name_},
      handlers_(std::move(handlers)) {}

void Peers::listen(const std::string& address) {
  const std::size_t at = std::min(address.find("@tcp://"), address.find("@ipc://"));
  const net::Address advertised = address.substr(0, at);
  const net::Address bind = at == std::string::npos ? address : address.substr(at + 1);
  net::check_address(advertised);
  std::vector<net::Address> aliases{advertised};
  try {
    for (net::Address& alias : net::resolve(advertised)) aliases.push_back(std::move(alias));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only the others need know the name.
  }
  const std::vector<net::Address> candidates = net::resolve(bind);
  for (const net::Address& candidate : candidates) {
    try {
      listener_.emplace(loop_, candidate, token_, link_handlers(), aliases);
      own_name_ = advertised;
      own_names_.insert(advertised);
      listener_->start();
      return;
    } catch (const Error&) {
      if (&candidate == &candidates.back()) throw;
    }
  }
}

void Peers::close() {
  if (listener_) net::remove_file_of(listener_->address());
}

void Peers::attach(const actor::Attach& order) {
  silence_ = std::chrono::milliseconds(order.silence_ms);
  if (!is_own(order.host)) {
    peer_for(order.host, order.token, std::chrono::milliseconds(order.patience_ms));
  }
}

void Peers::send(const net::Address& host, net::Frame frame) {
  const auto known = peers_.find(host);
  const Duration patience = lost_.find(host) != nullptr ? patience_with_the_lost : default_patience;
  Peer& peer = known != peers_.end() ? known->second : peer_for(host, token_, patience);
  if (peer.links.empty()) {
    peer.backlog.push_back(std::move(frame));
  } else {
    peer.links.front()->send(std::move(frame));
  }
}

Peers::Peer& Peers::peer_for(const net::Address& host, const net::Token& token, Duration patience) {
  const auto [entry, fresh] = peers_.try_emplace(host);
  Peer& peer = entry->second;
  peer.token = token;
  peer.patience_ends = std::max(peer.patience_ends, Clock::now() + patience);
  if (fresh) {
    peer.serial = ++last_serial_;
    later(host, {}, [this, host](Peer& same) { dial(host, same); });
    later(host, patience, [this, host](Peer& same) { give_up_in_time(host, same); });
  }
  return peer;
}

void Peers::later(const net::Address& host, Duration delay, std::function<void(Peer&)> task) {
  loop_.after(delay, [this, host, serial = peers_.at(host).serial, task = std::move(task)] {
    const auto peer = peers_.find(host);
    if (peer != peers_.end() && peer->second.serial == serial) task(peer->second);
  });
}

void Peers::dial(const net::Address& host, Peer& peer) {
  if (!peer.links.empty()) return;
  if (host.find("://") == std::string::npos) {
    lose(host, text("the host {} listens nowhere, and has no link to this one", host));
    return;
  }
  // A name server can take long. The agent lives until its process ends, so the thread may too.
  const auto resolve = [this, host, serial = peer.serial, attempt = peer.attempts++] {
    std::string address;
    std::string error;
    try {
      const std::vector<net::Address> candidates = net::resolve(host);
      address = candidates.at(attempt % candidates.size());
    } catch (const Error& failure) {
      error = failure.what();
    }
    loop_.post([this, host, serial, address, error] {
      const auto same = peers_.find(host);
      if (same == peers_.end() || same->second.serial != serial) return;
      if (address.empty()) {
        retry(host, same->second, error);
      } else {
        dial_resolved(host, same->second, address);
      }
    });
  };
  try {
    std::thread(resolve).detach();
  } catch (const std::system_error& error) {
    retry(host, peer, error.what());
  }
}

void Peers::dial_resolved(const net::Address& host, Peer& peer, const net::Address& address) {
  if (!peer.links.empty()) return;
  peer.dialling = net::Link::dial(loop_, address, peer.token, link_handlers());
  names_[peer.dialling] = host;
  const auto silence_ms = static_cast<std::uint32_t>(poll_timeout(silence_));
  peer.dialling->send(actor::frame_of(actor::Greeting{own_name_, host, silence_ms}));
}

void Peers::retry(const net::Address& host, Peer& peer, std::string error) {
  peer.last_error = std::move(error);
  const Duration pause = retry_pause * std::min<std::size_t>(peer.attempts, 20);
  later(host, pause, [this, host](Peer& same) { dial(host, same); });
}

void Peers::give_up_in_time(const net::Address& host, Peer& peer) {
  if (!peer.links.empty()) return;
  if (const Duration left = peer.patience_ends - Clock::now(); left > Duration()) {
    later(host, left, [this, host](Peer& same) { give_up_in_time(host, same); });
    return;
  }
  lose(host, text("the host {} cannot be reached ({}). Check that its worker runs, and that this "
                  "is the address that it advertises",
                  host, peer.last_error));
}

void Peers::on_frame(const net::LinkPtr& link, net::Frame frame) {
  actor::Packet packet = actor::packet_of(frame);
  if (const auto* greeting = std::get_if<actor::Greeting>(&packet)) {
    on_greeting(link, *greeting);
  } else if (!names_.contains(link)) {
    throw Error(Fault::protocol, "a host must introduce itself first");
  } else if (!std::holds_alternative<actor::Heartbeat>(packet)) {
    handlers_.on_packet(std::move(packet), std::move(frame.body));
  }
}

void Peers::on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting) {
  const auto [name, accepted] = names_.try_emplace(link, greeting.from);
  const net::Address host = name->second;
  const auto [entry, fresh] = peers_.try_emplace(host);
  Peer& peer = entry->second;
  if (fresh) peer.serial = ++last_serial_;
  if (accepted) {
    own_name_ = greeting.to;
    own_names_.insert(greeting.to);
    silence_ = std::chrono::milliseconds(greeting.silence_ms);
    link->send(actor::frame_of(actor::Greeting{greeting.to, greeting.from, greeting.silence_ms}));
  }
  if (peer.dialling == link) peer.dialling = nullptr;
  peer.links.push_back(link);
  if (peer.links.size() > 1) return;
  for (net::Frame& frame : std::exchange(peer.backlog, {})) link->send(std::move(frame));
  peer.silence = std::chrono::milliseconds(std::max(greeting.silence_ms, 100U));
  check_life(host, peer);
}

void Peers::on_broken(const net::LinkPtr& link, const Error& error) {
  const auto name = names_.extract(link);
  if (!name) return;
  const net::Address& host = name.mapped();
  Peer& peer = peers_.at(host);
  if (peer.dialling != link) {
    lose(host, text("its host {} was lost: {}", host, error.what()));
    return;
  }
  peer.dialling = nullptr;
  // Once could be a worker that was just ending.
  if (error.kind() == Fault::protocol) {
    lose(host, text("the host {} cannot be used: {}", host, error.what()));
  } else if (link->greeted() && !link->trusted() && ++peer.refusals == 2) {
    lose(host, text("the host {} has refused this job's token. Give both the same token, and use "
                    "the address that the host advertises",
                    host));
  } else {
    retry(host, peer, error.what());
  }
}

void Peers::check_life(const net::Address& host, Peer& peer) {
  std::uint64_t heard = 0;
  for (const net::LinkPtr& link : peer.links) heard += link->bytes_received();
  // Any bytes count, since a heartbeat can be queued behind a long message.
  peer.silent_checks = std::exchange(peer.bytes_heard, heard) == heard ? peer.silent_checks + 1 : 0;
  if (peer.silent_checks >= checks_per_silence) {
    lose(host, text("its host {} has been silent for {} s", host, in_seconds(peer.silence)));
    return;
  }
  peer.links.front()->send(actor::frame_of(actor::Heartbeat{}));
  later(host, peer.silence / checks_per_silence,
        [this, host](Peer& same) { check_life(host, same); });
}

void Peers::lose(net::Address host, const std::string& cause) {
  peers_.erase(host);
  lost_.insert(host, true);
  std::erase_if(names_, [&](const auto& entry) {
    if (entry.second == host) entry.first->close();
    return entry.second == host;
  });
  handlers_.on_lost({std::move(host), cause});
}

net::LinkHandlers Peers::link_handlers() {
  return {std::bind_front(&Peers::on_frame, this), std::bind_front(&Peers::on_broken, this)};
}

}  // namespace roost::host
