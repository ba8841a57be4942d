#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "heal/payload.hpp"
#include "net/listener.hpp"
#include "rdma/paths.hpp"

namespace roost::rdma {
class Channel;
}

namespace roost::heal {

// The learner's buffer overflowed. Nothing is broken, and another transfer may succeed.
struct FellBehind : Error {
  FellBehind() : Error(Fault::limit, "the updates came faster than they were replayed") {}
};

// One rank's side of the state transfer in which its replica is the learner. One thread reads the
// snapshot from the donors, and another reads the updates, which are buffered until the trainer
// asks for them.
class Receiver {
 public:
  // It runs on any thread, when the buffer has become half full.
  using OnBacklogged = std::function<void()>;

  Receiver(net::EventLoop& loop, const net::Address& address, net::Token token,
           OnBacklogged on_backlogged, rdma::Paths paths = rdma::Paths::usual());
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver();

  void start() { listener_.start(); }
  const net::Address& address() const { return listener_.address(); }

  // Returns the snapshot, and then each update, to the trainer's thread. Returns null at the
  // timeout or if the transfer is over, and throws if the transfer has failed.
  std::optional<Payload> next(std::uint64_t transfer, Duration timeout);
  // Ends any transfer that is not in the list. It may be called from any thread.
  void keep_only(const std::vector<std::uint64_t>& transfers);

 private:
  struct Announcement {
    StripeReady ready;
    Bytes head;
    net::LinkPtr link;
  };
  struct Session;
  using Readers = std::vector<std::unique_ptr<rdma::Channel>>;

  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_broken(const net::LinkPtr& link, const Error& error);
  bool open_locked(std::uint64_t transfer);
  void close_locked();
  void reap();

  // These run on a session's own threads.
  void read_snapshot(Session& session);
  void read_updates(Session& session);
  std::vector<Announcement> await_stripes(Session& session, bool snapshot);
  Payload fetch(const std::vector<Announcement>& stripes, Readers& readers,
                const BufferPool& memory, const std::stop_token& stop);

  net::EventLoop& loop_;
  net::Token token_;
  OnBacklogged on_backlogged_;
  rdma::Paths paths_;
  net::Listener listener_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::uint64_t newest_transfer_ = 0;
  std::vector<std::uint64_t> current_;
  std::unique_ptr<Session> session_;
  std::vector<std::unique_ptr<Session>> closed_;  // Sessions whose threads are ending.
};

}  // namespace roost::heal
