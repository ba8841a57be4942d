#include "net/link.hpp"

#include <poll.h>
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
constexpr Duration acceptor_timeout = 5s;

// This is only a last resort, since the layers above bound their traffic by credit.
constexpr std::size_t max_queued_frames = std::size_t{1} << 22;
constexpr std::size_t read_size = std::size_t{64} << 10;
// Bulk links read less at a time, since the body bytes that arrive with a head are copied once
// more.
constexpr std::size_t bulk_read_size = std::size_t{8} << 10;
constexpr int reads_per_turn = 16;  // This keeps one busy link from starving the others.
constexpr int reads_per_drain = 1024;

Handshake fresh_handshake(Role role, const Token& token, std::vector<Address> acceptor) {
  return {role, token, std::move(acceptor), random_bytes(Handshake::nonce_size)};
}

}  // namespace

LinkPtr Link::dial(EventLoop& loop, const Address& address, const Token& token,
                   LinkHandlers handlers, const Address& via) {
  auto link = std::make_shared<Link>(loop, fresh_handshake(Role::dialer, token, {address}),
                                     std::move(handlers));
  loop.post([link, target = via.empty() ? address : via] {
    try {
      link->open(begin_connect(target, link->handlers_.delivery_timeout), dialer_timeout);
    } catch (const Error& error) {
      link->break_with(error);
    }
  });
  return link;
}

LinkPtr Link::accept(EventLoop& loop, Fd socket, std::vector<Address> aliases, const Token& token,
                     LinkHandlers handlers) {
  aliases.push_back(bound_address(socket));
  auto link = std::make_shared<Link>(
      loop, fresh_handshake(Role::acceptor, token, std::move(aliases)), std::move(handlers));
  link->open(std::move(socket), acceptor_timeout);
  return link;
}

LinkPtr Link::adopt(EventLoop& loop, Fd socket, LinkHandlers handlers, Pump* pump) {
  auto link = std::make_shared<Link>(loop, std::nullopt, std::move(handlers));
  link->socket_ = std::move(socket);
  link->may_write_ = true;
  if (pump != nullptr) {
    link->read_through(*pump);
  } else {
    link->watch_.emplace(loop, link->socket_);
    loop.post([link] { link->read_and_wait(); });
  }
  return link;
}

Link::Link(EventLoop& loop, std::optional<Handshake> handshake, LinkHandlers handlers)
    : loop_(loop), handlers_(std::move(handlers)), handshake_(std::move(handshake)) {
  if (handlers_.bulk) decoder_.recycle_bodies();
  decoder_.place_bodies(handlers_.place);
  decoder_.on_gap([this] { read_ring(); });
}

void Link::open(Fd socket, Duration handshake_timeout) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  socket_ = std::move(socket);
  watch_.emplace(loop_, socket_);
  greet_when_connected();
  handshake_timer_.emplace(
      loop_, handshake_timeout, [self = shared_from_this(), handshake_timeout] {
        self->drain();  // The proof may be waiting, if it was this process that was held up.
        if (self->trusted()) return;
        self->break_with({Fault::timeout, text("the peer did not prove the job's token within {} s",
                                               in_seconds(handshake_timeout))});
      });
}

void Link::greet_when_connected() {
  watch_.value().when_writable([self = shared_from_this()] {
    // A watch can fire for the descriptor that had this number before.
    if (pollfd state{self->socket_.get(), POLLOUT, 0}; ::poll(&state, 1, 0) == 0) {
      self->greet_when_connected();
      return;
    }
    if (self->handlers_.on_connected) self->handlers_.on_connected(round_trip_of(self->socket_));
    try {
      self->consume({});  // Sends the greeting.
    } catch (const Error& error) {
      self->break_with(error);
    }
    self->read_and_wait();
  });
}

void Link::send(Frame frame) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  Attachment attachment = frame.descriptor ? Attachment::descriptor : Attachment::none;
  if (!handshake_ && !frame.descriptor && frame.body.file()) attachment = Attachment::body;
  const Ring::Written written = outbound_ && attachment == Attachment::none && queue_.empty()
                                    ? outbound_->write(next_sequence_, frame)
                                    : Ring::Written::no;
  if (written == Ring::Written::no) {
    queue_locked(std::move(frame), attachment);
    return;
  }
  ++next_sequence_;
  if (written == Ring::Written::unnoticed) queue_locked({}, Attachment::wake_up);
}

