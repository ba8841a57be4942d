#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.hpp"
#include "net/event_loop.hpp"
#include "net/frame.hpp"
#include "net/handshake.hpp"
#include "net/socket.hpp"

namespace roost::net {

class Link;
using LinkPtr = std::shared_ptr<Link>;

// Both run on the loop's thread, with no lock held.
struct LinkHandlers {
  // Throwing an Error breaks the link.
  std::function<void(const LinkPtr&, Frame)> on_frame;
  // Once, unless close() came first.
  std::function<void(const LinkPtr&, const Error&)> on_broken;
};

// An authenticated connection that carries frames in order. No frame is sent or decoded before the
// peer has proved the token. It stays open, whoever holds it, until it breaks or is closed.
class Link : public std::enable_shared_from_this<Link> {
 public:
  // Returns at once; a failure to connect breaks the link.
  static LinkPtr dial(EventLoop& loop, const Address& address, const Token& token,
                      LinkHandlers handlers);
  static LinkPtr accept(EventLoop& loop, Fd socket, const Address& own, const Token& token,
                        LinkHandlers handlers);

  Link(EventLoop& loop, Role role, const Address& acceptor, const Token& token,
       LinkHandlers handlers);

  // Any thread. Writes from the calling thread and never blocks: what the socket does not take is
  // queued. The body must not change until it has arrived or the link is closed.
  void send(Frame frame);
  // Any thread. Drops what is queued.
  void close();

  // Loop thread. Hands over the frames that have arrived so far.
  void drain();
  bool trusted() const { return handshake_.done(); }

 private:
  void open(Fd socket, Duration handshake_timeout);
  void read_and_wait();
  // True if more may be waiting.
  bool read_some();
  void consume(std::string_view input);
  void deliver(std::optional<Frame> frame);
  void flush_locked();
  void consume_sent_locked(std::size_t count);
  void break_with(const Error& error);

  struct Outgoing {
    std::string opening;
    Bytes body;
  };

  // Loop thread only.
  EventLoop& loop_;
  LinkHandlers handlers_;
  Handshake handshake_;
  FrameDecoder decoder_;

  std::mutex mutex_;
  Fd socket_;  // Changed only by the loop's thread, which may read it without the lock.
  std::optional<Watch> watch_;
  std::deque<Outgoing> queue_;
  std::size_t front_sent_ = 0;
  std::uint32_t next_sequence_ = 0;
  bool may_write_ = false;  // False before the handshake and while the socket is full.
  std::atomic<bool> closed_ = false;
};

}  // namespace roost::net
