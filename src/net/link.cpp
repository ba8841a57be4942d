#include "net/link.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::net {
namespace {

using namespace std::chrono_literals;

// A dialer waits long, because its peer may only be stopped. An acceptor may face a stranger.
constexpr Duration dialer_timeout = 10min;
constexpr Duration acceptor_timeout = 10s;

// A backstop: the layers above bound their traffic by credit.
constexpr std::size_t max_queued_frames = std::size_t{1} << 20;
constexpr std::size_t read_size = std::size_t{64} << 10;
constexpr int reads_per_turn = 16;  // So that one busy link cannot starve the others.
constexpr int reads_per_drain = 1024;

}  // namespace

LinkPtr Link::dial(EventLoop& loop, const Address& address, const Token& token,
                   LinkHandlers handlers) {
  auto link = std::make_shared<Link>(loop, Role::dialer, address, token, std::move(handlers));
  loop.post([link, address] {
    try {
      link->open(begin_connect(address), dialer_timeout);
    } catch (const Error& error) {
      link->break_with(error);
    }
  });
  return link;
}

LinkPtr Link::accept(EventLoop& loop, Fd socket, const Address& own, const Token& token,
                     LinkHandlers handlers) {
  auto link = std::make_shared<Link>(loop, Role::acceptor, own, token, std::move(handlers));
  link->open(std::move(socket), acceptor_timeout);
  return link;
}

Link::Link(EventLoop& loop, Role role, const Address& acceptor, const Token& token,
           LinkHandlers handlers)
    : loop_(loop),
      handlers_(std::move(handlers)),
      handshake_(role, token, acceptor, random_bytes(Handshake::nonce_size)) {}

void Link::open(Fd socket, Duration handshake_timeout) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  socket_ = std::move(socket);
  watch_.emplace(loop_, socket_).when_writable([self = shared_from_this()] {
    try {
      self->consume({});  // Sends the greeting.
    } catch (const Error& error) {
      self->break_with(error);
    }
    self->read_and_wait();
  });
  loop_.after(handshake_timeout, [weak = weak_from_this(), handshake_timeout] {
    const auto self = weak.lock();
    if (!self || self->trusted()) return;
    self->drain();  // This process may be the one that was held up.
    if (self->trusted()) return;
    self->break_with({Fault::timeout, text("the peer did not prove the job's token within {} s",
                                           in_seconds(handshake_timeout))});
  });
}

void Link::send(Frame frame) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  if (queue_.size() >= max_queued_frames) {
    loop_.post([self = shared_from_this()] {
      self->break_with({Fault::limit, "the peer has stopped reading its messages"});
    });
    ++next_sequence_;  // The peer must not take a later frame for this one.
    return;
  }
  queue_.push_back({frame_opening(next_sequence_, frame), std::move(frame.body)});
  ++next_sequence_;
  flush_locked();
}

void Link::close() {
  const std::scoped_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  queue_.clear();
  // Reaches the peer even if a forked child holds a copy of the descriptor.
  if (socket_) ::shutdown(socket_.get(), SHUT_RDWR);
  loop_.post([self = shared_from_this()] {
    const std::scoped_lock release(self->mutex_);
    self->watch_.reset();
    self->socket_ = Fd();
  });
}

void Link::drain() {
  for (int turn = 0; turn < reads_per_drain && read_some(); ++turn) {
  }
}

void Link::read_and_wait() {
  for (int turn = 0; turn < reads_per_turn && read_some(); ++turn) {
  }
  if (!closed_ && watch_) {
    watch_->when_readable([self = shared_from_this()] { self->read_and_wait(); });
  }
}

bool Link::read_some() {
  if (closed_ || !socket_) return false;
  try {
    std::array<std::byte, read_size> staging;  // NOLINT(*-member-init): recv fills it.
    std::span<std::byte> target = decoder_.body_window();
    const bool direct = target.size() >= staging.size();
    if (!direct) target = staging;

    const ssize_t result = ::recv(socket_.get(), target.data(), target.size(), 0);
    if (result == 0) throw Error(Fault::disconnected, "the peer closed the connection");
    if (result < 0 && errno == EAGAIN) return false;
    if (result < 0) throw Error(Fault::disconnected, system_error("read from the peer").what());
    const auto count = static_cast<std::size_t>(result);
    if (direct) {
      deliver(decoder_.body_filled(count));
    } else {
      consume({reinterpret_cast<const char*>(staging.data()), count});
    }
    return count == target.size();
  } catch (const Error& error) {
    break_with(error);
    return false;
  }
}

void Link::consume(std::string_view input) {
  if (!handshake_.done()) {
    handshake_.feed(input);
    // A new socket always has room for these few bytes.
    const std::string output = handshake_.take_output();
    if (!output.empty() && ::send(socket_.get(), output.data(), output.size(), MSG_NOSIGNAL) < 0) {
      throw Error(Fault::disconnected, system_error("greet the peer").what());
    }
    if (!handshake_.done()) return;
    const std::scoped_lock lock(mutex_);
    may_write_ = true;
    flush_locked();
  }
  while (!input.empty() && !closed_) deliver(decoder_.feed(input));
}

void Link::deliver(std::optional<Frame> frame) {
  if (frame) handlers_.on_frame(shared_from_this(), std::move(*frame));
}

void Link::flush_locked() {
  while (may_write_ && !queue_.empty()) {
    std::array<iovec, 64> pieces{};
    msghdr message{};
    message.msg_iov = pieces.data();
    std::size_t skip = front_sent_;
    const auto add = [&](void* data, std::size_t size) {
      const std::size_t skipped = std::min(skip, size);
      skip -= skipped;
      if (skipped == size) return;
      pieces[message.msg_iovlen++] = {static_cast<char*>(data) + skipped, size - skipped};
    };
    for (Outgoing& frame : queue_) {
      if (message.msg_iovlen + 2 > pieces.size()) break;
      add(frame.opening.data(), frame.opening.size());
      add(frame.body.data(), frame.body.size());
    }

    const ssize_t sent = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (sent >= 0) {
      consume_sent_locked(static_cast<std::size_t>(sent));
      continue;
    }
    may_write_ = false;
    if (errno != EAGAIN) {
      // The reading side reports this, after the peer's last frames.
      ::shutdown(socket_.get(), SHUT_RDWR);
      return;
    }
    loop_.post([self = shared_from_this()] {
      if (!self->watch_) return;
      self->watch_->when_writable([self] {
        const std::scoped_lock lock(self->mutex_);
        self->may_write_ = true;
        self->flush_locked();
      });
    });
  }
}

void Link::consume_sent_locked(std::size_t count) {
  front_sent_ += count;
  while (!queue_.empty()) {
    const std::size_t size = queue_.front().opening.size() + queue_.front().body.size();
    if (front_sent_ < size) break;
    front_sent_ -= size;
    queue_.pop_front();
  }
}

void Link::break_with(const Error& error) {
  if (closed_) return;
  close();
  if (handlers_.on_broken) handlers_.on_broken(shared_from_this(), error);
}

}  // namespace roost::net
