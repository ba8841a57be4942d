#include "collective/exchange.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/hash.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"
#include "net/shared_memory.hpp"

namespace roost::collective {

Exchange::Exchange(net::EventLoop& loop, const net::Address& address, net::Token token,
                   bool shares_memory, OnBroken on_broken, Duration link_timeout)
    : loop_(loop),
      token_(std::move(token)),
      on_broken_(std::move(on_broken)),
      link_timeout_(link_timeout),
      listener_(loop, address, token_, inbound_handlers()),
      local_listener_(loop, net::fresh_unix_address(), token_, inbound_handlers()),
      endpoint_{random_id(), listener_.address(), shares_memory ? net::local_domain() : "",
                local_listener_.address()},
      stage_(allocate(TreeReduce::stage_size())) {}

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
}

std::vector<Bytes> Exchange::all_reduce(Call call, const Supply& supply,
                                        const std::stop_token& stop) {
  ROOST_ASSERT(call.attempt.epoch == epoch_);
  const Terms& terms = call.terms;
  const std::uint64_t kind =
      hash_of({call.kind, terms.result.size(), terms.leaves, terms.quantized ? 1U : 0U});
  const bool stages_addends = std::ranges::any_of(routes_, &Route::near) && !terms.nodes.empty() &&
                              !regions_.locate(terms.nodes.begin()->second);
  TreeReduce reduce(device::cpu(), call.rank, static_cast<std::uint32_t>(ranks_.size()),
                    std::move(call.terms), stage_, stages_addends,
                    [&](std::uint32_t to, const Piece& piece, Bytes body) {
                      send(to, {call.attempt, kind, call.rank, piece}, std::move(body));
                    });
  const std::stop_callback on_stop(stop, [this] { wake(); });
  while (!stop.stop_requested()) {
    reduce.release(supply.size);
    if (supply.has_note) reduce.add_note(supply.note);
    if (reduce.done()) {
      std::vector<Bytes> notes;
      for (const auto& [from, note] : reduce.notes()) notes.push_back(note);
      return notes;
    }
    auto parcel = next_parcel(call.attempt, reduce);
    if (!parcel) {
      pump_.wait(doorbell_, std::chrono::seconds(1));
    } else if (parcel->label.kind == kind) {
      reduce.receive(parcel->label.from, parcel->label.piece, std::move(parcel->body));
    } else {
      throw Error(Fault::protocol,
                  "the replicas are at different points of the program; all must take the same "
                  "steps, and make the same calls of once or of all-reduce in the same order");
    }
  }
  throw Error(Fault::aborted, "the job's membership changed during an all-reduce");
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

std::optional<Exchange::Parcel> Exchange::next_parcel(const Attempt& attempt,
                                                      const TreeReduce& reduce) {
  const std::scoped_lock lock(mutex_);
  parcels_.erase(parcels_.begin(), parcels_.lower_bound(attempt));
  if (const auto queue = parcels_.find(attempt);
      queue != parcels_.end() && !queue->second.empty()) {
    Parcel parcel = std::move(queue->second.front());
    queue->second.pop_front();
    return parcel;
  }
  // A link keeps its order, so nothing more will come from such a rank.
  for (const auto& [rank, reached] : reached_) {
    if (reached.epoch == attempt.epoch && reached > attempt && rank < ranks_.size() &&
        reduce.awaits(rank)) {
      throw Error(Fault::aborted, "another replica has given up an all-reduce");
    }
  }
  return std::nullopt;
}

}  // namespace roost::collective
