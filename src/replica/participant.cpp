#include "replica/participant.hpp"

#include <utility>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {

using quorum::Member;
namespace task = quorum::task;

namespace {

std::uint32_t checked_shares(std::uint32_t shares) {
  if (shares >= 1 && shares <= quorum::max_shares) return shares;
  throw Error(Fault::invalid_argument,
              text("a step has from 1 to {} shares, not {}", quorum::max_shares, shares));
}

}  // namespace

Participant::Participant(const ParticipantSettings& settings, const net::Token& token)
    : token_(token),
      sums_(device::cpu(), checked_shares(settings.shares), settings.floats),
      result_(sums_.fresh_vector()),
      exchange_(data_loop_, net::any_loopback_port(), token,
                [this](std::uint64_t epoch, std::uint32_t rank, const Error& error) {
                  on_link_broken(epoch, rank, error);
                }),
      exporter_(data_loop_, net::any_loopback_port(), token),
      client_(control_loop_, quorum::ViewStore(settings.view_store), token,
              Member(settings.id, {exchange_.address(), settings.shares, settings.settings},
                     settings.patience, Clock::now())) {
  exchange_.start();
  exporter_.start();
}

Participant::~Participant() {
  control_loop_.stop();
  data_loop_.stop();
}

Turn Participant::next_turn(Duration timeout) {
  const auto assignment =
      client_.await_task(timeout, [&](const Member& member) { return state_ || !member.state(); });
  exchange_.hang_up_unless(assignment.epoch);
  if (!state_ && assignment.state) {
    state_ = assignment.state;
    return turn::Begin{assignment.state->step};
  }
  return std::visit(
      Overloaded{[](const task::Wait&) -> Turn { return turn::Idle{}; },
                 [&](const task::Heal& heal) { return fetch(heal, assignment.stop); },
                 [](const task::Offer&) -> Turn { return turn::Offer{}; },
                 [](const task::Compute& compute) -> Turn { return turn::Compute{compute.share}; },
                 [&](const task::Reduce& attempt) -> Turn {
                   reduce(attempt, assignment.stop);
                   return turn::Idle{};
                 },
                 [&](const task::Apply& commit) { return apply(commit); },
                 [](const quorum::Dismissal& dismissal) -> Turn { return dismissal; }},
      assignment.task);
}

Turn Participant::fetch(const task::Heal& task, const std::stop_token& stop) {
  try {
    auto parts = heal::pull(data_loop_, token_, task.donor.snapshot, task.state, stop);
    restoring_epoch_ = task.epoch;
    return turn::Restore{task.state.step, task.donor.member.replica, std::move(parts)};
  } catch (const Error& error) {
    client_.update(
        [&](Member& member) { member.unreachable(task.epoch, task.donor.member, error.what()); });
    return turn::Idle{};
  }
}

void Participant::restored() {
  client_.update([&](Member& member) { member.healed(restoring_epoch_); });
}

void Participant::offer(const heal::Parts& parts) {
  ROOST_ASSERT(state_.has_value());
  const rdma::Handle& handle = offer_.emplace(exporter_, *state_, parts).handle();
  client_.update([&](Member& member) { member.offered(handle); });
}

Bytes Participant::share_vector() {
  if (share_vector_.data() == nullptr) share_vector_ = sums_.fresh_vector();
  return share_vector_;
}

void Participant::computed(std::uint32_t share, std::string note) {
  sums_.add(share, std::exchange(share_vector_, {}));
  own_notes_.push_back({share, std::move(note)});
  client_.update([&](Member& member) { member.computed(share); });
}

void Participant::reduce(const task::Reduce& task, const std::stop_token& stop) {
  std::vector<net::Address> ranks;
  for (const quorum::Seat& seat : task.view->seats) ranks.push_back(seat.address);
  std::vector<Bytes> gathered;
  try {
    gathered = exchange_.all_reduce(task.attempt, task.rank, ranks, sums_,
                                    Bytes::copy_of(net::encode(own_notes_)), result_, stop);
  } catch (const Error& error) {
    if (error.kind() == Fault::aborted) return;
    throw;
  }
  all_notes_.assign(sums_.shares(), {});
  for (const Bytes& notes : gathered) {
    for (auto& [share, note] : net::decode<std::vector<ShareNote>>(notes.chars())) {
      all_notes_.at(share) = std::move(note);
    }
  }
  client_.update([&](Member& member) { member.reduced(task.attempt); });
}

Turn Participant::apply(const task::Apply& task) {
  offer_.reset();
  sums_.clear();
  own_notes_.clear();
  state_ = task.state;
  client_.update([](Member& member) { member.applied(); });
  return turn::Commit{task.state.step, task.replicas, task.leader, std::move(all_notes_)};
}

void Participant::leave(Duration timeout) {
  client_.update([](Member& member) { member.leave(); });
  client_.await_task(timeout, [](const Member&) { return true; });
}

// On the data loop's thread.
void Participant::on_link_broken(std::uint64_t epoch, std::uint32_t rank, const Error& error) {
  client_.update([&](Member& member) {
    if (member.epoch() == epoch)
      member.unreachable(epoch, member.view()->seats.at(rank).member, error.what());
  });
}

}  // namespace roost::replica
