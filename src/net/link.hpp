#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "net/event_loop.hpp"
#include "net/frame.hpp"
#include "net/protocol/handshake.hpp"
#include "net/pump.hpp"
#include "net/ring.hpp"
#include "net/socket.hpp"

namespace roost::net {

class Link;
using LinkPtr = std::shared_ptr<Link>;

// The callbacks run on the reading thread, with none of the link's locks held. That is the loop's
// thread or, for a link with a pump, whichever thread is reading for the pump.
struct LinkHandlers {
  // Throwing an Error breaks the link.
  std::function<void(const LinkPtr&, Frame)> on_frame;
  // It is called once, and not at all after close().
  std::function<void(const LinkPtr&, const Error&)> on_broken;
  // It is called once the socket has connected, with the round trip that that took over TCP.
  std::function<void(Duration)> on_connected;
  // Takes over the reading of a dialled or accepted link once its peer is trusted.
  Pump* pump = nullptr;
  // Set this for a link that carries a steady flow of large bodies.
  bool bulk = false;
  // A dialled TCP link breaks if its data is not acknowledged for this long. 0 leaves that to TCP.
  Duration delivery_timeout{};
  // Lets bodies be read straight into their destination. Like on_frame, it may throw. Frames
  // from a ring pass it by, and so a link that has it must not be read by a Pump.
  Placer place;
};

// An authenticated connection that carries frames in order. No frame is sent or decoded before the
// peer has proved the token. It stays open, whoever holds it, until it breaks or is closed.
//
// A link over a unix socket that has a pump and is busy gets a Ring. Small frames for it then skip
// the socket while a thread polls for them. Their numbers restore the order of the two ways.
class Link final : public Pump::Source, public std::enable_shared_from_this<Link> {
 public:
  // Returns at once, and a failure to connect breaks the link later. If `via` is given, the link
  // connects there, as to a tunnel to `address`.
  static LinkPtr dial(EventLoop& loop, const Address& address, const Token& token,
                      LinkHandlers handlers, const Address& via = {});
  // The dialer must have meant the socket's own address, or one of `aliases`.
  static LinkPtr accept(EventLoop& loop, Fd socket, std::vector<Address> aliases,
                        const Token& token, LinkHandlers handlers);
  // Makes a link from one end of a socket pair. Nobody else can connect to that, so it needs no
  // handshake. Only such a link passes bodies as shared memory.
  static LinkPtr adopt(EventLoop& loop, Fd socket, LinkHandlers handlers, Pump* pump = nullptr);

  Link(EventLoop& loop, std::optional<Handshake> handshake, LinkHandlers handlers);

  // These may be called from any thread. send() writes from the calling thread and never blocks,
  // since it queues what the socket does not take. The body must not change until it has arrived or
  // the link is closed. A descriptor can be sent only over a unix socket.
  void send(Frame frame);
  bool all_sent();
  // Once this returns, the bodies that were given to send() may change.
  void copy_queued_bodies();
  // Drops the frames that are still queued.
  void close();
  // Once this returns, the memory that `place` has given is no longer written. It must not be
  // called from a handler.
  void close_and_wait();

  // These are for the reading thread. drain() delivers the frames that have arrived so far.
  void drain();
  bool read_socket() override;
  bool start_polling() override;
  bool poll() override;
  bool stop_polling() override;
  bool trusted() const { return !handshake_ || handshake_->done(); }
  bool greeted() const { return !handshake_ || handshake_->greeted(); }
  std::uint64_t bytes_received() const { return bytes_received_; }

 private:
  struct Outgoing {
    std::string opening;
    Bytes body;
    SharedFd descriptor;
  };

  bool read_ring();

  void open(Fd socket, Duration handshake_timeout);
  void greet_when_connected();
  void read_through(Pump& pump);
  void read_and_wait();
  void read_turn();
  // Returns true if more bytes may be waiting.
  bool read_some();
  void consume(std::string_view input);
  void deliver(std::optional<Frame> frame);
  void break_with(const Error& error);

  void queue_locked(Frame frame, Attachment attachment);
  void flush_locked();
  ssize_t write_some_locked();
  void consume_sent_locked(std::size_t count);
  void resume_when_writable();
  void resume();

  EventLoop& loop_;
  Pump* pump_ = nullptr;

  // Only the reading thread uses these.
  LinkHandlers handlers_;
  std::optional<Handshake> handshake_;
  FrameDecoder decoder_;
  std::uint64_t bytes_received_ = 0;
  std::optional<Ring> inbound_;
  int reads_before_ring_ = 8;
  std::mutex placing_;  // It is held during each read, if bodies are placed.

  std::mutex mutex_;
  // Readers need no lock for it, since it is closed on the loop's thread after the pump has let go.
  Fd socket_;
  // Only the loop's thread uses these two. With a pump, the watch exists only while the socket is
  // full.
  std::optional<Watch> watch_;
  std::optional<Timer> handshake_timer_;
  std::optional<Ring> outbound_;
  std::deque<Outgoing> queue_;
  std::size_t front_sent_ = 0;
  std::uint32_t next_sequence_ = 0;
  bool may_write_ = false;  // False before the handshake and while the socket is full.
  std::atomic<bool> closed_ = false;
};

}  // namespace roost::net
