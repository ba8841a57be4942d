#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "net/listener.hpp"

namespace roost::replica {

// Connects the ranks of one replica to rank 0, the leader, which alone talks to the lighthouse.
//
// It carries two kinds of traffic. Messages belong to collective calls, which every rank must make
// in the same order from its trainer's thread, so only a few can be waiting at a time.
// Notifications are delivered at once, on the group's own thread.
class RankGroup {
 public:
  struct Handlers {
    std::function<void(const std::string&)> on_notification;
    std::function<void(std::uint32_t rank, const Error&)> on_lost;
    // It is called regularly, with the rank that has been silent for longest and for how long.
    std::function<void(std::uint32_t rank, Duration)> on_heartbeat;
  };

  // The leader listens at `address`, and the others dial it.
  RankGroup(std::uint32_t rank, std::uint32_t size, const net::Address& address,
            const net::Token& token);
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;
  ~RankGroup() { stop(); }

  std::uint32_t rank() const { return rank_; }
  std::uint32_t size() const { return size_; }
  bool is_leader() const { return rank_ == 0; }
  net::Address address() const { return listener_ ? listener_->address() : ""; }

  // Call this once, before sending anything.
  void start(Handlers handlers);
  void stop() { loop_.stop(); }

  // The leader sends to all other ranks. receive_broadcast() returns null at the timeout, and after
  // abort().
  void broadcast(const std::string& message);
  std::optional<std::string> receive_broadcast(Duration timeout);
  // The leader gets every rank's message, or nothing after abort(). The other ranks get nothing.
  std::vector<std::string> gather(std::string message);
  // Every rank gets every rank's message, or nothing after abort().
  std::vector<std::string> all_gather(std::string message);

  // Sends from the leader to all ranks, or from another rank to the leader. This and abort() may be
  // called from any thread.
  void notify(const std::string& notification);
  void abort();

 private:
  enum class Kind : std::uint8_t { heartbeat, message, notification };
  friend constexpr Kind last_value(Kind /*unused*/) { return Kind::notification; }
  struct Head {
    Kind kind = Kind::heartbeat;
    std::uint32_t from = 0;
  };
  struct Peer {
    net::LinkPtr link;
    std::deque<std::string> messages;
    std::uint32_t missed_heartbeats = 0;
  };

  net::LinkHandlers link_handlers();
  // Returns null at the timeout, or once the group is aborted.
  std::optional<std::string> receive(std::size_t from, Duration timeout);
  void send(Kind kind, const std::string& body);
  void on_frame(const net::LinkPtr& link, const net::Frame& frame);
  void on_broken(const net::LinkPtr& link, const Error& error);
  void heartbeat();

  net::EventLoop loop_{"roost-ranks"};
  net::Pump pump_{loop_, std::chrono::milliseconds(1)};
  Doorbell changed_;
  std::uint32_t rank_;
  std::uint32_t size_;
  net::Address leader_address_;
  net::Token token_;
  std::optional<net::Listener> listener_;
  Handlers handlers_;

  std::mutex mutex_;
  std::vector<Peer> peers_;  // By rank. On the other ranks it holds only the leader.
  bool aborted_ = false;
};

}  // namespace roost::replica
