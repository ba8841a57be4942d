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
#include "net/protocol/reliable_stream.hpp"

namespace roost::host {

// An agent's sessions with the agents of other hosts. A session serves both ways, so only one of
// two hosts needs an address that the other can reach. It outlasts its links, and ends when the
// other host says farewell, is silent for too long, or no longer knows of it. Loop thread.
class Peers {
 public:
  struct Handlers {
    std::function<void(actor::Packet, Bytes)> on_packet;
    // Never from within attach() or send().
    std::function<void(const actor::HostDown&)> on_lost;
  };

  Peers(net::EventLoop& loop, net::Token token, net::Address own_name, Handlers handlers);

  // `address` is as for a Listener. Call it before the loop is busy: it may block.
  // Returns the address to give to others.
  net::Address listen(const std::string& address);
  // Once the loop has stopped.
  void close(const std::string& cause);

  // What the others call this host. One that listens on every interface learns that from them.
  const net::Address& own_name() const { return own_name_; }
  bool is_own(const net::Address& name) const { return own_names_.contains(name); }

  void attach(const actor::Attach& order);
  void send(const net::Address& host, net::Frame frame);
  // Whether all that was sent in a session has arrived. If not, it asks for the acks.
  bool confirm_delivery();

 private:
  struct Peer {
    std::uint64_t session = 0;
    std::uint64_t their_session = 0;  // 0 until the first greeting.
    net::Address calls_us;
    net::ReliableStream stream;
    // Sends use the last. There are two if both ends dialled at once, or one seemed dead.
    std::vector<net::LinkPtr> links;
    Duration silence{};
    std::uint64_t bytes_heard = 0;
    int silent_checks = 0;

    net::LinkPtr dialling;
    std::uint64_t search = 0;  // Counts the times that dialling began. Only the last goes on.
    std::size_t attempts = 0;
    std::size_t candidate = 0;  // Which of its name's addresses to dial.
    int rejections = 0;
    Time patience_ends;  // For the first link.
    std::optional<Time> refused_since;
    std::string last_error = "it did not answer";
  };

  // A link that was dialled, or has been greeted.
  struct Line {
    net::Address host;
    std::optional<std::uint64_t> next;  // The number of its next frame, once it carries any.
  };

  // peers.cpp
  Peer& open_session(const net::Address& host);
  // Runs the task later, unless the session has ended by then.
  void later(const net::Address& host, Duration delay, std::function<void(Peer&)> task);
  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting);
  void on_answer(const net::LinkPtr& link, const net::Address& host, const actor::Greeting& answer);
  void use(const net::LinkPtr& link, const net::Address& host, const actor::Greeting& greeting);
  void on_broken(const net::LinkPtr& link, const Error& error);
  void check_life(const net::Address& host, Peer& peer);
  void drop(const net::LinkPtr& link);
  void lose(net::Address host, const std::string& cause);
  net::LinkHandlers link_handlers();

  // peers_dialling.cpp
  Peer& peer_for(const net::Address& host, Duration patience);
  const actor::Attach* order_for(const net::Address& host) const;
  void search(const net::Address& host, Peer& peer);
  void dial(const net::Address& host, Peer& peer);
  void dial_resolved(const net::Address& host, Peer& peer, const net::Address& address);
  void move_on_if_silent(const net::Address& host, Peer& peer);
  void on_dial_failed(const net::LinkPtr& link, const net::Address& host, const Error& error);
  void retry(const net::Address& host, Peer& peer, std::string error);
  void give_up_in_time(const net::Address& host, Peer& peer);

  net::EventLoop& loop_;
  net::Token token_;
  net::Address own_name_;
  std::set<net::Address> own_names_;
  Handlers handlers_;
  Duration silence_ = std::chrono::seconds(30);  // As the last to attach has chosen.
  std::optional<net::Listener> listener_;
  std::map<net::Address, Peer> peers_;
  std::map<net::LinkPtr, Line> lines_;
  std::map<net::Address, actor::Attach> attached_;
  RecentMap<net::Address, bool> lost_{4096};
};

}  // namespace roost::host
