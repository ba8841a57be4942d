#include "replica/delegate.hpp"

#include <utility>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {

using quorum::Member;
using quorum::Reason;

Delegate::Delegate(std::shared_ptr<Crew> crew, OnChange on_change)
    : crew_(std::move(crew)), on_change_(std::move(on_change)) {}

void Delegate::start(const Settings& settings, const net::Token& token,
                     const quorum::Profile& profile) {
  patience_ = settings.patience;
  crew_->start({.on_notice = std::bind_front(&Delegate::on_notice, this),
                .on_lost =
                    [this](std::uint32_t rank, const Error& error) {
                      give_up({Reason::died, text("rank {} is gone: {}", rank, error.what())});
                    },
                .on_pulse = std::bind_front(&Delegate::on_pulse, this)});
  const auto words = crew_->gather(net::encode(profile));
  if (words.empty()) return;
  quorum::Profile whole = profile;
  for (std::size_t rank = 1; rank < words.size(); ++rank) {
    const auto part = net::decode<quorum::Profile>(words[rank]);
    whole.ranks.push_back(part.ranks.at(0));
    whole.intakes.push_back(part.intakes.at(0));
  }
  client_.emplace(loop_, settings.locate, token,
                  Member(settings.id, std::move(whole), settings.patience, Clock::now()),
                  std::bind_front(&Delegate::on_standing, this));
  has_client_ = true;
  // A rank may have been lost, or asked to leave, while there was no member to tell.
  if (wants_to_leave_) raise(WantsToLeave{});
  std::unique_lock lock(mutex_);
  const auto dismissal = standing_.dismissal;
  lock.unlock();
  if (dismissal) give_up(*dismissal);
  client_.value().start();
}

void Delegate::stop() {
  crew_->stop();
  loop_.stop();
  const std::scoped_lock lock(mutex_);
  stop_.request_stop();
}

quorum::Task Delegate::next_task(Duration timeout) {
  // The member may hear of it later, and would give again the task that could not be finished.
  if (const std::scoped_lock lock(mutex_); client_ && standing_.dismissal)
    return *standing_.dismissal;
  if (client_) {
    quorum::Task task = client_->await_task(timeout);
    if (!std::holds_alternative<quorum::task::Wait>(task) &&
        !std::holds_alternative<quorum::Dismissal>(task)) {
      crew_->tell(net::encode(task));
    }
    return task;
  }
  if (const auto word = crew_->hear(timeout)) return net::decode<quorum::Task>(*word);
  const std::scoped_lock lock(mutex_);
  return standing_.dismissal ? quorum::Task(*standing_.dismissal) : quorum::task::Wait{};
}

std::optional<quorum::task::Reduce> Delegate::peek_reduce() {
  std::optional<quorum::task::Reduce> reduce;
  update([&](Member& member) {
    const quorum::Task task = member.next_task();
    if (const auto* next = std::get_if<quorum::task::Reduce>(&task)) reduce = *next;
  });
  const auto words = crew_->confer(net::encode(reduce));
  return words.empty() ? std::nullopt : net::decode<decltype(reduce)>(words.front());
}

void Delegate::finish(const Answer& answer, const Report& report) {
  std::vector<Answer> answers;
  for (const std::string& word : crew_->gather(net::encode(answer))) {
    answers.push_back(net::decode<Answer>(word));
  }
  if (!answers.empty()) update([&](Member& member) { report(member, answers); });
}

void Delegate::update(const std::function<void(Member&)>& change) {
  if (has_client_) client_.value().update(change);
}

void Delegate::raise(const Concern& concern) {
  if (!crew_->is_captain()) {
    crew_->notify(net::encode(concern));
    return;
  }
  if (std::holds_alternative<WantsToLeave>(concern)) wants_to_leave_ = true;
  update([&](Member& member) {
    std::visit(Overloaded{[&](const Unreachable& link) {
                            if (member.epoch() != link.epoch) return;
                            member.unreachable(
                                link.epoch, member.view()->seats.at(link.seat).member, link.error);
                          },
                          [&](const quorum::Undelivered& failure) { member.undelivered(failure); },
                          [&](const Crowded&) { member.set_crowded(true); },
                          [&](const WantsToLeave&) { member.ask_to_leave(); }},
               concern);
  });
}

Delegate::Seating Delegate::seating() {
  const std::scoped_lock lock(mutex_);
  return {standing_.view, stop_.get_token()};
}

void Delegate::on_standing(const quorum::Standing& standing) {
  {
    const std::scoped_lock lock(mutex_);
    if (standing_.dismissal) return;
    const auto epoch_of = [](const auto& view) { return view ? view->epoch : 0; };
    if (epoch_of(standing.view) != epoch_of(standing_.view))
      std::exchange(stop_, {}).request_stop();
    if (standing.dismissal) stop_.request_stop();
    standing_ = standing;
  }
  if (crew_->is_captain()) crew_->notify(net::encode(standing));
  on_change_(standing);
  if (standing.dismissal) crew_->abort();
}

void Delegate::on_notice(const std::string& notice) {
  if (crew_->is_captain()) {
    raise(net::decode<Concern>(notice));
  } else {
    on_standing(net::decode<quorum::Standing>(notice));
  }
}

void Delegate::on_pulse(std::uint32_t rank, Duration silence) {
  if (silence > patience_) give_up({Reason::silent, text("rank {}", rank)});
  update([&](Member& member) {
    member.set_silent_rank(silence > member.silence_timeout() ? std::optional(rank) : std::nullopt);
  });
}

void Delegate::give_up(const quorum::Dismissal& dismissal) {
  on_standing({.dismissal = dismissal});
  update([&](Member& member) { member.give_up(dismissal); });
}

}  // namespace roost::replica
