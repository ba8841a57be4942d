#include "replica/participant.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <utility>

#include "base/hash.hpp"
#include "base/log.hpp"
#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {

using quorum::Member;
namespace task = quorum::task;
using Answers = std::vector<Answer>;

namespace {

// For a stuck trainer to notice its dismissal, where no supervisor kills it first.
constexpr Duration time_to_notice = std::chrono::seconds(10);
// A joiner has no part in the all-reduces between a commit and the next entry.
constexpr std::uint64_t first_operation_after_entry = std::uint64_t{1} << 32U;

constexpr std::size_t worth_preparing = std::size_t{8} << 20;

struct UpdateHead {
  std::uint64_t kind = 0;
  std::vector<SeatNotes> notes;
};

std::uint32_t checked_shares(std::uint32_t shares) {
  if (shares >= 1 && shares <= quorum::max_shares) return shares;
  throw Error(Fault::invalid_argument,
              text("a step has from 1 to {} shares, not {}", quorum::max_shares, shares));
}

quorum::MemberClient::Locate locator(const ParticipantSettings& settings) {
  if (!settings.lighthouse.empty()) return [address = settings.lighthouse] { return address; };
  return [path = settings.lighthouse_file] {
    net::Address address;
    std::getline(std::ifstream(path), address);
    return address;
  };
}

}  // namespace

Participant::Participant(std::shared_ptr<Crew> crew, const ParticipantSettings& settings,
                         const net::Token& token)
    : id_(settings.id),
      hang_signal_(settings.hang_signal),
      trainer_thread_(::gettid()),
      delegate_(std::move(crew), std::bind_front(&Participant::on_standing, this)),
      reducer_(data_loop_, settings.listen, token,
               {settings.shares_memory, checked_shares(settings.charter.shares), settings.floats,
                settings.gpu, settings.link_timeout, settings.nccl},
               delegate_),
      donor_(
          data_loop_, settings.listen, token, settings.id, delegate_.crew().rank(),
          [this](const quorum::Undelivered& failure) { delegate_.raise(failure); },
          settings.link_timeout, rdma::Paths::usual({}, settings.gpu)),
      intake_(
          data_loop_, settings.listen, token, [this] { delegate_.raise(Delegate::Crowded{}); },
          rdma::Paths::usual({}, settings.gpu)) {
  try {
    reducer_.start();
    donor_.start();
    intake_.start();
    delegate_.start({settings.id, locator(settings), settings.patience}, token,
                    {settings.name,
                     {reducer_.endpoint()},
                     {intake_.address()},
                     settings.charter,
                     settings.progress});
  } catch (...) {
    stop();
    throw;
  }
}

Participant::~Participant() { stop(); }

void Participant::stop() {
  delegate_.stop();
  data_loop_.stop();
}

void Participant::enter(bool keeps_state) {
  delegate_.update([&](Member& member) { member.enter(keeps_state); });
}

void Participant::begin(const RoundTerms& terms) {
  reducer_.begin(terms, id_.replica);
  terms_ = terms;
  audit_ = 0;
  delegate_.update([&](Member& member) { member.begin({terms.dealt, terms.idle}); });
}

Turn Participant::next_turn(Duration timeout) {
  const quorum::Task next = delegate_.next_task(timeout);
  reducer_.catch_up();
  return std::visit(Overloaded{[](const task::Wait&) -> Turn { return turn::Idle{}; },
                               [&](const task::Follow& wanted) -> Turn {
                                 take(wanted.lesson, timeout);
                                 return turn::Idle{};
                               },
                               [&](const task::Restore& wanted) { return restore(wanted); },
                               [&](const task::Replay&) { return replay(); },
                               [&](const task::Offer& wanted) -> Turn {
                                 to_offer_ = wanted.lessons;
                                 return turn::Offer{};
                               },
                               [&](const task::Proceed& wanted) -> Turn {
                                 operations_ = first_operation_after_entry;
                                 return wanted;
                               },
                               [&](const task::Compute& wanted) -> Turn {
                                 computing_ = wanted;
                                 return wanted;
                               },
                               [&](const task::Reduce& wanted) -> Turn {
                                 reduce(wanted);
                                 return turn::Idle{};
                               },
                               [&](const task::Apply& wanted) { return apply(wanted); },
                               [&](const quorum::Dismissal& dismissal) -> Turn {
                                 knows_of_dismissal_ = true;
                                 return dismissal;
                               },
                               [](const auto& other) -> Turn { return other; }},
                    next);
}

