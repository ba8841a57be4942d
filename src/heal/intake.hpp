#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "heal/shipment.hpp"
#include "net/listener.hpp"
#include "rdma/paths.hpp"

namespace roost::rdma {
class Channel;
}

namespace roost::heal {

// The learner's buffer overflowed. Nothing is broken, and another lesson may do.
struct FellBehind : Error {
  FellBehind() : Error(Fault::limit, "the updates came faster than they were replayed") {}
};

// One rank's side of the lesson that its replica takes. Two threads read from the donors, one the
// snapshot and one the updates, which are buffered until the trainer wants them.
class Intake {
 public:
  // On any thread, when the buffer has become half full.
  using OnCrowded = std::function<void()>;

  Intake(net::EventLoop& loop, const net::Address& address, net::Token token, OnCrowded on_crowded,
         rdma::Paths paths = rdma::Paths::usual());
  Intake(const Intake&) = delete;
  Intake& operator=(const Intake&) = delete;
  ~Intake();

  void start() { listener_.start(); }
  const net::Address& address() const { return listener_.address(); }

  // On the trainer's thread: the snapshot, and then each update. Null at the timeout, or if the
  // lesson is over. Throws if it has failed.
  std::optional<Shipment> next(std::uint64_t lesson, Duration timeout);
  // Any thread.
  void keep_only(const std::vector<std::uint64_t>& lessons);

 private:
  struct Arrival {
    Notice notice;
    Bytes head;
    net::LinkPtr link;
  };
  struct Session;
  using Readers = std::vector<std::unique_ptr<rdma::Channel>>;

  void on_frame(const net::LinkPtr& link, net::Frame frame);
  void on_broken(const net::LinkPtr& link, const Error& error);
  bool open_locked(std::uint64_t lesson);
  void close_locked();
  void reap();

  // On a session's own threads.
  void read_snapshot(Session& session);
  void read_updates(Session& session);
  std::vector<Arrival> await_stripes(Session& session, bool snapshot);
  Shipment fetch(const std::vector<Arrival>& stripes, Readers& readers,
                 const std::stop_token& stop);

  net::EventLoop& loop_;
  net::Token token_;
  OnCrowded on_crowded_;
  rdma::Paths paths_;
  net::Listener listener_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::uint64_t newest_lesson_ = 0;
  std::vector<std::uint64_t> current_;
  std::unique_ptr<Session> session_;
  std::vector<std::unique_ptr<Session>> closed_;  // Their threads are ending.
};

}  // namespace roost::heal
