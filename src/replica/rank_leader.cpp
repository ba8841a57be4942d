#include "replica/rank_leader.hpp"

#include <utility>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {

using quorum::Member;
using quorum::Reason;

RankLeader::RankLeader(std::shared_ptr<RankGroup> group, OnChange on_change)
    : group_(std::move(group)), on_change_(std::move(on_change)) {}

void RankLeader::start(const Settings& settings, const net::Token& token,
                       const quorum::JoinRequest& join_request) {
  timeout_ = settings.timeout;
  group_->start({.on_notification = std::bind_front(&RankLeader::on_notification, this),
                 .on_lost =
                     [this](std::uint32_t rank, const Error& error) {
                       give_up({Reason::died, text("rank {} is gone: {}", rank, error.what())});
                     },
                 .on_heartbeat = std::bind_front(&RankLeader::on_heartbeat, this)});
  const auto messages = group_->gather(net::encode(join_request));
  if (messages.empty()) return;
  quorum::JoinRequest whole = join_request;
  for (std::size_t rank = 1; rank < messages.size(); ++rank) {
    const auto part = net::decode<quorum::JoinRequest>(messages[rank]);
    whole.ranks.push_back(part.ranks.at(0));
    whole.heal_addresses.push_back(part.heal_addresses.at(0));
  }
  client_.emplace(loop_, settings.locate, token,
                  Member(settings.id, std::move(whole), settings.timeout, Clock::now()),
                  std::bind_front(&RankLeader::on_status, this));
  has_client_ = true;
  // Pass on a lost rank or a request to leave that came before the member existed.
  if (wants_to_leave_) report_event(WantsToLeave{});
  std::unique_lock lock(mutex_);
  const auto dismissal = status_.dismissal;
  lock.unlock();
  if (dismissal) give_up(*dismissal);
  client_.value().start();
}

void RankLeader::stop() {
  group_->stop();
  loop_.stop();
  const std::scoped_lock lock(mutex_);
  stop_.request_stop();
}

quorum::Task RankLeader::next_task(Duration timeout) {
  // The member may learn of the dismissal later, and would meanwhile repeat the interrupted task.
  if (const std::scoped_lock lock(mutex_); client_ && status_.dismissal) return *status_.dismissal;
  if (client_) {
    quorum::Task task = client_->await_task(timeout);
    if (!std::holds_alternative<quorum::task::Wait>(task) &&
        !std::holds_alternative<quorum::Dismissal>(task)) {
      group_->broadcast(net::encode(task));
    }
    return task;
  }
  if (const auto message = group_->receive_broadcast(timeout))
    return net::decode<quorum::Task>(*message);
  const std::scoped_lock lock(mutex_);
  return status_.dismissal ? quorum::Task(*status_.dismissal) : quorum::task::Wait{};
}

std::optional<quorum::task::Reduce> RankLeader::peek_reduce() {
  std::optional<quorum::task::Reduce> reduce;
  update([&](Member& member) {
    const quorum::Task task = member.next_task();
    if (const auto* next = std::get_if<quorum::task::Reduce>(&task)) reduce = *next;
  });
  const auto messages = group_->all_gather(net::encode(reduce));
  return messages.empty() ? std::nullopt : net::decode<decltype(reduce)>(messages.front());
}

void RankLeader::finish(const TaskResult& result, const OnResults& report) {
  std::vector<TaskResult> results;
  for (const std::string& message : group_->gather(net::encode(result))) {
    results.push_back(net::decode<TaskResult>(message));
  }
  if (!results.empty()) update([&](Member& member) { report(member, results); });
}

void RankLeader::update(const std::function<void(Member&)>& change) {
  if (has_client_) client_.value().update(change);
}

void RankLeader::report_event(const RankEvent& event) {
  if (!group_->is_leader()) {
    group_->notify(net::encode(event));
    return;
  }
  if (std::holds_alternative<WantsToLeave>(event)) wants_to_leave_ = true;
  update([&](Member& member) {
    std::visit(
        Overloaded{
            [&](const Unreachable& link) {
              if (member.epoch() != link.epoch) return;
              member.unreachable(link.epoch, member.view()->voters.at(link.voter_index).member,
                                 link.error);
            },
            [&](const quorum::TransferFailure& failure) { member.transfer_undelivered(failure); },
            [&](const Backlogged&) { member.set_backlogged(true); },
            [&](const WantsToLeave&) { member.ask_to_leave(); }},
        event);
  });
}

RankLeader::CurrentView RankLeader::current_view() {
  const std::scoped_lock lock(mutex_);
  return {status_.view, stop_.get_token()};
}

void RankLeader::on_status(const quorum::MemberStatus& status) {
  {
    const std::scoped_lock lock(mutex_);
    if (status_.dismissal) return;
    const auto epoch_of = [](const auto& view) { return view ? view->epoch : 0; };
    if (epoch_of(status.view) != epoch_of(status_.view)) std::exchange(stop_, {}).request_stop();
    if (status.dismissal) stop_.request_stop();
    status_ = status;
  }
  if (group_->is_leader()) group_->notify(net::encode(status));
  on_change_(status);
  if (status.dismissal) group_->abort();
}

void RankLeader::on_notification(const std::string& notification) {
  if (group_->is_leader()) {
    report_event(net::decode<RankEvent>(notification));
  } else {
    on_status(net::decode<quorum::MemberStatus>(notification));
  }
}

void RankLeader::on_heartbeat(std::uint32_t rank, Duration silence) {
  if (silence > timeout_) give_up({Reason::silent, text("rank {}", rank)});
  update([&](Member& member) {
    member.set_silent_rank(silence > member.silence_timeout() ? std::optional(rank) : std::nullopt);
  });
}

void RankLeader::give_up(const quorum::Dismissal& dismissal) {
  on_status({.dismissal = dismissal});
  update([&](Member& member) { member.give_up(dismissal); });
}

}  // namespace roost::replica
