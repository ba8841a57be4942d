#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>

#include "net/link.hpp"
#include "quorum/member.hpp"
#include "quorum/view_store.hpp"

namespace roost::quorum {

// Connects a Member to whichever lighthouse the view store names. Heartbeats come from the loop's
// thread, so a busy trainer does not stop them. The public functions may be called from any thread.
class MemberClient {
 public:
  struct Assignment {
    Task task;
    std::uint64_t epoch = 0;
    std::stop_token stop;  // Fires when the epoch ends or the member is dismissed.
    std::optional<Mark> state;
  };

  MemberClient(net::EventLoop& loop, ViewStore store, net::Token token, Member member);

  // Waits while `pointless` holds and the member's task is to wait, or until the timeout.
  Assignment await_task(Duration timeout, const std::function<bool(const Member&)>& pointless);
  // Runs `change` under the lock, and sends what follows from it.
  void update(const std::function<void(Member&)>& change);

 private:
  void tick();
  void find_lighthouse();
  void settle_locked();

  net::EventLoop& loop_;
  ViewStore store_;
  net::Token token_;

  // Loop thread only.
  net::Address lighthouse_;
  Time heard_;
  Duration redial_delay_{};

  std::mutex mutex_;
  std::condition_variable changed_;
  Member member_;
  net::LinkPtr link_;
  std::stop_source stop_;
  std::uint64_t stop_epoch_ = 0;
};

}  // namespace roost::quorum
