#include "rdma/conversation.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::rdma {

struct Conversation::Arrivals {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<Bytes> landings;  // One for each reply that is due.
  std::deque<Reply> replies;
  std::optional<Error> failure;

  // These three run on the loop's thread.
  Bytes place(std::string_view /*head*/, std::size_t size) {
    const std::scoped_lock lock(mutex);
    if (landings.empty() || landings.front().size() != size) {
      throw Error(Fault::protocol, "it sent a piece of the wrong size");
    }
    return landings.front();
  }

  void on_frame(const net::LinkPtr& /*link*/, const net::Frame& frame) {
    auto reply = net::decode<Reply>(frame.head);
    const std::scoped_lock lock(mutex);
    if (landings.empty() ||
        (reply.refusal == Refusal::none && frame.body.size() != landings.front().size())) {
      throw Error(Fault::protocol, "it sent what was not asked for");
    }
    landings.pop_front();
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

Conversation::Conversation(net::EventLoop& loop, const net::Address& owner, const net::Token& token)
    : arrivals_(std::make_shared<Arrivals>()),
      link_(net::Link::dial(loop, owner, token,
                            {.on_frame = std::bind_front(&Arrivals::on_frame, arrivals_),
                             .on_broken = std::bind_front(&Arrivals::on_broken, arrivals_),
                             .place = std::bind_front(&Arrivals::place, arrivals_)})) {}

void Conversation::ask(const Request& request, Bytes body, Bytes landing) {
  if (!std::holds_alternative<Unpin>(request)) {
    const std::scoped_lock lock(arrivals_->mutex);
    arrivals_->landings.push_back(std::move(landing));
    ++unanswered_;
  }
  link_->send({net::encode(request), std::move(body)});
}

Reply Conversation::next_reply(const Patience& patience) {
  std::unique_lock lock(arrivals_->mutex);
  const Time limit = std::min(patience.deadline, Clock::now() + patience.idle);
  arrivals_->changed.wait_until(lock, patience.stop, limit,
                                [&] { return !arrivals_->replies.empty() || arrivals_->failure; });
  if (arrivals_->replies.empty() || patience.stop.stop_requested()) {
    lock.unlock();
    check(patience);
    throw Error(Fault::timeout, text("no answer for {} s", in_seconds(patience.idle)));
  }
  Reply reply = std::move(arrivals_->replies.front());
  arrivals_->replies.pop_front();
  --unanswered_;
  throw_if_refused(reply.refusal, reply.trouble);
  return reply;
}

bool Conversation::is_over() const {
  const std::scoped_lock lock(arrivals_->mutex);
  return arrivals_->failure.has_value();
}

void Conversation::check(const Patience& patience) const {
  if (patience.stop.stop_requested()) throw Error(Fault::aborted, "it was aborted");
  const std::scoped_lock lock(arrivals_->mutex);
  if (const auto& failure = arrivals_->failure) throw Error(*failure);
  if (Clock::now() >= patience.deadline) throw Error(Fault::timeout, "the timeout has passed");
}

void Conversation::end() {
  link_->close_and_wait();
  const std::scoped_lock lock(arrivals_->mutex);
  arrivals_->landings.clear();
  if (!arrivals_->failure) arrivals_->failure = Error(Fault::aborted, "an earlier transfer failed");
}

void throw_if_refused(Refusal refusal, std::string_view trouble) {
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
      throw Error(Fault::failed, text("its owner {}", trouble));
  }
}

}  // namespace roost::rdma
