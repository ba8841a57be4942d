#include "replica/reducer.hpp"

#include <utility>

#include "net/codec.hpp"

namespace roost::replica {
namespace {

// Below this, starting a thread costs more than overlapping saves.
constexpr std::size_t worth_overlapping = std::size_t{1} << 20;

}  // namespace

Reducer::Reducer(net::EventLoop& loop, const net::Address& address, const net::Token& token,
                 const ReducerSettings& settings, Delegate& delegate)
    : delegate_(delegate),
      exchange_(
          loop, address, token, settings.shares_memory,
          [&delegate](std::uint64_t epoch, std::uint32_t seat, const Error& error) {
            delegate.raise(Delegate::Unreachable{epoch, seat, error.what()});
          },
          settings.link_timeout, settings.nccl),
      shares_(settings.shares),
      stream_(device::at(settings.gpu).make_stream()),
      sums_(*stream_, shares_,
            [this] {
              return result_.gpu() ? device::at(result_.gpu()).allocate(result_.size())
                                   : exchange_.allocate(result_.size());
            }),
      result_(device::at(settings.gpu).allocate(settings.floats * sizeof(float))) {
  if (settings.gpu) exchange_.prepare(*settings.gpu);
}

Delegate::Seating Reducer::catch_up() {
  Delegate::Seating seating = delegate_.seating();
  if (!seating.view || seating.view->epoch == exchange_.epoch()) return seating;
  run_.reset();  // Waits for it, which is short: its view's end has stopped it.
  std::vector<collective::Endpoint> lane;
  for (const quorum::Seat& seat : seating.view->seats) {
    lane.push_back(seat.ranks.at(delegate_.crew().rank()));
  }
  exchange_.enter(seating.view->epoch, std::move(lane));
  return seating;
}

void Reducer::begin(const RoundTerms& terms, std::uint32_t replica) {
  if (terms.floats > result_.size() / sizeof(float)) {
    stream_->finish();
    for (const Bytes& vector : sums_.take_vectors()) exchange_.free(vector);
    const device::Device& device = device::at(std::exchange(result_, {}).gpu());
    result_ = device.allocate(terms.floats * sizeof(float));
  }
  terms_ = terms;
  follow(terms.stream);
  own_notes_ = {replica, 0, terms.note, {}};
  filled_ = terms.floats;
  sums_.begin_round(terms.floats * sizeof(float), terms.doubles);
}

Bytes Reducer::open(std::uint32_t share) {
  catch_up();
  filled_ = 0;
  return sums_.open(share);
}

void Reducer::filled(std::size_t floats) {
  sums_.filled(floats * sizeof(float));
  filled_ = floats;
  if (!run_) return;
  run_->supply.size = floats * sizeof(float);
  exchange_.wake();
}

void Reducer::add_note(std::uint32_t share, std::string note) {
  own_notes_.shares.emplace_back(share, std::move(note));
}

void Reducer::launch(const quorum::task::Reduce& task, std::optional<std::uint64_t> digest) {
  if (!digest && result().size() < worth_overlapping) return;
  // Torch uses NCCL between the ranks. Two communicators that two threads drive can deadlock.
  const bool uses_nccl =
      exchange_.may_use_nccl({.result = result(), .quantized = terms_.quantized});
  if (uses_nccl && delegate_.crew().size() > 1) return;
  prepare(task, std::launch::async);
  if (run_ && run_->attempt == task.attempt && digest) complete_supply(*digest);
}

void Reducer::prepare(const quorum::task::Reduce& task, std::launch where) {
  const auto [view, stop] = catch_up();
  if (run_ || !view || view->epoch != task.attempt.epoch) return;
  collective::Terms terms{shares_, sums_.nodes(), result(), terms_.quantized, true, terms_.doubles};
  if (!terms_.dealt) {
    terms.leaves = static_cast<std::uint32_t>(view->seats.size());
    if (auto own = terms.nodes.extract({0, 1})) {
      terms.nodes.emplace(collective::ShareRange{task.seat, task.seat + 1}, own.mapped());
    }
  }
  run_ = std::make_unique<Run>();
  run_->attempt = task.attempt;
  run_->supply.stream = stream_->id();
  run_->notes = std::async(where, &collective::Exchange::all_reduce, &exchange_,
                           collective::Exchange::Call{task.attempt, terms_.kind, task.seat, terms},
                           std::cref(run_->supply), stop);
}

void Reducer::complete_supply(std::uint64_t digest) {
  if (run_->supply.has_note) return;
  ROOST_ASSERT(filled_ == terms_.floats);
  own_notes_.digest = digest;
  run_->supply.size = result().size();
  run_->supply.note = Bytes::copy_of(net::encode(own_notes_));
  run_->supply.has_note = true;
  exchange_.wake();
}

bool Reducer::reduce(const quorum::task::Reduce& task, std::uint64_t digest) {
  prepare(task, std::launch::deferred);
  if (!run_ || run_->attempt != task.attempt) return false;
  complete_supply(digest);
  const auto run = std::move(run_);
  try {
    notes_.clear();
    for (const Bytes& note : run->notes.get())
      notes_.push_back(net::decode<SeatNotes>(note.chars()));
  } catch (const Error& error) {
    if (error.kind() == Fault::aborted) return false;
    throw;
  }
  return true;
}

Bytes Reducer::place_replayed(const Bytes& sum) {
  if (!result_.gpu() || sum.size() != result().size()) return sum;
  stream_->finish();  // It follows all that reads the last round's sum.
  device::copy(result(), sum);
  return result();
}

std::vector<Bytes> Reducer::all_reduce(const quorum::Attempt& attempt, const quorum::MemberId& self,
                                       const Bytes& vector, device::StreamId writer, bool quantized,
                                       const std::optional<std::string>& note) {
  const auto [view, stop] = catch_up();
  if (!view || view->epoch != attempt.epoch) {
    throw Error(Fault::aborted, "the job's membership changed during the step");
  }
  const auto seat = static_cast<std::uint32_t>(view->index_of(self).value());
  const collective::Supply supply{vector.size(), Bytes::copy_of(note.value_or("")),
                                  note.has_value(), writer};
  collective::Terms terms{static_cast<std::uint32_t>(view->seats.size()),
                          {{{seat, seat + 1}, vector}},
                          vector,
                          quantized,
                          note.has_value()};
  try {
    return exchange_.all_reduce({attempt, note ? 1U : 0U, seat, std::move(terms)}, supply, stop);
  } catch (const Error&) {
    exchange_.let_go_of_nodes();
    throw;
  }
}

}  // namespace roost::replica
