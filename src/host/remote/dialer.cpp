// How an agent gets a link to another: the first of a session, and one in place of the last.

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "host/peers.hpp"

namespace roost::host {
namespace {

using namespace std::chrono_literals;

// For a host that nobody here has attached. One that is in the job should be listening by now.
constexpr Duration default_patience = 10s;
constexpr Duration patience_with_the_lost = 1s;
constexpr Duration retry_pause = 50ms;
constexpr Duration patience_with_one_address = 3s;
// A machine that answers, with nothing at the port, has mostly lost its agent. A proxy on the way
// may only be restarting, and a tunnel can take long over that.
constexpr int refusals_are_quicker_by = 10;

bool can_be_dialled(const net::Address& host) {
  return (host.starts_with("tcp://") && host.find(' ') == std::string::npos) ||
         (host.starts_with("ipc://") && host.rfind("://") == host.find("://"));
}

}  // namespace

void Peers::attach(const actor::Attach& order) {
  silence_ = std::chrono::milliseconds(order.silence_ms);
  if (is_own(order.host)) return;
  attached_[order.host] = order;
  peer_for(order.host, std::chrono::milliseconds(order.patience_ms));
}

void Peers::send(const net::Address& host, net::Frame frame) {
  const auto known = peers_.find(host);
  const Duration patience = lost_.find(host) != nullptr ? patience_with_the_lost : default_patience;
  Peer& peer = known != peers_.end() ? known->second : peer_for(host, patience);
  if (!peer.links.empty()) peer.links.back()->send(frame);
  peer.stream.add(std::move(frame));
}

Peers::Peer& Peers::peer_for(const net::Address& host, Duration patience) {
  const bool fresh = !peers_.contains(host);
  Peer& peer = open_session(host);
  peer.patience_ends = std::max(peer.patience_ends, Clock::now() + patience);
  if (fresh) {
    peer.calls_us = own_name_;
    search(host, peer);
    const Duration wait = can_be_dialled(host) ? patience : Duration();
    later(host, wait, [this, host](Peer& same) { give_up_in_time(host, same); });
  }
  return peer;
}

const actor::Attach* Peers::order_for(const net::Address& host) const {
  const auto order = attached_.find(host);
  return order == attached_.end() ? nullptr : &order->second;
}

void Peers::search(const net::Address& host, Peer& peer) {
  if (!can_be_dialled(host)) return;
  ++peer.search;
  peer.attempts = 0;
  if (peer.dialling) ++peer.candidate;
  dial(host, peer);
}

void Peers::dial(const net::Address& host, Peer& peer) {
  const actor::Attach* order = order_for(host);
  const net::Address target = order != nullptr && !order->via.empty() ? order->via : host;
  ++peer.attempts;
  // A name server can take long. The agent lives until its process ends, so the thread may too.
  const auto resolve = [this, host, target, session = peer.session, search = peer.search,
                        candidate = peer.candidate] {
    std::string address;
    bool has_others = false;
    std::string error;
    try {
      const std::vector<net::Address> candidates = net::resolve(target);
      address = candidates.at(candidate % candidates.size());
      has_others = candidates.size() > 1;
    } catch (const Error& failure) {
      error = failure.what();
    }
    loop_.post([this, host, session, search, address, has_others, error] {
      const auto found = peers_.find(host);
      if (found == peers_.end()) return;
      Peer& same = found->second;
      if (same.session != session || same.search != search) return;
      if (address.empty()) {
        retry(host, same, error);
      } else {
        dial_resolved(host, same, address);
        if (has_others) move_on_if_silent(host, same);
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
  const actor::Attach* order = order_for(host);
  const bool is_direct = order == nullptr || order->via.empty();
  if (peer.dialling) drop(net::LinkPtr(peer.dialling));
  peer.dialling =
      net::Link::dial(loop_, is_direct ? address : host, order != nullptr ? order->token : token_,
                      link_handlers(), address);
  lines_[peer.dialling] = {host};
  const Duration silence = peer.their_session != 0 ? peer.silence : silence_;
  peer.dialling->send(actor::frame_of(
      actor::Greeting{peer.calls_us, host, static_cast<std::uint32_t>(poll_timeout(silence)),
                      peer.session, peer.their_session, peer.stream.take_ack()}));
}

// A firewall may drop the packets to one address of a name, and TCP tries for minutes.
void Peers::move_on_if_silent(const net::Address& host, Peer& peer) {
  later(host, patience_with_one_address, [this, host, link = peer.dialling](Peer& same) {
    if (same.dialling == link && same.links.empty() && !link->greeted()) search(host, same);
  });
}

void Peers::on_dial_failed(const net::LinkPtr& link, const net::Address& host, const Error& error) {
  Peer& peer = peers_.at(host);
  const Time now = Clock::now();
  const actor::Attach* order = order_for(host);
  const bool is_gone = error.kind() == Fault::refused && peer.their_session != 0 &&
                       (order == nullptr || order->via.empty());
  ++peer.candidate;
  peer.refused_since = is_gone && peer.links.empty()
                           ? std::optional(peer.refused_since.value_or(now))
                           : std::nullopt;
  // Once could be a worker that was just ending.
  const bool is_rejected = link->greeted() && !link->trusted() && peer.their_session == 0;
  if (error.kind() == Fault::protocol) {
    lose(host, text("the host {} cannot be used: {}", host, error.what()));
  } else if (is_rejected && ++peer.rejections == 2) {
    lose(host, text("the host {} has refused this job's token. Give both the same token, and use "
                    "the address that the host advertises",
                    host));
  } else if (now - peer.refused_since.value_or(now) > peer.silence / refusals_are_quicker_by) {
    lose(host, text("its host {} was lost: its agent has ended", host));
  } else if (peer.links.empty()) {
    retry(host, peer, error.what());
  }
}

void Peers::retry(const net::Address& host, Peer& peer, std::string error) {
  peer.last_error = std::move(error);
  const Duration pause = retry_pause * std::min<std::size_t>(peer.attempts, 20);
  later(host, pause, [this, host, search = peer.search](Peer& same) {
    if (same.search == search) dial(host, same);
  });
}

void Peers::give_up_in_time(const net::Address& host, Peer& peer) {
  if (peer.their_session != 0) return;
  if (!can_be_dialled(host)) {
    lose(host, text("the host {} listens nowhere, and has no link to this one", host));
  } else if (const Duration left = peer.patience_ends - Clock::now(); left > Duration()) {
    later(host, left, [this, host](Peer& same) { give_up_in_time(host, same); });
  } else {
    lose(host, text("the host {} cannot be reached ({}). Check that its worker runs, and that this "
                    "is the address that it advertises",
                    host, peer.last_error));
  }
}

}  // namespace roost::host