void Participant::founded() {
  state_ = view()->base;
  delegate_.finish({}, [](Member& member, const Answers&) { member.founded(); });
}

void Participant::take(const quorum::Lesson& lesson, Duration timeout) {
  if (std::exchange(received_in_, lesson.id) != lesson.id) received_.reset();
  Answer answer;
  try {
    if (!received_) received_ = intake_.next(lesson.id, timeout);
  } catch (const heal::FellBehind&) {
    answer.failure = "";
  } catch (const std::exception& error) {
    answer.failure = error.what();
  }
  answer.done = received_.has_value();
  if (received_) answer.state = received_->state;
  delegate_.finish(answer, [&](Member& member, const Answers& answers) {
    for (const Answer& each : answers) {
      if (each.failure) member.lesson_failed(lesson.id, *each.failure);
    }
    if (std::ranges::all_of(answers, &Answer::done)) member.received(lesson.id, answer.state);
  });
}

Turn Participant::restore(const task::Restore& task) {
  heal::Shipment snapshot = std::exchange(received_, std::nullopt).value();
  state_ = snapshot.state;
  turn::Restore turn{{}, std::move(snapshot.head), std::move(snapshot.parts)};
  for (const quorum::MemberId& donor : task.donors) turn.donors.push_back(donor.replica);
  return turn;
}

void Participant::restored() {
  delegate_.finish({}, [](Member& member, const Answers&) { member.restored(); });
}

Turn Participant::replay() {
  const heal::Shipment update = std::exchange(received_, std::nullopt).value();
  ROOST_ASSERT(update.state.round == state_.round + 1);
  state_ = update.state;
  auto [kind, notes] = net::decode<UpdateHead>(update.head.chars());
  delegate_.update([](Member& member) { member.replayed(); });
  return turn::Commit{kind, std::move(notes), false, reducer_.place_replayed(update.parts.at(0))};
}

void Participant::offer(Bytes head, std::vector<Bytes> parts) {
  donor_.offer(to_offer_, {state_, std::move(head), std::move(parts)});
  delegate_.update([&](Member& member) { member.offered(to_offer_); });
}

void Participant::audited(std::uint64_t digest) {
  audit_ = digest;
  delegate_.update([](Member& member) { member.audited(); });
}

void Participant::warmed() {
  delegate_.finish({}, [](Member& member, const Answers&) { member.warmed(); });
}

void Participant::set_patient(bool patient) {
  delegate_.update([&](Member& member) { member.set_patient(patient); });
}

Bytes Participant::open_vector() {
  Bytes vector = reducer_.open(computing_ ? computing_->share : 0);
  if (computing_ && computing_->then) reducer_.launch(*computing_->then, std::nullopt);
  return vector;
}

void Participant::computed(std::optional<std::string> note) {
  const std::uint32_t share = std::exchange(computing_, std::nullopt).value().share;
  reducer_.finish_share();  // So that a GPU that hangs makes this replica late, and not all.
  const bool took_work = note.has_value();
  if (note) reducer_.add_note(share, std::move(*note));
  delegate_.finish({}, [&](Member& member, const Answers&) { member.computed(share, took_work); });
}

void Participant::overlap() {
  if (const auto task = delegate_.peek_reduce()) reducer_.launch(*task, digest_for(*task));
}

