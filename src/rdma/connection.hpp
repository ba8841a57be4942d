#pragma once

#include <memory>
#include <stop_token>

#include "net/link.hpp"
#include "rdma/protocol.hpp"

namespace roost::rdma {

// How long a caller waits, and how it is aborted.
struct WaitLimits {
  Duration idle = Duration::max() / 4;  // For the next piece.
  Time deadline = Time::max();
  std::stop_token stop;
};

// Sends requests to one Exporter and receives its replies. One thread may use it at a time.
class Connection {
 public:
  Connection(net::EventLoop& loop, const net::Address& owner, const net::Token& token);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { end(); }

  // `body` goes with the request, and the reply's body is written to `destination`.
  void send(const Request& request, Bytes body = {}, Bytes destination = {});
  std::size_t unanswered() const { return unanswered_; }
  // Throws if the reply is a refusal.
  Reply next_reply(const WaitLimits& limits);

  bool is_closed() const;
  // Throws if the link has broken, or the caller's limits are reached.
  void check(const WaitLimits& limits) const;
  // After this, no memory that was given to send() is touched.
  void end();

 private:
  struct SharedState;

  std::shared_ptr<SharedState> shared_;
  net::LinkPtr link_;
  std::size_t unanswered_ = 0;
};

void throw_if_refused(Refusal refusal, std::string_view error = {});

}  // namespace roost::rdma
