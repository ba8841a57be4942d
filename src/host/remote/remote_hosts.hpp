#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/recent_map.hpp"
#include "host/remote/session.hpp"
#include "net/listener.hpp"

namespace roost::host {

// An agent's sessions with the agents of other hosts. It opens a session at the first packet for a
// host, and matches incoming links to their sessions. A session carries packets both ways, so only
// one of two hosts needs an address that the other can reach. Only the loop's thread may use it.
class RemoteHosts {
 public:
  struct Handlers {
    std::function<void(actor::Packet, Bytes)> on_packet;
    // It is never called from within attach() or send().
    std::function<void(const actor::HostDown&)> on_lost;
  };

  RemoteHosts(net::EventLoop& loop, net::Token token, const net::Address& own_name,
              Handlers handlers);

  // Listens at `address`, which has the form that a Listener takes, and returns the address to give
  // to others. It may block, so call it before the loop has other work.
  net::Address listen(const std::string& address);
  // Says goodbye to all hosts. Call it once the loop has stopped.
  void close(const std::string& cause);

  const net::Address& own_name() const { return directory_.own_name(); }
  bool is_own(const net::Address& name) const { return directory_.is_own(name); }

  void attach(const actor::Attach& order);
  void send(const net::Address& host, net::Frame frame);
  // Tells whether all that was sent has arrived. If not, it asks for the acknowledgements.
  bool confirm_delivery();

 private:
  Session* find(const net::Address& host) const;
  Session& open(const net::Address& host);
  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_broken(const net::LinkPtr& link, const Error& error);
  void on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting);
  net::Address session_name(const actor::Greeting& greeting) const;
  void on_lost(const actor::HostDown& down);

  net::EventLoop& loop_;
  Directory directory_;
  Handlers handlers_;
  std::optional<net::Listener> listener_;
  std::map<net::Address, std::shared_ptr<Session>> sessions_;
  std::map<net::LinkPtr, Session*> accepted_;  // The open links that have greeted.
  RecentMap<net::Address, bool> lost_{4096};
};

}  // namespace roost::host
