#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <variant>

#include "quorum/member_client.hpp"
#include "replica/crew.hpp"

namespace roost::replica {

// How one rank has done a task.
struct Answer {
  bool done = true;
  std::uint64_t digest = 0;
  bool contested = false;
  quorum::Mark state;
  std::optional<std::string> failure;
};

// Makes a replica's ranks one member of the job: they follow one list of tasks, and the captain
// reports a task done once all have done it.
class Delegate {
 public:
  struct Settings {
    quorum::MemberId id;
    quorum::MemberClient::Locate locate;
    Duration patience{};
  };
  // On any thread, and before any task that follows from the change.
  using OnChange = quorum::MemberClient::OnChange;
  using Report = std::function<void(quorum::Member&, const std::vector<Answer>&)>;

  struct Unreachable {
    std::uint64_t epoch = 0;
    std::uint32_t seat = 0;
    std::string error;
  };
  struct Crowded {};
  struct WantsToLeave {};
  using Concern = std::variant<Unreachable, Crowded, WantsToLeave, quorum::Undelivered>;

  struct Seating {
    std::shared_ptr<const quorum::View> view;
    std::stop_token stop;  // Fires when the view ends or the member is dismissed.
  };

  Delegate(std::shared_ptr<Crew> crew, OnChange on_change);

  // Blocks until all ranks have called it, each with the profile of itself alone.
  void start(const Settings& settings, const net::Token& token, const quorum::Profile& profile);
  void stop();

  // On the trainer's thread. Every rank makes the same calls.
  quorum::Task next_task(Duration timeout);
  // The next task if it is a Reduce, which is given again later.
  std::optional<quorum::task::Reduce> peek_reduce();
  void finish(const Answer& answer, const Report& report);
  // Does nothing but on the captain.
  void update(const std::function<void(quorum::Member&)>& change);
  Crew& crew() { return *crew_; }

  // Any thread, on any rank.
  void raise(const Concern& concern);
  Seating seating();

 private:
  void on_standing(const quorum::Standing& standing);
  void on_notice(const std::string& notice);
  void on_pulse(std::uint32_t rank, Duration silence);
  void give_up(const quorum::Dismissal& dismissal);

  // A thread of its own, so that heartbeats never queue behind gradients.
  net::EventLoop loop_{"roost-member"};
  std::shared_ptr<Crew> crew_;
  OnChange on_change_;
  Duration patience_{};
  std::optional<quorum::MemberClient> client_;
  std::atomic<bool> has_client_ = false;
  std::atomic<bool> wants_to_leave_ = false;

  std::mutex mutex_;
  quorum::Standing standing_;
  std::stop_source stop_;
};

}  // namespace roost::replica
