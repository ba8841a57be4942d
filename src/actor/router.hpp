#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "actor/host_protocol.hpp"
#include "actor/peer_protocol.hpp"
#include "base/recent_map.hpp"
#include "net/listener.hpp"

namespace roost::actor {

// Gets messages to other procs: asks their host agents where they are, links to them directly, and
// reports their ends. The public functions may be called from any thread.
class Router {
 public:
  // These run on the loop's thread, with no lock held.
  struct Handlers {
    std::function<void(const ProcRef& from, const PeerMessage&, Bytes body)> on_message;
    // Comes after what the proc sent on its established links, and again whenever the proc is
    // addressed later.
    std::function<void(const ProcDown&)> on_down;
    std::function<void(const net::Address& host)> on_host_lost;
  };

  Router(net::EventLoop& loop, net::Token token, ProcRef self, Handlers handlers);

  void start();
  void send(const ProcRef& to, const PeerMessage& message, Bytes body = {});
  void tell_host(const net::Address& host, const ToHost& message);

 private:
  struct Route {
    ProcRef proc;
    // Sends use the first. There are two if both ends dialled at once.
    std::vector<net::LinkPtr> links;
    std::vector<net::Frame> backlog;  // Until there is a link; bounded by the senders' credit.
  };

  // Null if the proc is known to be gone.
  Route* route_locked(const ProcRef& proc);
  void attach_locked(Route& route, const net::LinkPtr& link);
  void tell_host_locked(const net::Address& host, const ToHost& message);
  net::LinkHandlers peer_handlers();

  void on_peer_frame(const net::LinkPtr& link, net::Frame frame);
  void on_peer_broken(const net::LinkPtr& link, const Error& error);
  void on_up(const ProcUp& up);
  void on_down(const ProcDown& down);
  void on_host_broken(const net::Address& host, const Error& error);

  net::EventLoop& loop_;
  net::Token token_;
  ProcRef self_;
  Handlers handlers_;
  net::Listener listener_;

  std::mutex mutex_;
  std::map<net::Address, net::LinkPtr> hosts_;
  std::map<ProcId, Route> routes_;
  std::map<net::LinkPtr, ProcRef> peers_;
  RecentMap<ProcId, ProcDown> gone_{4096};
};

}  // namespace roost::actor
