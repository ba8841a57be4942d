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
using TaskResults = std::vector<TaskResult>;

namespace {

// How long a stuck trainer has to notice its dismissal before the process exits. This matters where
// no supervisor kills it first.
constexpr Duration time_to_notice = std::chrono::seconds(10);
// A joiner misses the all-reduces between a commit and the next entry point. So the numbering
// starts again there, at a value above all of those.
constexpr std::uint64_t first_operation_after_entry = std::uint64_t{1} << 32U;

constexpr std::size_t worth_preparing = std::size_t{8} << 20;

struct UpdateHead {
  std::uint64_t kind = 0;
  std::vector<Ballot> ballots;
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

Participant::Participant(std::shared_ptr<RankGroup> group, const ParticipantSettings& settings,
                         const net::Token& token)
    : id_(settings.id),
      hang_signal_(settings.hang_signal),
      trainer_thread_(::gettid()),
      leader_(std::move(group), std::bind_front(&Participant::on_status, this)),
      reducer_(data_loop_, settings.listen, token,
               {settings.shares_memory, checked_shares(settings.config.shares), settings.floats,
                settings.gpu, settings.link_timeout, settings.nccl},
               leader_),
      donor_(
          data_loop_, settings.listen, token, settings.id, leader_.group().rank(),
          [this](const quorum::TransferFailure& failure) { leader_.report_event(failure); },
          settings.link_timeout, rdma::Paths::usual({}, settings.gpu)),
      receiver_(
          data_loop_, settings.listen, token,
          [this] { leader_.report_event(RankLeader::Backlogged{}); },
          rdma::Paths::usual({}, settings.gpu)) {
  try {
    reducer_.start();
    donor_.start();
    receiver_.start();
    leader_.start({settings.id, locator(settings), settings.timeout}, token,
                  {settings.name,
                   {reducer_.endpoint()},
                   {receiver_.address()},
                   settings.config,
                   settings.progress});
  } catch (...) {
    stop();
    throw;
  }
}

Participant::~Participant() { stop(); }

void Participant::stop() {
  leader_.stop();
  data_loop_.stop();
}

void Participant::enter() {
  leader_.update([](Member& member) { member.enter(); });
}

void Participant::begin(const RoundSpec& spec) {
  reducer_.begin(spec);
  spec_ = spec;
  full_hash_ = 0;
  leader_.update([&](Member& member) { member.begin({spec.dealt, spec.idle}); });
}

Action Participant::next_action(Duration timeout) {
  const quorum::Task next = leader_.next_task(timeout);
  reducer_.sync_with_view();
  return std::visit(Overloaded{[](const task::Wait&) -> Action { return action::Idle{}; },
                               [&](const task::Receive& wanted) -> Action {
                                 receive(wanted.transfer, timeout);
                                 return action::Idle{};
                               },
                               [&](const task::Restore& wanted) { return restore(wanted); },
                               [&](const task::Replay&) { return replay(); },
                               [&](const task::SendSnapshot& wanted) -> Action {
                                 to_donate_ = wanted.transfers;
                                 return action::SendSnapshot{};
                               },
                               [&](const task::Proceed& wanted) -> Action {
                                 operations_ = first_operation_after_entry;
                                 return wanted;
                               },
                               [&](const task::Compute& wanted) -> Action {
                                 reducer_.take_lent();
                                 computing_ = wanted;
                                 return wanted;
                               },
                               [&](const task::Reduce& wanted) -> Action {
                                 to_reduce_ = wanted;
                                 return action::Reduce{};
                               },
                               [&](const task::Apply& wanted) { return apply(wanted); },
                               [&](const quorum::Dismissal& dismissal) -> Action {
                                 trainer_saw_dismissal_ = true;
                                 return dismissal;
                               },
                               [](const auto& other) -> Action { return other; }},
                    next);
}

void Participant::bootstrapped() {
  state_ = view()->base;
  leader_.finish({}, [](Member& member, const TaskResults&) { member.bootstrapped(); });
}

void Participant::receive(const quorum::StateTransfer& transfer, Duration timeout) {
  if (std::exchange(received_in_, transfer.id) != transfer.id) received_.reset();
  TaskResult result;
  try {
    if (!received_) received_ = receiver_.next(transfer.id, timeout);
  } catch (const heal::FellBehind&) {
    result.failure = "";
  } catch (const std::exception& error) {
    result.failure = error.what();
  }
  result.done = received_.has_value();
  if (received_) result.state = received_->state;
  leader_.finish(result, [&](Member& member, const TaskResults& results) {
    for (const TaskResult& each : results) {
      if (each.failure) member.transfer_failed(transfer.id, *each.failure);
    }
    if (std::ranges::all_of(results, &TaskResult::done)) member.received(transfer.id, result.state);
  });
}

Action Participant::restore(const task::Restore& task) {
  heal::Payload snapshot = std::exchange(received_, std::nullopt).value();
  state_ = snapshot.state;
  action::Restore action{{}, std::move(snapshot.head), std::move(snapshot.parts)};
  for (const quorum::MemberId& donor : task.donors) action.donors.push_back(donor.replica);
  return action;
}

void Participant::restored() {
  leader_.finish({}, [](Member& member, const TaskResults&) { member.restored(); });
}

Action Participant::replay() {
  const heal::Payload update = std::exchange(received_, std::nullopt).value();
  ROOST_ASSERT(update.state.round == state_.round + 1);
  state_ = update.state;
  auto [kind, ballots] = net::decode<UpdateHead>(update.head.chars());
  leader_.update([](Member& member) { member.replayed(); });
  return action::Commit{kind, std::move(ballots), false,
                        reducer_.place_replayed(update.parts.at(0))};
}

void Participant::send_snapshot(Bytes head, std::vector<Bytes> parts) {
  donor_.send_snapshot(to_donate_, {state_, std::move(head), std::move(parts)});
  leader_.update([&](Member& member) { member.snapshot_sent(to_donate_); });
}

void Participant::weights_hashed(std::uint64_t digest) {
  full_hash_ = digest;
  leader_.update([](Member& member) { member.weights_hashed(); });
}

void Participant::warmed() {
  leader_.finish({}, [](Member& member, const TaskResults&) { member.warmed(); });
}

void Participant::suspend_deadline(bool deadline_suspended) {
  leader_.update([&](Member& member) { member.suspend_deadline(deadline_suspended); });
}

Addend Participant::open_addend(bool can_lend) {
  if (!computing_) return reducer_.open(0, false);
  Addend addend = reducer_.open(computing_->share, can_lend && computing_->is_last);
  if (computing_->then) reducer_.launch(*computing_->then, std::nullopt);
  return addend;
}

void Participant::computed(bool took_work, device::StreamId stream) {
  const task::Compute task = std::exchange(computing_, std::nullopt).value();
  // A GPU that hangs makes only this replica late if it waits here, before it counts as ready.
  task.is_last ? reducer_.wait_for_gpu() : reducer_.precede(stream);
  leader_.finish(
      {}, [&](Member& member, const TaskResults&) { member.computed(task.share, took_work); });
}

void Participant::overlap(std::uint64_t digest, std::string note) {
  if (const auto task = leader_.peek_reduce()) {
    reducer_.launch(*task, ballot_for(*task, digest, std::move(note)));
  }
}

Ballot Participant::ballot_for(const task::Reduce& task, std::uint64_t digest, std::string note) {
  // The full hash counts only if the current view asks for it. An earlier view may have asked for
  // it because of a newcomer that has since been removed.
  const auto current = view();
  const bool needs_full_hash = current && current->needs_full_hash(task.attempt.round);
  return {id_.replica, hash_of({digest, needs_full_hash ? full_hash_ : 0}), std::move(note)};
}

void Participant::reduce(std::uint64_t digest, std::string note) {
  const task::Reduce task = std::exchange(to_reduce_, std::nullopt).value();
  const Ballot ballot = ballot_for(task, digest, std::move(note));
  TaskResult result{.done = reducer_.reduce(task, ballot), .digest = ballot.digest};
  result.digest_mismatch = std::ranges::any_of(
      reducer_.ballots(), [&](const Ballot& voter) { return voter.digest != ballot.digest; });
  leader_.finish(result, [&](Member& member, const TaskResults& results) {
    std::uint64_t of_ranks = 0;
    for (const TaskResult& each : results) of_ranks = hash_of({of_ranks, each.digest});
    if (!std::ranges::all_of(results, &TaskResult::done)) return;
    member.reduced(task.attempt, of_ranks,
                   std::ranges::any_of(results, &TaskResult::digest_mismatch));
  });
}

Action Participant::apply(const task::Apply& task) {
  state_ = task.state;
  operations_ = 0;
  donor_.wait_for_snapshot();
  if (donor_.is_donating()) {
    const std::string head = net::encode(UpdateHead{spec_.kind, reducer_.ballots()});
    donor_.publish({state_, Bytes::copy_of(head), {reducer_.result()}});
  }
  leader_.update([](Member& member) { member.applied(); });
  return action::Commit{spec_.kind, reducer_.ballots(), task.is_first_voter, reducer_.result()};
}

std::vector<Bytes> Participant::all_reduce(std::uint64_t epoch, const Bytes& vector,
                                           device::StreamId writer, bool quantized,
                                           const std::optional<std::string>& note) {
  const auto set_blocked = [this](bool blocked) {
    leader_.update([&](Member& member) { member.set_blocked(blocked); });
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
  trainer_saw_dismissal_ = true;
  donor_.wait_for_snapshot();
  leader_.finish({}, [&](Member& member, const TaskResults&) {
    member.leave(finished ? quorum::Leaving::finished : quorum::Leaving::early);
  });
  leader_.next_task(timeout);
}

void Participant::prepare_to_donate(const quorum::MemberStatus& status) {
  if (!status.expects_transfer && !status.transfers.empty()) return;
  std::size_t size = 0;
  if (status.expects_transfer && status.view->config.replays && !status.view->paused) {
    const std::size_t donors = std::min(status.view->voters.size(), quorum::max_donors);
    size = snapshot_size_ / (status.view->config.striped ? donors : 1);
  }
  donor_.prepare(size < worth_preparing ? 0 : size + (size / 64), [this](bool busy) {
    leader_.update([&](Member& member) { member.set_preparing(busy); });
  });
}

// This runs on the member's thread, the rank group's thread or the trainer's thread.
void Participant::on_status(const quorum::MemberStatus& status) {
  const auto transfers = status.dismissal ? std::vector<std::uint64_t>() : status.transfers;
  donor_.keep_only(transfers);
  receiver_.keep_only(transfers);
  prepare_to_donate(status);
  if (!status.dismissal || hang_signal_ == 0) return;
  const quorum::Reason reason = status.dismissal->reason;
  if (reason == quorum::Reason::hung) ::tgkill(::getpid(), trainer_thread_, hang_signal_);
  if (reason != quorum::Reason::hung && reason != quorum::Reason::died) return;
  data_loop_.after(time_to_notice, [this, reason] {
    if (trainer_saw_dismissal_) return;
    warn(text("ending this process, which is stuck and out of the job: {}", describe(reason)));
    ::_exit(1);
  });
}

}  // namespace roost::replica
