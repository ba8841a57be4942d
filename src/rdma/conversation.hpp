#pragma once

#include <memory>
#include <stop_token>

#include "net/link.hpp"
#include "rdma/protocol.hpp"

namespace roost::rdma {

// How long a caller waits.
struct Patience {
  Duration idle = Duration::max() / 4;  // For the next piece.
  Time deadline = Time::max();
  std::stop_token stop;
};

// Requests to one Exporter, and their replies. For one thread at a time.
class Conversation {
 public:
  Conversation(net::EventLoop& loop, const net::Address& owner, const net::Token& token);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;
  ~Conversation() { end(); }

  // `body` goes with the request, and the reply's lands in `landing`.
  void ask(const Request& request, Bytes body = {}, Bytes landing = {});
  std::size_t unanswered() const { return unanswered_; }
  // Throws if it is a refusal.
  Reply next_reply(const Patience& patience);

  bool is_over() const;
  // Throws if the link has broken, or the caller waits no longer.
  void check(const Patience& patience) const;
  // After it, no memory that was given to ask() is touched.
  void end();

 private:
  struct Arrivals;

  std::shared_ptr<Arrivals> arrivals_;
  net::LinkPtr link_;
  std::size_t unanswered_ = 0;
};

void throw_if_refused(Refusal refusal, std::string_view trouble = {});

}  // namespace roost::rdma
