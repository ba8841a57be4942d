#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <variant>

#include "quorum/driver/member_client.hpp"
#include "replica/rank_group.hpp"

namespace roost::replica {

// One rank's result of a task.
struct TaskResult {
  bool done = true;
  std::uint64_t digest = 0;
  bool digest_mismatch = false;
  quorum::CommitId state;
  std::optional<std::string> failure;
};

// Makes the ranks of a replica act as one member of the job.
//
// On rank 0 it runs the quorum::Member, passes each of its tasks on to the other ranks, and reports
// a task as done once all of them have done it. On every other rank it is a proxy for rank 0's.
class RankLeader {
 public:
  struct Settings {
    quorum::MemberId id;
    quorum::MemberClient::Locate locate;
    Duration timeout{};
  };
  // It runs on any thread, and before any task that follows from the change is handed out.
  using OnChange = quorum::MemberClient::OnChange;
  using OnResults = std::function<void(quorum::Member&, const std::vector<TaskResult>&)>;

  struct Unreachable {
    std::uint64_t epoch = 0;
    std::uint32_t voter_index = 0;
    std::string error;
  };
  struct Backlogged {};
  struct WantsToLeave {};
  using RankEvent = std::variant<Unreachable, Backlogged, WantsToLeave, quorum::TransferFailure>;

  struct CurrentView {
    std::shared_ptr<const quorum::View> view;
    std::stop_token stop;  // It is triggered when the view ends or the member is dismissed.
  };

  RankLeader(std::shared_ptr<RankGroup> group, OnChange on_change);

  // Blocks until all ranks have called it. Each passes a request with only its own addresses.
  void start(const Settings& settings, const net::Token& token,
             const quorum::JoinRequest& join_request);
  void stop();

  // These are for the trainer's thread, and every rank must make the same calls.
  quorum::Task next_task(Duration timeout);
  // Returns the next task if it is a Reduce, without consuming it.
  std::optional<quorum::task::Reduce> peek_reduce();
  void finish(const TaskResult& result, const OnResults& report);
  // Applies a change to the member. It does nothing on ranks other than 0.
  void update(const std::function<void(quorum::Member&)>& change);
  RankGroup& group() { return *group_; }

  // These may be called from any thread, and on any single rank.
  void report_event(const RankEvent& event);
  CurrentView current_view();

 private:
  void on_status(const quorum::MemberStatus& status);
  void on_notification(const std::string& notification);
  void on_heartbeat(std::uint32_t rank, Duration silence);
  void give_up(const quorum::Dismissal& dismissal);

  // The member has a thread of its own, so that heartbeats never queue behind gradients.
  net::EventLoop loop_{"roost-member"};
  std::shared_ptr<RankGroup> group_;
  OnChange on_change_;
  Duration timeout_{};
  std::optional<quorum::MemberClient> client_;
  std::atomic<bool> has_client_ = false;
  std::atomic<bool> wants_to_leave_ = false;

  std::mutex mutex_;
  quorum::MemberStatus status_;
  std::stop_source stop_;
};

}  // namespace roost::replica
