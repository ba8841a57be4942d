#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>

#include "host/remote/directory.hpp"
#include "net/link.hpp"

namespace roost::host {

// The news that an agent which had been reached is gone.
actor::HostDown lost_host(const net::Address& host, const std::string& reason);

// Gets a link to one other host. It resolves the host's name, tries its addresses in rotation, and
// retries with a growing pause. It has at most one link under way. Only the loop's thread may use
// it.
class Dialer {
 public:
  struct Handlers {
    net::LinkHandlers link;
    // A new link is under way, and the greeting can be queued on it.
    std::function<void(net::Link&)> on_dialled;
    // Tells whether the session has some other link, in which case a failure needs no retry.
    std::function<bool()> has_link;
  };

  Dialer(net::EventLoop& loop, const Directory& directory, net::Address host, Handlers handlers);
  Dialer(const Dialer&) = delete;
  Dialer& operator=(const Dialer&) = delete;
  ~Dialer() { stop(); }

  // It is false for a host that listens nowhere, and can only dial this one.
  bool can_dial() const;
  // Begins a new series of attempts, which replaces any earlier one.
  void start();
  // Begins no further attempt. A link that is under way stays open, since it may still be answered.
  void stop();
  // Stops, and closes the link that is under way.
  void close();

  bool owns(const net::LinkPtr& link) const { return link == link_; }
  // Hands over the link, once the other host has answered on it.
  void release() { link_ = nullptr; }
  // Handles the failure of the link that was under way. Returns the cause if the host has to be
  // given up. `silence_timeout` is the session's, or null if that has never had a link.
  std::optional<actor::HostDown> on_failed(const Error& error,
                                           std::optional<Duration> silence_timeout);
  const std::string& last_error() const { return last_error_; }

 private:
  struct Resolution {
    std::vector<net::Address> addresses;
    std::string error;  // Why there are none.
  };

  void attempt();
  void dial(const Resolution& resolution);
  void retry(std::string error);

  net::EventLoop& loop_;
  const Directory& directory_;
  net::Address host_;
  Handlers handlers_;

  net::LinkPtr link_;
  std::stop_source series_;  // Its stop discards the look-ups that are still running.
  std::optional<net::Timer> retry_timer_;
  std::optional<net::Timer> address_timer_;
  std::size_t attempts_ = 0;  // Counts within the series.
  std::size_t next_address_ = 0;
  int rejections_ = 0;
  std::optional<Time> refused_since_;
  std::string last_error_ = "it did not answer";
};

}  // namespace roost::host