void Link::queue_locked(Frame frame, Attachment attachment) {
  if (queue_.size() >= max_queued_frames) {
    ::shutdown(socket_.get(), SHUT_RDWR);  // The reading side reports it.
    return;
  }
  std::string opening = frame_opening(next_sequence_, frame, attachment);
  if (attachment == Attachment::body) frame.descriptor = std::exchange(frame.body, {}).file();
  queue_.push_back({std::move(opening), std::move(frame.body), std::move(frame.descriptor)});
  ++next_sequence_;
  flush_locked();
}

bool Link::all_sent() {
  const std::scoped_lock lock(mutex_);
  return queue_.empty();
}

void Link::copy_queued_bodies() {
  const std::scoped_lock lock(mutex_);
  for (Outgoing& frame : queue_) frame.body = Bytes::copy_of(frame.body.chars());
}

void Link::close() {
  const std::scoped_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  queue_.clear();
  // A shutdown reaches the peer even if a forked child holds a copy of the descriptor.
  if (socket_) ::shutdown(socket_.get(), SHUT_RDWR);
  loop_.post([self = shared_from_this()] {
    if (self->pump_ != nullptr) self->pump_->remove(self->socket_);
    const std::scoped_lock release(self->mutex_);
    self->watch_.reset();
    self->handshake_timer_.reset();
    self->socket_ = Fd();
    self->outbound_.reset();
  });
}

void Link::close_and_wait() {
  close();
  const std::scoped_lock lock(placing_);
}

void Link::drain() {
  for (int turn = 0; turn < reads_per_drain && read_some(); ++turn) {
  }
  poll();
}

void Link::read_turn() {
  for (int turn = 0; turn < reads_per_turn && read_some(); ++turn) {
  }
}

void Link::read_through(Pump& pump) {
  pump_ = &pump;
  pump.add(socket_, shared_from_this());
}

bool Link::read_socket() {
  read_turn();
  poll();  // The ring's next frame may have been waiting for one of those.
  return decoder_.is_within_frame();
}

bool Link::start_polling() {
  const int reads_left = std::exchange(reads_before_ring_, std::max(reads_before_ring_ - 1, 0));
  if (reads_left == 1 && is_unix(socket_)) {
    try {
      auto [ring, file] = Ring::create();
      inbound_ = std::move(ring);
      const std::scoped_lock lock(mutex_);
      if (!closed_) queue_locked({.descriptor = std::move(file)}, Attachment::ring);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the socket alone will do.
    }
  }
  if (inbound_) inbound_->set_polling(true);
  return inbound_.has_value();
}

bool Link::poll() {
  if (!inbound_ || inbound_->is_empty()) return false;
  try {
    return read_ring();
  } catch (const Error& error) {
    break_with(error);
  } catch (const std::bad_alloc&) {
    break_with({Fault::limit, "this process is out of memory"});
  }
  return true;
}

bool Link::stop_polling() {
  inbound_.value().set_polling(false);
  return poll();
}

// It reads no more than the ring can hold, so that a busy writer starves no other link.
bool Link::read_ring() {
  int count = 0;
  for (; inbound_ && !closed_ && !decoder_.is_within_frame() && count < Ring::max_frames; ++count) {
    std::optional<Frame> frame = inbound_->read(decoder_.expected_sequence());
    if (!frame) break;
    decoder_.skip();
    handlers_.on_frame(shared_from_this(), std::move(*frame));
  }
  return count > 0;
}

void Link::read_and_wait() {
  read_turn();
  if (closed_ || !watch_) return;
  if (handlers_.pump != nullptr && trusted()) {
    watch_.reset();
    read_through(*handlers_.pump);
  } else {
    watch_->when_readable([self = shared_from_this()] { self->read_and_wait(); });
  }
}

bool Link::read_some() {
  const auto placing =
      handlers_.place ? std::unique_lock(placing_) : std::unique_lock<std::mutex>();
  if (closed_ || !socket_) return false;
  try {
    std::array<std::byte, read_size> staging;  // NOLINT(*-member-init): recv fills it.
    const std::size_t staged = handlers_.bulk ? bulk_read_size : read_size;
    std::span<std::byte> target = decoder_.body_window();
    const bool direct = target.size() >= staged;
    if (!direct) target = std::span(staging).first(staged);

    std::vector<Fd> descriptors;
    const ssize_t result = receive_with(socket_, target, descriptors);
    if (result < 0 && errno == EAGAIN) return false;
    if (const int cause = errno; result <= 0) {
      read_ring();  // What the peer has sent before its end still counts.
      errno = cause;
    }
    if (result == 0) throw Error(Fault::disconnected, "the peer closed the connection");
    if (result < 0) throw connection_error("read from the peer");
    const auto count = static_cast<std::size_t>(result);
    bytes_received_ += count;
    // A descriptor may arrive in the same read as the end of the handshake.
    for (Fd& descriptor : descriptors) decoder_.add_descriptor(std::move(descriptor));
    if (direct) {
      deliver(decoder_.body_filled(count));
    } else {
      consume({reinterpret_cast<const char*>(staging.data()), count});
    }
    // A read also stops early when it meets descriptors.
    return count == target.size() || !descriptors.empty();
  } catch (const Error& error) {
    break_with(error);
  } catch (const std::bad_alloc&) {
    break_with({Fault::limit, "this process is out of memory"});
  }
  return false;
}

