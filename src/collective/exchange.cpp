#include "collective/exchange.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/hash.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "device/fatal.hpp"
#include "net/codec.hpp"
#include "net/shared_memory.hpp"

namespace roost::collective {
namespace {

constexpr Duration between_looks_at_gpu = std::chrono::microseconds(20);
constexpr Duration longest_wait = std::chrono::seconds(1);

void throw_if_stopped(const std::stop_token& stop) {
  if (!stop.stop_requested()) return;
  throw Error(Fault::aborted, "the job's membership changed during an all-reduce");
}

}  // namespace

Exchange::Exchange(net::EventLoop& loop, const net::Address& address, net::Token token,
                   bool shares_memory, OnBroken on_broken, Duration link_timeout,
                   const NcclSettings& nccl)
    : loop_(loop),
      token_(std::move(token)),
      on_broken_(std::move(on_broken)),
      link_timeout_(link_timeout),
      listener_(loop, address, token_, inbound_handlers()),
      local_listener_(loop, net::fresh_unix_address(), token_, inbound_handlers()),
      endpoint_{random_id(), listener_.address(), shares_memory ? net::local_domain() : "",
                local_listener_.address()},
      stage_(allocate(TreeReduce::stage_size())),
      nccl_(nccl) {}

net::LinkHandlers Exchange::inbound_handlers() {
  return {.on_frame = [this](const net::LinkPtr&, net::Frame frame) { on_frame(std::move(frame)); },
          .pump = &pump_,
          .bulk = true};
}

void Exchange::start() {
  listener_.start();
  local_listener_.start();
}

Bytes Exchange::allocate(std::size_t size) {
  return endpoint_.domain.empty() ? device::cpu().allocate(size) : regions_.allocate(size);
}

bool Exchange::is_near(const Endpoint& other) const {
  return !endpoint_.domain.empty() && other.domain == endpoint_.domain;
}

void Exchange::enter(std::uint64_t epoch, std::vector<Endpoint> ranks) {
  for (const Route& route : routes_) {
    if (route.link) route.link->close();
  }
  epoch_ = epoch;
  ranks_ = std::move(ranks);
  routes_.assign(ranks_.size(), {});
  auto stale = regions_.take_stale(epoch, [&](std::uint64_t owner) {
    return std::ranges::count(ranks_, owner, &Endpoint::id) > 0;
  });
  {
    const std::scoped_lock lock(mutex_);
    const auto current = parcels_.lower_bound({epoch, 0, 0});
    for (auto older = parcels_.begin(); older != current; ++older) {
      for (Parcel& parcel : older->second) stale.push_back(std::move(parcel.body));
    }
    parcels_.erase(parcels_.begin(), current);
    if (newest_epoch_ < epoch) reached_.clear();
    newest_epoch_ = std::max(newest_epoch_, epoch);
  }
  // The last to unmap a dead rank's memory waits for the kernel to free it.
  if (!stale.empty()) std::thread([stale = std::move(stale)] {}).detach();

  for (std::uint32_t peer = 0; peer < ranks_.size(); ++peer) {
    const Endpoint& other = ranks_[peer];
    if (other.id == endpoint_.id) continue;
    routes_[peer].near = is_near(other);
    routes_[peer].link = net::Link::dial(
        loop_, is_near(other) ? other.local_address : other.address, token_,
        {.on_frame = [](const net::LinkPtr&,
                        const net::Frame&) { throw Error(Fault::protocol, "unexpected reply"); },
         .on_broken =
             [this, epoch, peer, address = other.address](const net::LinkPtr&, const Error& error) {
               on_broken_(epoch, peer, {error.kind(), text("{}: {}", address, error.what())});
             },
         .delivery_timeout = link_timeout_});
  }
  for (const auto& [gpu, equipment] : equipment_) {
    if (!equipment.reducer) continue;
    const Watchdog::Guard guard(*equipment.watchdog);
    equipment.reducer->start_over();
  }
}

// An all-reduce feeds it at least once in `longest_wait`, except while it aborts NCCL.
std::unique_ptr<Watchdog> Exchange::watchdog_for(GpuReducer& reducer, int gpu) const {
  return std::make_unique<Watchdog>([&reducer, gpu, limits = nccl_](Duration stuck) {
    if (stuck > longest_wait + limits.timeout) reducer.interrupt();
    if (stuck <= longest_wait + limits.timeout + limits.abort_timeout) return;
    device::kill_process(
        text("GPU {} is stuck in a collective: its driver has not answered for {} s", gpu,
             in_seconds(stuck)));
  });
}

Exchange::Equipment& Exchange::equipment_for(std::optional<int> gpu) {
  if (const auto known = equipment_.find(gpu); known != equipment_.end()) return known->second;
  Equipment made{device::at(gpu).make_stream()};
  if (gpu) {
    made.reducer = std::make_unique<GpuReducer>(*gpu, nccl_);
    made.watchdog = watchdog_for(*made.reducer, *gpu);
  }
  return equipment_[gpu] = std::move(made);
}

SumPath Exchange::path() const {
  const GpuReducer* reducer = newest_reducer_;
  return reducer == nullptr ? SumPath{} : reducer->path();
}

bool Exchange::may_use_nccl(const Terms& terms) const {
  return terms.result.gpu() && !terms.quantized && nccl_.is_allowed;
}

std::vector<Bytes> Exchange::all_reduce(Call call, const Supply& supply,
                                        const std::stop_token& stop) {
  ROOST_ASSERT(call.attempt.epoch == epoch_);
  const Terms& terms = call.terms;
  // Eight bits are for links so slow that staging costs nothing.
  const bool stays_on_gpus = terms.result.gpu() && !terms.result.empty() && !terms.quantized;
  const std::uint64_t kind = hash_of({call.kind, terms.result.size(), terms.doubles, terms.leaves,
                                      terms.quantized ? 1U : 0U, stays_on_gpus ? 1U : 0U});
  const Equipment& equipment = equipment_for(terms.result.gpu());
  Operation operation{{call.attempt, kind, call.rank},
                      supply,
                      {supply, *equipment.watching},
                      stop,
                      equipment.watchdog.get()};
  std::optional<Watchdog::Guard> guard;
  if (equipment.watchdog) guard.emplace(*equipment.watchdog);
  // On the thread that stops it, since this one may be stuck behind a move to a dead peer.
  const std::stop_callback on_stop(stop, [&] {
    if (equipment.reducer) equipment.reducer->interrupt();
    wake();
  });
  if (auto notes = stays_on_gpus ? sum_on_gpus(terms, operation) : std::nullopt) return *notes;
  return sum_over_links(std::move(call.terms), operation);
}

std::optional<std::vector<Bytes>> Exchange::sum_on_gpus(const Terms& terms, Operation& operation) {
  Label label = operation.label;
  label.is_word = true;
  const auto ranks = static_cast<std::uint32_t>(ranks_.size());
  const auto tell_others = [&](const Word& word) {
    const Bytes body = Bytes::copy_of(net::encode(word));
    for (std::uint32_t step = 1; step < ranks; ++step)
      send((label.from + step) % ranks, label, body);
  };
  const auto listen = [&](Accord& accord) {
    while (!accord.declined()) {
      const auto parcel = next_parcel(operation, std::bind_front(&Accord::awaits, &accord));
      if (!parcel) return;
      accord.hear(parcel->label.from, net::decode<Word>(parcel->body.chars()));
    }
  };
  GpuReducer& reducer = *equipment_for(terms.result.gpu()).reducer;
  newest_reducer_ = &reducer;
  return reducer.all_reduce(
      terms, operation.supply, operation.watch,
      {label.from, ranks, tell_others, listen, std::bind_front(&Exchange::wait, this)});
}

std::vector<Bytes> Exchange::sum_over_links(Terms terms, Operation& operation) {
  using enum TreeReduce::Addends;
  auto addends = sent;
  if (std::ranges::any_of(routes_, &Route::near) && !terms.nodes.empty()) {
    addends = regions_.locate(terms.nodes.begin()->second) ? lent : staged;
  }
  Label label = operation.label;
  TreeReduce reduce(label.from, static_cast<std::uint32_t>(ranks_.size()), std::move(terms), stage_,
                    addends, [&](std::uint32_t to, const Piece& piece, Bytes body) {
                      label.piece = piece;
                      send(to, label, std::move(body));
                    });
  const Awaits awaits = [&](std::uint32_t rank) { return reduce.awaits(rank); };
  for (;;) {
    throw_if_stopped(operation.stop);
    reduce.release(operation.watch.poll());
    if (operation.supply.has_note) reduce.add_note(operation.supply.note);
    if (reduce.done()) break;
    auto parcel = next_parcel(operation, awaits);
    if (!parcel) {
      wait(operation.watch.is_pending());
    } else if (!parcel->label.is_word) {
      reduce.receive(parcel->label.from, parcel->label.piece, std::move(parcel->body));
    }
  }
  std::vector<Bytes> notes;
  for (const auto& [from, note] : reduce.notes()) notes.push_back(note);
  return notes;
}

void Exchange::wait(bool briefly) {
  pump_.wait(doorbell_, briefly ? Duration{} : longest_wait);
  if (briefly) std::this_thread::sleep_for(between_looks_at_gpu);
}

void Exchange::let_go_of_nodes() {
  for (const Route& route : routes_) {
    if (route.link) route.link->copy_queued_bodies();
  }
}

void Exchange::send(std::uint32_t to, Label label, Bytes body) {
  Route& route = routes_.at(to);
  SharedFd file;
  if (auto location = route.near ? regions_.locate(body) : std::nullopt) {
    label.place = location->place;
    if (route.regions_sent.insert(location->place.region).second) file = std::move(location->file);
    body = {};
  }
  route.link->send({net::encode(label), std::move(body), std::move(file)});
}

// On whichever thread reads.
void Exchange::on_frame(net::Frame frame) {
  Parcel parcel{net::decode<Label>(frame.head), std::move(frame.body)};
  const Attempt attempt = parcel.label.attempt;
  const std::scoped_lock lock(mutex_);
  if (attempt.epoch < newest_epoch_) return;
  if (std::exchange(newest_epoch_, attempt.epoch) != attempt.epoch) {
    parcels_.clear();
    reached_.clear();
  }
  if (const auto& place = parcel.label.place) {
    parcel.body = regions_.resolve(*place, frame.descriptor, attempt.epoch);
  }
  reached_[parcel.label.from] = attempt;
  parcels_[attempt].push_back(std::move(parcel));
  wake();
}

std::optional<Exchange::Parcel> Exchange::next_parcel(const Operation& operation,
                                                      const Awaits& awaits) {
  throw_if_stopped(operation.stop);
  if (operation.watchdog != nullptr) operation.watchdog->feed();
  const Attempt& attempt = operation.label.attempt;
  const std::scoped_lock lock(mutex_);
  parcels_.erase(parcels_.begin(), parcels_.lower_bound(attempt));
  if (const auto queue = parcels_.find(attempt);
      queue != parcels_.end() && !queue->second.empty()) {
    Parcel parcel = std::move(queue->second.front());
    queue->second.pop_front();
    if (parcel.label.kind == operation.label.kind) return parcel;
    throw Error(Fault::protocol,
                "the replicas are at different points of the program; all must take the same "
                "steps, and make the same calls of once or of all-reduce in the same order, on the "
                "same kind of device");
  }
  // A link keeps its order, so nothing more will come from such a rank.
  for (const auto& [rank, reached] : reached_) {
    if (reached.epoch == attempt.epoch && reached > attempt && rank < ranks_.size() &&
        awaits(rank)) {
      throw Error(Fault::aborted, "another replica has given up an all-reduce");
    }
  }
  return std::nullopt;
}

}  // namespace roost::collective
