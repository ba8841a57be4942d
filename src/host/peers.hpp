#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "actor/packets.hpp"
#include "base/recent_map.hpp"
#include "net/listener.hpp"

namespace roost::host {

// An agent's links to the agents of other hosts. A link serves both ways, so only one of two hosts
// needs an address that the other can reach. Loop thread.
class Peers {
 public:
  struct Handlers {
    std::function<void(actor::Packet, Bytes)> on_packet;
    // Never from within another function of this class.
    std::function<void(const actor::HostDown&)> on_lost;
  };

  Peers(net::EventLoop& loop, net::Token token, net::Address own_name, Handlers handlers);

  // `address` is `BIND` or `ADVERTISED@BIND`. Call it before the loop is busy: it may block.
  void listen(const std::string& address);
  void close();

  // What the others call this host. One that listens on every interface learns that from them.
  const net::Address& own_name() const { return own_name_; }
  bool is_own(const net::Address& name) const { return own_names_.contains(name); }

  void attach(const actor::Attach& order);
  void send(const net::Address& host, net::Frame frame);

 private:
  struct Peer {
    std::uint64_t serial = 0;
    net::Token token;
    // Sends use the first. There are two if both ends dialled at once.
    std::vector<net::LinkPtr> links;
    std::vector<net::Frame> backlog;  // Until there is a link; bounded by the senders' credit.
    net::LinkPtr dialling;
    std::size_t attempts = 0;
    int refusals = 0;
    Time patience_ends;
    std::string last_error = "it did not answer";
    Duration silence{};
    std::uint64_t bytes_heard = 0;
    int silent_checks = 0;
  };

  Peer& peer_for(const net::Address& host, const net::Token& token, Duration patience);
  // Runs the task later, unless the peer has been lost or replaced by then.
  void later(const net::Address& host, Duration delay, std::function<void(Peer&)> task);
  void dial(const net::Address& host, Peer& peer);
  void dial_resolved(const net::Address& host, Peer& peer, const net::Address& address);
  void retry(const net::Address& host, Peer& peer, std::string error);
  void give_up_in_time(const net::Address& host, Peer& peer);
  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting);
  void on_broken(const net::LinkPtr& link, const Error& error);
  void check_life(const net::Address& host, Peer& peer);
  void lose(net::Address host, const std::string& cause);
  net::LinkHandlers link_handlers();

  net::EventLoop& loop_;
  net::Token token_;
  net::Address own_name_;
  std::set<net::Address> own_names_;
  Handlers handlers_;
  Duration silence_ = std::chrono::seconds(30);  // As the last to attach has chosen.
  std::optional<net::Listener> listener_;
  std::map<net::Address, Peer> peers_;
  std::map<net::LinkPtr, net::Address> names_;  // Of the links that have been greeted, or dialled.
  RecentMap<net::Address, bool> lost_{4096};
  std::uint64_t last_serial_ = 0;
};

}  // namespace roost::host