std::uint64_t Participant::digest_for(const task::Reduce& task) {
  // A view that has gone on without its newcomer asks for no audit, and may have had one.
  const auto current = view();
  const bool audits = current && current->audits(task.attempt.round);
  return hash_of({terms_.digest, audits ? audit_ : 0});
}

void Participant::reduce(const task::Reduce& task) {
  Answer answer{.digest = digest_for(task)};
  answer.done = reducer_.reduce(task, answer.digest);
  answer.contested = std::ranges::any_of(
      reducer_.notes(), [&](const SeatNotes& seat) { return seat.digest != answer.digest; });
  delegate_.finish(answer, [&](Member& member, const Answers& answers) {
    std::uint64_t digest = 0;
    for (const Answer& each : answers) digest = hash_of({digest, each.digest});
    if (!std::ranges::all_of(answers, &Answer::done)) return;
    member.reduced(task.attempt, digest, std::ranges::any_of(answers, &Answer::contested));
  });
}

Turn Participant::apply(const task::Apply& task) {
  state_ = task.state;
  operations_ = 0;
  donor_.settle();
  if (donor_.is_teaching()) {
    const std::string head = net::encode(UpdateHead{terms_.kind, reducer_.notes()});
    donor_.publish({state_, Bytes::copy_of(head), {reducer_.result()}});
  }
  delegate_.update([](Member& member) { member.applied(); });
  return turn::Commit{terms_.kind, reducer_.notes(), task.leader, reducer_.result()};
}

std::vector<Bytes> Participant::all_reduce(std::uint64_t epoch, const Bytes& vector,
                                           device::StreamId writer, bool quantized,
                                           const std::optional<std::string>& note) {
  const auto set_blocked = [this](bool blocked) {
    delegate_.update([&](Member& member) { member.set_blocked(blocked); });
  };
  set_blocked(true);
  try {
    auto notes = reducer_.all_reduce({epoch, state_.round + 1, operations_++}, id_, vector, writer,
                                     quantized, note);
    set_blocked(false);
    return notes;
  } catch (const Error&) {
    set_blocked(false);
    throw;
  }
}

void Participant::leave(bool finished, Duration timeout) {
  knows_of_dismissal_ = true;
  donor_.settle();
  delegate_.finish({}, [&](Member& member, const Answers&) {
    member.leave(finished ? quorum::Leaving::finished : quorum::Leaving::early);
  });
  delegate_.next_task(timeout);
}

void Participant::prepare_to_donate(const quorum::Standing& standing) {
  if (!standing.expects_lesson && !standing.lessons.empty()) return;
  std::size_t size = 0;
  if (standing.expects_lesson && standing.view->charter.replays && !standing.view->paused) {
    size = snapshot_size_ / (standing.view->charter.striped ? standing.view->seats.size() : 1);
  }
  donor_.prepare(size < worth_preparing ? 0 : size + (size / 64), [this](bool busy) {
    delegate_.update([&](Member& member) { member.set_preparing(busy); });
  });
}

// On the member's thread or the crew's, or on the trainer's.
void Participant::on_standing(const quorum::Standing& standing) {
  const auto lessons = standing.dismissal ? std::vector<std::uint64_t>() : standing.lessons;
  donor_.keep_only(lessons);
  intake_.keep_only(lessons);
  prepare_to_donate(standing);
  if (!standing.dismissal || hang_signal_ == 0) return;
  const quorum::Reason reason = standing.dismissal->reason;
  if (reason == quorum::Reason::hung) ::tgkill(::getpid(), trainer_thread_, hang_signal_);
  if (reason != quorum::Reason::hung && reason != quorum::Reason::died) return;
  data_loop_.after(time_to_notice, [this, reason] {
    if (knows_of_dismissal_) return;
    warn(text("ending this process, which is stuck and out of the job: {}", describe(reason)));
    ::_exit(1);
  });
}

}  // namespace roost::replica