void Link::consume(std::string_view input) {
  if (handshake_ && !handshake_->done()) {
    handshake_->feed(input);
    // A new socket always has room for these few bytes.
    const std::string output = handshake_->take_output();
    if (!output.empty() && ::send(socket_.get(), output.data(), output.size(), MSG_NOSIGNAL) < 0) {
      throw connection_error("greet the peer");
    }
    if (!handshake_->done()) return;
    handshake_timer_.reset();
    resume();
  }
  while (!input.empty() && !closed_) deliver(decoder_.feed(input));
}

void Link::deliver(std::optional<Frame> frame) {
  if (!frame || closed_ || decoder_.last_attachment() == Attachment::wake_up) return;
  if (decoder_.last_attachment() != Attachment::ring) {
    handlers_.on_frame(shared_from_this(), std::move(*frame));
  } else if (frame->descriptor) {
    try {
      Ring ring = Ring::open(*frame->descriptor);
      const std::scoped_lock lock(mutex_);
      outbound_ = std::move(ring);
    } catch (const Error& error) {
      if (error.kind() != Fault::system) throw;  // Without the memory, the socket will do.
    }
  }
}

void Link::break_with(const Error& error) {
  if (closed_) return;
  close();
  if (handlers_.on_broken) handlers_.on_broken(shared_from_this(), error);
}

void Link::flush_locked() {
  while (may_write_ && !queue_.empty()) {
    if (const ssize_t sent = write_some_locked(); sent >= 0) {
      consume_sent_locked(static_cast<std::size_t>(sent));
      continue;
    }
    may_write_ = false;
    if (errno == EAGAIN) {
      loop_.post([self = shared_from_this()] { self->resume_when_writable(); });
    } else if (errno == ETOOMANYREFS) {
      // The user has too many descriptors in flight, and no event tells when that ends.
      loop_.after(10ms, [self = shared_from_this()] { self->resume(); });
    } else {
      // The reading side reports this, after the peer's last frames.
      ::shutdown(socket_.get(), SHUT_RDWR);
    }
  }
}

ssize_t Link::write_some_locked() {
  std::array<iovec, 128> pieces;  // NOLINT(*-member-init): `add` fills it.
  std::size_t count = 0;
  std::size_t skip = front_sent_;
  const auto add = [&](void* data, std::size_t size) {
    const std::size_t skipped = std::min(skip, size);
    skip -= skipped;
    if (skipped < size) pieces[count++] = {static_cast<char*>(data) + skipped, size - skipped};
  };
  for (Outgoing& frame : queue_) {
    // A descriptor travels with the first byte of a write.
    if (count + 2 > pieces.size() || (frame.descriptor && count > 0)) break;
    add(frame.opening.data(), frame.opening.size());
    add(frame.body.data(), frame.body.size());
  }
  const SharedFd& attached = queue_.front().descriptor;
  const int descriptor = attached && front_sent_ == 0 ? attached->get() : -1;
  return send_with(socket_, {pieces.data(), count}, {&descriptor, descriptor < 0 ? 0U : 1U});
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

void Link::resume_when_writable() {
  if (closed_) return;
  try {
    if (!watch_) watch_.emplace(loop_, socket_);
  } catch (const Error&) {
    ::shutdown(socket_.get(), SHUT_RDWR);
    return;
  }
  watch_->when_writable([self = shared_from_this()] {
    // A watch would also wake the loop's thread at every arrival, which the pump is meant to avoid.
    if (self->pump_ != nullptr) self->watch_.reset();
    self->resume();
  });
}

void Link::resume() {
  const std::scoped_lock lock(mutex_);
  may_write_ = true;
  flush_locked();
}

}  // namespace roost::net
