#pragma once

#include <functional>
#include <mutex>

#include "net/link.hpp"
#include "quorum/member.hpp"

namespace roost::quorum {

// The part of a member's state that work in progress has to react to.
struct MemberStatus {
  std::shared_ptr<const View> view;  // It is null for a learner.
  std::vector<std::uint64_t> transfers;
  bool expects_transfer = false;
  std::optional<Dismissal> dismissal;
};

// Connects a Member to the current lighthouse. Heartbeats come from the loop's thread, so a busy
// trainer does not stop them. The public functions may be called from any thread.
class MemberClient {
 public:
  // Returns the lighthouse's address, or an empty one while there is no lighthouse.
  using Locate = std::function<net::Address()>;
  // It runs under the lock, before any task that follows from the change is handed out.
  using OnChange = std::function<void(const MemberStatus&)>;

  MemberClient(net::EventLoop& loop, Locate locate, net::Token token, Member member,
               OnChange on_change);

  void start();
  // Returns task::Wait only at the timeout. It is for one thread at a time.
  Task await_task(Duration timeout);
  // Runs `change` under the lock, and sends the report that follows from it.
  void update(const std::function<void(Member&)>& change);

 private:
  void tick();
  void find_lighthouse();
  void publish_locked();

  net::EventLoop& loop_;
  Locate locate_;
  net::Token token_;
  OnChange on_change_;

  net::Pump pump_{loop_, std::chrono::milliseconds(1)};
  Doorbell changed_;

  std::mutex mutex_;
  net::Address lighthouse_;
  Time heard_;
  Duration redial_delay_{};
  Member member_;
  net::LinkPtr link_;
  MemberStatus status_;
};

}  // namespace roost::quorum
