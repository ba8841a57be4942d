// The lighthouse's work in a step, for 100 to 10,000 members. The members are the shipping state
// machines without sockets. Only the lighthouse is timed: from each report's bytes to each
// directive's, with one heartbeat in every step.

#include "quorum/lighthouse.hpp"

#include <algorithm>
#include <iostream>
#include <vector>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"
#include "quorum/member.hpp"

namespace roost::bench {
namespace {

using namespace quorum;

class Job {
 public:
  explicit Job(std::uint32_t size) : lighthouse_({.start_replicas = size}, {}, now_) {
    lighthouse_.take_effects(now_);
    lighthouse_.on_stored(true, now_);
    const JoinRequest join_request{
        .ranks = {{1, "tcp://10.0.0.1:40000", "a boot id/a namespace", ""}},
        .heal_addresses = {"tcp://10.0.0.1:40001"},
        .config = {.shares = size}};
    members_.reserve(size);
    for (std::uint32_t replica = 0; replica < size; ++replica) {
      members_.emplace_back(MemberId{replica, 1}, join_request, std::chrono::hours(1), now_);
    }
    started_.resize(size);
    step();
  }

  // The lighthouse's time.
  Duration step() {
    spent_ = {};
    const std::uint64_t before = round();
    timed([&] { lighthouse_.tick(now_); });
    while (round() == before) exchange();
    return spent_;
  }

  Duration step_without_the_last() {
    lighthouse_.on_death({static_cast<std::uint32_t>(members_.size() - 1), 1}, now_);
    members_.pop_back();
    return step();
  }

  std::size_t view_size() const { return net::encode(*members_.front().view()).size(); }

 private:
  std::uint64_t round() const { return members_.front().state().value_or(CommitId{}).round; }

  template <typename Work>
  void timed(const Work& work) {
    const Time start = Clock::now();
    work();
    spent_ += Clock::now() - start;
  }

  void exchange() {
    std::vector<std::string> reports;
    for (std::size_t replica = 0; replica < members_.size(); ++replica) {
      while (work(replica)) {
      }
      if (auto report = members_[replica].take_report(now_))
        reports.push_back(net::encode(*report));
    }
    Lighthouse::Effects effects;
    timed([&] {
      for (const std::string& report : reports) {
        lighthouse_.on_report(net::decode<Report>(report), now_);
      }
      effects = lighthouse_.take_effects(now_);
      for (const auto& [member, directive] : effects.directives) {
        // A view is the same for all, and its size is shown apart.
        if (!directive.status || !directive.status->view) sent_ += net::encode(directive).size();
      }
      if (effects.store) lighthouse_.on_stored(true, now_);
    });
    for (const auto& [member, directive] : effects.directives) {
      if (member.replica < members_.size()) members_[member.replica].on_directive(directive, now_);
    }
  }

  // False once the member waits.
  bool work(std::size_t replica) {
    Member& member = members_[replica];
    const Task next = member.take_task();
    std::visit(Overloaded{[&](const task::Bootstrap&) { member.bootstrapped(); },
                          [&](const task::SendSnapshot& send_snapshot) {
                            member.snapshot_sent(send_snapshot.transfers);
                          },
                          [&](const task::Receive& follow) {
                            member.received(follow.transfer.id, members_.front().state().value());
                          },
                          [&](const task::Restore&) { member.restored(); },
                          [&](const task::Proceed&) {
                            started_[replica] ? member.begin({}) : member.enter(true);
                            started_[replica] = true;
                          },
                          [&](const task::Compute& share) { member.computed(share.share, true); },
                          [&](const task::HashWeights&) { member.weights_hashed(); },
                          [&](const task::Reduce& sum) { member.reduced(sum.attempt, 0, false); },
                          [&](const task::Apply&) {
                            member.applied();
                            member.enter(true);
                          },
                          [](const task::Wait&) {},
                          [](const auto&) { throw Error(Fault::aborted, "a member is out"); }},
               next);
    return !std::holds_alternative<task::Wait>(next);
  }

  Time now_;
  Lighthouse lighthouse_;
  std::vector<Member> members_;
  std::vector<bool> started_;
  Duration spent_{};
  std::size_t sent_ = 0;
};

void measure(std::uint32_t size) {
  Job job(size);
  std::vector<Duration> steps(201);
  std::ranges::generate(steps, [&] { return job.step(); });
  std::ranges::sort(steps);
  const double step = in_seconds(steps[steps.size() / 2]);
  const double with_loss = in_seconds(job.step_without_the_last());
  const auto quartile = [&](std::size_t n) {
    return in_seconds(steps[steps.size() * n / 4]) * 1e3;
  };
  std::cout << text("| {} | {:.3f} ms ({:.3f} to {:.3f}) | {:.2f} µs | {:.2f} ms | {} KiB |\n",
                    size, step * 1e3, quartile(1), quartile(3), step * 1e6 / size, with_loss * 1e3,
                    job.view_size() >> 10U);
}

}  // namespace
}  // namespace roost::bench

int main() {  // NOLINT(*-exception-escape)
  std::cout << "| members | a step | per member | a step with a death | a view "
               "|\n|---|---|---|---|---|\n";
  for (const std::uint32_t size : {100U, 1'000U, 10'000U}) roost::bench::measure(size);
}
