#include "replica/reducer.hpp"

#include <algorithm>
#include <utility>

#include "net/codec.hpp"

namespace roost::replica {
namespace {

// For a smaller vector, starting a thread costs more than the overlap saves.
constexpr std::size_t worth_overlapping = std::size_t{1} << 20;
// How long a backward pass waits for those of the other replicas: to begin, and then to catch up.
// It then goes on without overlap, so that the lighthouse can tell who is late.
constexpr Duration wait_to_begin = std::chrono::seconds(1);
constexpr Duration wait_to_catch_up = std::chrono::seconds(10);

}  // namespace

Reducer::Reducer(net::EventLoop& loop, const net::Address& address, const net::Token& token,
                 const ReducerSettings& settings, RankLeader& leader)
    : leader_(leader),
      all_reducer_(
          loop, address, token, settings.shares_memory,
          [&leader](std::uint64_t epoch, std::uint32_t voter_index, const Error& error) {
            leader.report_event(RankLeader::Unreachable{epoch, voter_index, error.what()});
          },
          settings.link_timeout, settings.nccl),
      shares_(settings.shares),
      stream_(device::at(settings.gpu).make_stream()),
      sums_(*stream_, shares_,
            [this] {
              return result_.gpu() ? device::at(result_.gpu()).allocate(result_.size())
                                   : all_reducer_.allocate(result_.size());
            }),
      result_(device::at(settings.gpu).allocate(settings.floats * sizeof(float))) {
  if (settings.gpu) all_reducer_.prepare(*settings.gpu);
}

RankLeader::CurrentView Reducer::sync_with_view() {
  RankLeader::CurrentView current_view = leader_.current_view();
  if (!current_view.view || current_view.view->epoch == all_reducer_.epoch()) return current_view;
  // This waits for the run, but only briefly, since the end of its view has stopped it.
  run_.reset();
  std::vector<collective::Endpoint> endpoints;
  for (const quorum::Voter& voter : current_view.view->voters) {
    endpoints.push_back(voter.ranks.at(leader_.group().rank()));
  }
  all_reducer_.enter(current_view.view->epoch, endpoints);
  const auto own = std::ranges::find(endpoints, endpoint().id, &collective::Endpoint::id);
  if (uses_nccl_ && own != endpoints.end() && endpoints.size() > 1) {
    all_reducer_.connect_early(result_.gpu().value(),
                               static_cast<std::uint32_t>(own - endpoints.begin()));
  }
  return current_view;
}

void Reducer::begin(const RoundSpec& spec) {
  if (spec.floats > result_.size() / sizeof(float)) {
    stream_->finish();
    for (const Bytes& vector : sums_.take_vectors()) all_reducer_.free(vector);
    const device::Device& device = device::at(std::exchange(result_, {}).gpu());
    result_ = device.allocate(spec.floats * sizeof(float));
  }
  spec_ = spec;
  if (spec.floats > 0) {
    uses_nccl_ = all_reducer_.may_use_nccl({.result = result(), .quantized = spec.quantized});
  }
  stream_->follow(spec.stream);
  lent_.reset();
  filled_ = spec.floats;
  sums_.begin_round(spec.floats * sizeof(float), spec.doubles);
}

Addend Reducer::open(std::uint32_t share, bool can_lend) {
  sync_with_view();
  if (can_lend && sums_.nodes().empty()) lent_.emplace();
  const auto [vector, adds] = sums_.open(share);
  filled_ = 0;
  return {vector, adds, lent_.has_value()};
}

void Reducer::take_lent() {
  if (!lent_) return;
  sync_with_view();
  lent_.value().copy_to(sums_.nodes().begin()->second, 0);
  lent_.reset();
}

void Reducer::filled(std::size_t floats, device::StreamId writer) {
  stream_->follow(writer);
  sums_.filled(floats * sizeof(float));
  filled_ = floats;
  if (!run_ || !run_->overlaps) return;
  run_->input.size = floats * sizeof(float);
  all_reducer_.wake();
  if (run_->input.order == nullptr) return;
  run_->overlaps = run_->order.await_launches(floats * sizeof(float), wait_to_catch_up);
}

void Reducer::launch(const quorum::task::Reduce& task, const std::optional<Ballot>& ballot) {
  if (uses_nccl_ && leader_.group().size() > 1) {
    // Nothing else could be ordered against torch's NCCL.
    if (!ballot && spec_.in_lockstep) launch_in_order(task);
    return;
  }
  if (!ballot && result().size() < worth_overlapping) return;
  prepare(task, std::launch::async);
  if (run_ && run_->attempt == task.attempt && ballot) complete_input(*ballot);
}

// See LaunchOrder. No wait can form a circle if all ranks of a replica decide alike.
void Reducer::launch_in_order(const quorum::task::Reduce& task) {
  if (result().size() >= worth_overlapping) prepare(task, std::launch::async, true);
  const bool is_ready = run_ && run_->order.await_consent(wait_to_begin);
  const auto answers = leader_.group().all_gather(is_ready ? "ready" : "");
  if (run_) run_->overlaps = !answers.empty() && std::ranges::none_of(answers, &std::string::empty);
}

void Reducer::prepare(const quorum::task::Reduce& task, std::launch where, bool in_order) {
  const auto [view, stop] = sync_with_view();
  if (run_ || !view || view->epoch != task.attempt.epoch) return;
  collective::ReduceArgs args{shares_,
                              sums_.nodes(),
                              result(),
                              spec_.quantized,
                              true,
                              spec_.doubles,
                              lent_ ? &*lent_ : nullptr};
  if (!spec_.dealt) {
    args.leaves = static_cast<std::uint32_t>(view->voters.size());
    if (auto own = args.nodes.extract({0, 1})) {
      args.nodes.emplace(collective::ShareRange{task.voter_index, task.voter_index + 1},
                         own.mapped());
    }
  }
  run_ = std::make_unique<Run>();
  run_->attempt = task.attempt;
  run_->input.stream = stream_->id();
  run_->input.order = in_order ? &run_->order : nullptr;
  const collective::AllReducer::Call call{task.attempt, spec_.kind, task.voter_index, args};
  run_->notes = std::async(where, [this, call, &run = *run_, stop] {
    try {
      return all_reducer_.all_reduce(call, run.input, stop);
    } catch (...) {
      run.order.launches_no_more();
      throw;
    }
  });
}

void Reducer::complete_input(const Ballot& ballot) {
  if (run_->input.has_note) return;
  ROOST_ASSERT(filled_ == spec_.floats);
  run_->input.size = result().size();
  run_->input.note = Bytes::copy_of(net::encode(ballot));
  run_->input.has_note = true;
  all_reducer_.wake();
}

bool Reducer::reduce(const quorum::task::Reduce& task, const Ballot& ballot) {
  prepare(task, std::launch::deferred);
  if (!run_ || run_->attempt != task.attempt) return false;
  complete_input(ballot);
  const auto run = std::move(run_);
  try {
    ballots_.clear();
    for (const Bytes& note : run->notes.get())
      ballots_.push_back(net::decode<Ballot>(note.chars()));
  } catch (const Error& error) {
    if (error.kind() == Fault::aborted) return false;
    throw;
  }
  return true;
}

Bytes Reducer::place_replayed(const Bytes& sum) {
  if (!result_.gpu() || sum.size() != result().size()) return sum;
  stream_->finish();  // This stream is ordered after all work that reads the last round's sum.
  device::copy(result(), sum);
  return result();
}

std::vector<Bytes> Reducer::all_reduce(const quorum::Attempt& attempt, const quorum::MemberId& self,
                                       const Bytes& vector, device::StreamId writer, bool quantized,
                                       const std::optional<std::string>& note) {
  const auto [view, stop] = sync_with_view();
  if (!view || view->epoch != attempt.epoch) {
    throw Error(Fault::aborted, "the job's membership changed during the step");
  }
  const auto index = static_cast<std::uint32_t>(view->index_of(self).value());
  const collective::InputProgress input{vector.size(), Bytes::copy_of(note.value_or("")),
                                        note.has_value(), writer};
  collective::ReduceArgs args{static_cast<std::uint32_t>(view->voters.size()),
                              {{{index, index + 1}, vector}},
                              vector,
                              quantized,
                              note.has_value()};
  try {
    return all_reducer_.all_reduce({attempt, note ? 1U : 0U, index, std::move(args)}, input, stop);
  } catch (const Error&) {
    all_reducer_.release_inputs();
    throw;
  }
}

}  // namespace roost::replica
