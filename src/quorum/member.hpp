#pragma once

#include <memory>
#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "base/clock.hpp"
#include "collective/attempt.hpp"
#include "quorum/messages.hpp"

namespace roost::quorum {

using collective::Attempt;

// What a member wants its trainer to do, and the call that reports it done.
namespace task {

struct Wait {};

struct Heal {  // healed() or unreachable()
  std::uint64_t epoch = 0;
  Mark state;
  Donor donor;
};

struct Offer {};  // offered()

struct Compute {  // computed()
  std::uint32_t share = 0;
};

struct Reduce {  // reduced() or unreachable()
  Attempt attempt;
  std::uint32_t rank = 0;
  std::shared_ptr<const View> view;
};

struct Apply {  // applied()
  Mark state;
  Attempt attempt;
  std::vector<std::uint32_t> replicas;  // Whose shares are in the sum.
  bool leader = false;
};

}  // namespace task

using Task = std::variant<task::Wait, task::Heal, task::Offer, task::Compute, task::Reduce,
                          task::Apply, Dismissal>;

// One replica's side of the protocol. No I/O, no clock and no locking.
class Member {
 public:
  // It gives up after `patience` without a word from any lighthouse.
  Member(MemberId id, Profile profile, Duration patience, Time now);

  void on_directive(const Directive& directive, Time now);
  void tick(Time now);
  // For a new connection, on which nothing has been said yet.
  void report_soon() { report_due_ = true; }
  std::optional<Report> take_report(Time now);

  // The same until it is reported done or the lighthouse speaks.
  Task next_task() const;

  // Work for an epoch that has passed is ignored.
  void healed(std::uint64_t epoch);
  void offered(rdma::Handle snapshot);
  void computed(std::uint32_t share);
  void reduced(const Attempt& attempt);
  void unreachable(std::uint64_t epoch, const MemberId& peer, std::string error);
  void applied();
  void leave();

  std::uint64_t epoch() const { return report_.epoch; }
  const std::shared_ptr<const View>& view() const { return view_; }
  const std::optional<Mark>& state() const { return report_.state; }
  bool dismissed() const { return dismissal_.has_value(); }
  Duration heartbeat() const { return heartbeat_; }

 private:
  void follow(const Orders& orders);
  void commit(const Mark& state);
  void adopt(std::shared_ptr<const View> view);
  void plan_step();

  Report report_;
  bool report_due_ = true;
  Time last_report_;

  Duration patience_;
  Duration heartbeat_ = std::chrono::milliseconds(100);
  Time last_tick_;
  Time heard_;
  std::uint64_t newest_directive_ = 0;  // Its sequence, within report_.term.

  std::shared_ptr<const View> view_;
  std::size_t seat_ = 0;
  std::set<std::uint32_t> computed_;  // Of the step after report_.state.
  std::set<std::uint32_t> to_compute_;
  std::optional<Donor> donor_;
  // report_.state counts this commit already: a member that has it can always apply it.
  std::optional<task::Apply> to_apply_;
  std::optional<Dismissal> dismissal_;
};

}  // namespace roost::quorum
