#include "rdma/connection.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::rdma {

struct Connection::SharedState {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<Bytes> destinations;  // One for each reply that is due.
  std::deque<Reply> replies;
  std::optional<Error> failure;

  // These three run on the loop's thread.
  Bytes place(std::string_view /*head*/, std::size_t size) {
    const std::scoped_lock lock(mutex);
    if (destinations.empty() || destinations.front().size() != size) {
      throw Error(Fault::protocol, "it sent a piece of the wrong size");
    }
    return destinations.front();
  }

  void on_frame(const net::LinkPtr& /*link*/, const net::Frame& frame) {
    auto reply = net::decode<Reply>(frame.head);
    const std::scoped_lock lock(mutex);
    if (destinations.empty() ||
        (reply.refusal == Refusal::none && frame.body.size() != destinations.front().size())) {
      throw Error(Fault::protocol, "it sent what was not asked for");
    }
    destinations.pop_front();
    replies.push_back(std::move(reply));
    changed.notify_one();
  }

  void on_broken(const net::LinkPtr& link, const Error& error) {
    const std::scoped_lock lock(mutex);
    failure = error;
    if (error.kind() == Fault::refused) {
      failure = Error(error.kind(), "its process has ended, or cannot be reached from this host");
    } else if (link->greeted() && !link->trusted() && error.kind() == Fault::disconnected) {
      failure = Error(Fault::unauthorized, "its process has another token");
    } else if (error.kind() == Fault::disconnected) {  // A process's sockets do not close at once.
      failure = Error(error.kind(), text("its process has ended, or is cut off: {}", error.what()));
    }
    changed.notify_one();
  }
};

Connection::Connection(net::EventLoop& loop, const net::Address& owner, const net::Token& token)
    : shared_(std::make_shared<SharedState>()),
      link_(net::Link::dial(loop, owner, token,
                            {.on_frame = std::bind_front(&SharedState::on_frame, shared_),
                             .on_broken = std::bind_front(&SharedState::on_broken, shared_),
                             .place = std::bind_front(&SharedState::place, shared_)})) {}

void Connection::send(const Request& request, Bytes body, Bytes destination) {
  if (!std::holds_alternative<Unpin>(request)) {
    const std::scoped_lock lock(shared_->mutex);
    shared_->destinations.push_back(std::move(destination));
    ++unanswered_;
  }
  link_->send({net::encode(request), std::move(body)});
}

Reply Connection::next_reply(const WaitLimits& limits) {
  std::unique_lock lock(shared_->mutex);
  const Time limit = std::min(limits.deadline, Clock::now() + limits.idle);
  shared_->changed.wait_until(lock, limits.stop, limit,
                              [&] { return !shared_->replies.empty() || shared_->failure; });
  if (shared_->replies.empty() || limits.stop.stop_requested()) {
    lock.unlock();
    check(limits);
    throw Error(Fault::timeout, text("no answer for {} s", in_seconds(limits.idle)));
  }
  Reply reply = std::move(shared_->replies.front());
  shared_->replies.pop_front();
  --unanswered_;
  throw_if_refused(reply.refusal, reply.error);
  return reply;
}

bool Connection::is_closed() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->failure.has_value();
}

void Connection::check(const WaitLimits& limits) const {
  if (limits.stop.stop_requested()) throw Error(Fault::aborted, "it was aborted");
  const std::scoped_lock lock(shared_->mutex);
  if (const auto& failure = shared_->failure) throw Error(*failure);
  if (Clock::now() >= limits.deadline) throw Error(Fault::timeout, "the timeout has passed");
}

void Connection::end() {
  link_->close_and_wait();
  const std::scoped_lock lock(shared_->mutex);
  shared_->destinations.clear();
  if (!shared_->failure) shared_->failure = Error(Fault::aborted, "an earlier transfer failed");
}

void throw_if_refused(Refusal refusal, std::string_view error) {
  switch (refusal) {
    case Refusal::none:
      return;
    case Refusal::dropped:
      throw Error(Fault::failed, "it has been dropped");
    case Refusal::outside:
      throw Error(Fault::invalid_argument, "the range is outside it");
    case Refusal::read_only:
      throw Error(Fault::invalid_argument, "it is read-only");
    case Refusal::gpu_failed:
      throw Error(Fault::failed, text("its owner {}", error));
  }
}

}  // namespace roost::rdma
