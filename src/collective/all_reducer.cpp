#include "collective/all_reducer.hpp"

#include <thread>
#include <utility>

#include "base/hash.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "collective/launch_order.hpp"
#include "device/fatal.hpp"
#include "net/codec.hpp"

namespace roost::collective {
namespace {

constexpr Duration gpu_poll_interval = std::chrono::microseconds(20);
constexpr Duration longest_wait = std::chrono::seconds(1);

void throw_if_stopped(const std::stop_token& stop) {
  if (!stop.stop_requested()) return;
  throw Error(Fault::aborted, "the job's membership changed during an all-reduce");
}

}  // namespace

AllReducer::AllReducer(net::EventLoop& loop, const net::Address& address, net::Token token,
                       bool shares_memory, Transport::OnBroken on_broken, Duration link_timeout,
                       NcclSettings nccl)
    : transport_(loop, address, std::move(token), shares_memory, std::move(on_broken),
                 link_timeout),
      stage_(allocate(TreeReduce::stage_size())),
      nccl_(std::move(nccl)) {}

void AllReducer::enter(std::uint64_t epoch, const std::vector<Endpoint>& ranks) {
  connecting_ = {};
  transport_.enter(epoch, ranks);
  std::set<std::uint64_t> ids;
  for (const Endpoint& rank : ranks) ids.insert(rank.id);
  const bool has_newcomer = !std::ranges::includes(std::exchange(rank_ids_, ids), ids);
  for (const auto& [gpu, resources] : resources_) {
    if (!resources.reducer) continue;
    const Watchdog::Guard guard(*resources.watchdog);
    resources.reducer->on_new_ranks(has_newcomer);
  }
}

void AllReducer::connect_early(int gpu, std::uint32_t rank) {
  connecting_ = std::jthread([this, gpu, rank](const std::stop_token& stop) {
    const std::stop_callback on_stop(stop, [this] { wake(); });
    try {
      const DeviceResources& resources = resources_for(gpu);
      const InputProgress none;
      const Attempt before_all_rounds{epoch(), 0, 0};
      Operation operation{{before_all_rounds, 0, rank},
                          none,
                          {none, *resources.watching},
                          stop,
                          resources.watchdog.get()};
      const Watchdog::Guard guard(*resources.watchdog);
      sum_on_gpus(gpu, {.leaves = 1}, operation);
    } catch (const Error& error) {
      if (error.kind() != Fault::aborted) warn(error.what());
    }
  });
}

// An all-reduce feeds the watchdog at least every `longest_wait`, except while it aborts NCCL.
std::unique_ptr<Watchdog> AllReducer::watchdog_for(GpuReducer& reducer, int gpu) const {
  return std::make_unique<Watchdog>([&reducer, gpu, limits = nccl_](Duration stuck) {
    if (stuck > longest_wait + limits.timeout) reducer.interrupt();
    if (stuck <= longest_wait + limits.timeout + limits.abort_timeout) return;
    device::kill_process(
        text("GPU {} is stuck in a collective: its driver has not answered for {} s", gpu,
             in_seconds(stuck)));
  });
}

AllReducer::DeviceResources& AllReducer::resources_for(std::optional<int> gpu) {
  if (const auto known = resources_.find(gpu); known != resources_.end()) return known->second;
  DeviceResources made{device::at(gpu).make_stream()};
  if (gpu) {
    made.reducer = std::make_unique<GpuReducer>(*gpu, nccl_);
    made.watchdog = watchdog_for(*made.reducer, *gpu);
  }
  return resources_[gpu] = std::move(made);
}

SumPath AllReducer::path() const {
  const GpuReducer* reducer = newest_reducer_;
  return reducer == nullptr ? SumPath{} : reducer->path();
}

bool AllReducer::may_use_nccl(const ReduceArgs& args) const {
  return args.result.gpu() && !args.quantized && nccl_.is_allowed;
}

std::vector<Bytes> AllReducer::all_reduce(Call call, const InputProgress& input,
                                          const std::stop_token& stop) {
  ROOST_ASSERT(call.attempt.epoch == epoch());
  const ReduceArgs& args = call.args;
  // Quantized sums are meant for links so slow that staging through the host costs nothing.
  const bool stays_on_gpus = args.result.gpu() && !args.result.empty() && !args.quantized;
  const std::uint64_t kind = hash_of({call.kind, args.result.size(), args.doubles, args.leaves,
                                      args.quantized ? 1U : 0U, stays_on_gpus ? 1U : 0U});
  if (connecting_.joinable()) {
    // Connecting ends when a rank that has not called connect_early() sends anything newer. Only a
    // sum on GPUs is sure to make it do so.
    if (!stays_on_gpus) connecting_.request_stop();
    const std::stop_callback on_stop(
        stop, [source = connecting_.get_stop_source()]() mutable { source.request_stop(); });
    connecting_.join();
  }
  const DeviceResources& resources = resources_for(args.result.gpu());
  Operation operation{{call.attempt, kind, call.rank},
                      input,
                      {input, *resources.watching},
                      stop,
                      resources.watchdog.get()};
  std::optional<Watchdog::Guard> guard;
  if (resources.watchdog) guard.emplace(*resources.watchdog);
  // This runs on the thread that requests the stop, because the current thread may be stuck in the
  // driver behind a transfer to a dead peer.
  const std::stop_callback on_stop(stop, [&] {
    if (resources.reducer) resources.reducer->interrupt();
    wake();
  });
  if (stays_on_gpus) {
    if (auto notes = sum_on_gpus(args.result.gpu().value(), args, operation)) return *notes;
  }
  if (input.order != nullptr) input.order->launches_no_more();
  return sum_over_links(std::move(call.args), operation);
}

std::optional<std::vector<Bytes>> AllReducer::sum_on_gpus(int gpu, const ReduceArgs& args,
                                                          Operation& operation) {
  Transport::Header header = operation.header;
  header.is_agreement = true;
  const auto ranks = transport_.ranks();
  const auto broadcast = [&](const AgreementMessage& message) {
    const Bytes body = Bytes::copy_of(net::encode(message));
    for (std::uint32_t step = 1; step < ranks; ++step)
      transport_.send((header.from + step) % ranks, header, body);
  };
  const auto poll = [&](NcclAgreement& agreement) {
    while (!agreement.fallback_reason()) {
      const auto message =
          next_message(operation, std::bind_front(&NcclAgreement::awaits, &agreement));
      if (!message) return;
      agreement.on_message(message->header.from,
                           net::decode<AgreementMessage>(message->body.chars()));
    }
  };
  GpuReducer& reducer = *resources_for(gpu).reducer;
  newest_reducer_ = &reducer;
  return reducer.all_reduce(
      args, operation.input, operation.watch,
      {header.from, ranks, broadcast, poll, std::bind_front(&AllReducer::wait, this)});
}

std::vector<Bytes> AllReducer::sum_over_links(ReduceArgs args, Operation& operation) {
  const bool is_shared = args.scattered == nullptr && !args.nodes.empty() &&
                         transport_.is_shared(args.nodes.begin()->second);
  Transport::Header header = operation.header;
  TreeReduce reduce(header.from, transport_.topology(), std::move(args), stage_, is_shared,
                    [&](std::uint32_t to, const Piece& piece, Bytes body) {
                      header.piece = piece;
                      transport_.send(to, header, std::move(body));
                    });
  const Transport::Awaits awaits = [&](std::uint32_t rank) { return reduce.awaits(rank); };
  for (;;) {
    throw_if_stopped(operation.stop);
    reduce.widen_for(transport_.longest_round_trip());
    reduce.release(operation.watch.poll());
    if (operation.input.has_note) reduce.add_note(operation.input.note);
    if (reduce.done()) break;
    auto message = next_message(operation, awaits);
    if (!message) {
      wait(operation.watch.is_pending());
    } else if (!message->header.is_agreement) {
      reduce.receive(message->header.from, message->header.piece, std::move(message->body));
    }
  }
  return reduce.notes();
}

void AllReducer::wait(bool briefly) {
  transport_.wait(briefly ? Duration{} : longest_wait);
  if (briefly) std::this_thread::sleep_for(gpu_poll_interval);
}

std::optional<Transport::Message> AllReducer::next_message(const Operation& operation,
                                                           const Transport::Awaits& awaits) {
  throw_if_stopped(operation.stop);
  if (operation.watchdog != nullptr) operation.watchdog->feed();
  auto message = transport_.receive(operation.header.attempt, awaits);
  if (message && message->header.kind != operation.header.kind) {
    throw Error(Fault::protocol,
                "the replicas are at different points of the program; all must take the same "
                "steps, and make the same calls of once or of all-reduce in the same order, on the "
                "same kind of device");
  }
  return message;
}

}  // namespace roost::collective
