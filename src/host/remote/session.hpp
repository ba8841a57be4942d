#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "host/remote/dialer.hpp"
#include "net/protocol/reliable_stream.hpp"

namespace roost::host {

// A reliable, ordered stream of packets between this agent and one other. It outlasts its links,
// and either side may dial them. Only the loop's thread may use it.
//
// Each link begins with a Greeting in both directions, which names the two sides' session ids and
// how many packets each has received. Each side then sends again what is not yet confirmed. The
// session ends when the other host says goodbye, is silent for too long, or turns out to have
// another session id because it has restarted or given this one up.
class Session {
 public:
  struct Handlers {
    std::function<void(actor::Packet, Bytes)> on_packet;
    std::function<void(const net::LinkPtr&)> on_link_closed;
    // The session has ended and does nothing more. It must not be destroyed during this call.
    std::function<void(const actor::HostDown&)> on_lost;
  };

  Session(net::EventLoop& loop, const Directory& directory, net::Address host, Handlers handlers);

  // Dials the host. The session is lost unless it has a link within `timeout`.
  void connect(Duration timeout);
  void extend_connect_timeout(Duration timeout);
  // Answers the greeting on a link that the other host has dialled. The caller must pass that
  // link's further events to on_frame() and on_broken().
  void accept(const net::LinkPtr& link, const actor::Greeting& greeting);
  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_broken(const net::LinkPtr& link, const Error& error);

  void send(net::Frame frame);
  // Tells whether all that was sent has arrived. If not, it asks for an acknowledgement.
  bool confirm_delivery();
  void say_goodbye(const std::string& cause);

  std::uint64_t id() const { return id_; }
  // The name by which the other host knows this one.
  const net::Address& own_name() const { return own_name_; }
  // Tells whether the greeting comes from another session than the one at the other end.
  bool conflicts_with(const actor::Greeting& greeting) const {
    return is_established() && remote_id_ != greeting.session;
  }
  // Ends the session, because the other host no longer knows it.
  void end_as_forgotten();

 private:
  struct Connection {
    net::LinkPtr link;
    std::optional<std::uint64_t> next;  // The number of its next packet, once that is known.
  };

  bool is_established() const { return remote_id_ != 0; }
  net::Link& newest_link() const { return *connections_.back().link; }
  Dialer::Handlers dialer_handlers();
  void greet(net::Link& link);
  void on_answer(const net::LinkPtr& link, const actor::Packet& packet);
  void use(const net::LinkPtr& link, const actor::Greeting& greeting);
  void resend();
  void send_heartbeat(net::Link& link, bool wants_answer = false);
  void check_connected();
  void check_silence();
  void drop(net::LinkPtr link);
  void end(const actor::HostDown& down);

  net::EventLoop& loop_;
  const Directory& directory_;
  net::Address host_;
  net::Address own_name_;
  Handlers handlers_;

  std::uint64_t id_;
  std::uint64_t remote_id_ = 0;  // It is 0 until the first greeting has arrived.
  net::ReliableStream stream_;
  Dialer dialer_;
  // Packets are sent on the last. There are two if both sides dialled at once, or one seemed dead.
  std::vector<Connection> connections_;

  // It runs check_connected() until the session is established, and check_silence() from then on.
  std::optional<net::Timer> timer_;
  Time connect_deadline_;
  Duration silence_timeout_{};
  std::uint64_t bytes_heard_ = 0;
  int silent_checks_ = 0;
};

}  // namespace roost::host
