#pragma once

// The shipping Lighthouse and thousands of Members, without sockets and without delays.

#include <map>
#include <vector>

#include "base/overloaded.hpp"
#include "net/codec.hpp"
#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"

namespace roost::sim {

class LargeJob {
 public:
  // What the lighthouse has spent on a step, from each report's bytes to each directive's.
  struct Cost {
    Duration time{};
    std::size_t bytes_sent = 0;
  };

  explicit LargeJob(std::uint32_t size)
      : size_(size), lighthouse_({.start_replicas = size}, {}, now_) {
    lighthouse_.take_effects(now_);
    lighthouse_.on_stored(true, now_);
    for (std::uint32_t replica = 0; replica < size; ++replica) start({replica, 1});
    step();
  }

  void start(const quorum::MemberId& id) {
    const quorum::JoinRequest request{
        .ranks = {{1, "tcp://10.0.0.1:40000", "a boot id/a namespace", ""}},
        .heal_addresses = {"tcp://10.0.0.1:40001"},
        .config = {.shares = size_, .replays = false}};
    replicas_.insert_or_assign(id.replica, Replica{{id, request, std::chrono::hours(1), now_}});
  }

  void kill(const quorum::MemberId& id) {
    lighthouse_.on_death(id, now_);
    replicas_.erase(id.replica);
  }

  // It has one heartbeat.
  Cost step() {
    cost_ = {};
    const std::uint64_t before = state().round;
    timed([&] { lighthouse_.tick(now_); });
    while (state().round == before) exchange();
    return cost_;
  }

  const quorum::Member& member(std::uint32_t replica) const { return replicas_.at(replica).member; }
  const quorum::View& stored_view() const { return *stored_; }
  std::size_t most_donors() const { return most_donors_; }

 private:
  struct Replica {
    quorum::Member member;
    bool has_started = false;
  };

  quorum::CommitId state() const { return member(0).state().value_or(quorum::CommitId{}); }

  template <typename Work>
  void timed(const Work& work) {
    const Time start = Clock::now();
    work();
    cost_.time += Clock::now() - start;
  }

  void exchange() {
    std::vector<std::string> reports;
    for (auto& [number, replica] : replicas_) {
      while (work(replica)) {
      }
      if (auto report = replica.member.take_report(now_)) reports.push_back(net::encode(*report));
    }
    quorum::Lighthouse::Effects effects;
    timed([&] {
      for (const std::string& report : reports) {
        lighthouse_.on_report(net::decode<quorum::Report>(report), now_);
      }
      effects = lighthouse_.take_effects(now_);
      for (const auto& [id, directive] : effects.directives) {
        // The first view goes whole to all, which would take minutes to encode.
        if (state().round > 0) cost_.bytes_sent += net::encode(directive).size();
      }
      if (effects.store) lighthouse_.on_stored(true, now_);
    });
    if (effects.store) stored_ = std::make_shared<quorum::View>(std::move(effects.store->view));
    for (auto& [id, directive] : effects.directives) deliver(id, directive);
  }

  // One process cannot hold a list for each member, so only a few work theirs out themselves.
  void deliver(const quorum::MemberId& id, quorum::Directive& directive) {
    const auto replica = replicas_.find(id.replica);
    if (replica == replicas_.end()) return;
    auto& status = directive.status;
    if (status && !status->updates.empty() && id.replica % 1000 != 0) status->view = stored_;
    replica->second.member.on_directive(directive, now_);
  }

  // Returns false once the member waits.
  bool work(Replica& replica) {
    namespace task = quorum::task;
    quorum::Member& own = replica.member;
    const quorum::Task next = own.take_task();
    const auto receive = [&](const task::Receive& wanted) {
      most_donors_ = std::max(most_donors_, wanted.transfer.donors.size());
      own.received(wanted.transfer.id, state());
    };
    const auto proceed = [&](const task::Proceed&) {
      std::exchange(replica.has_started, true) ? own.begin({}) : own.enter();
    };
    const auto apply = [&](const task::Apply&) {
      own.applied();
      own.enter();
    };
    std::visit(
        Overloaded{receive, proceed, apply, [&](const task::Bootstrap&) { own.bootstrapped(); },
                   [&](const task::SendSnapshot& it) { own.snapshot_sent(it.transfers); },
                   [&](const task::Restore&) { own.restored(); },
                   [&](const task::Compute& it) { own.computed(it.share, true); },
                   [&](const task::HashWeights&) { own.weights_hashed(); },
                   [&](const task::Reduce& it) { own.reduced(it.attempt, 0, false); },
                   [](const task::Wait&) {},
                   [](const auto&) { throw Error(Fault::aborted, "a member is out"); }},
        next);
    return !std::holds_alternative<task::Wait>(next);
  }

  std::uint32_t size_;
  Time now_;
  quorum::Lighthouse lighthouse_;
  std::map<std::uint32_t, Replica> replicas_;
  std::shared_ptr<const quorum::View> stored_;
  Cost cost_;
  std::size_t most_donors_ = 0;
};

}  // namespace roost::sim
