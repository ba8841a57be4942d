#include "heal/donor.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::heal {

Donor::Donor(net::EventLoop& loop, const net::Address& address, const net::Token& token,
             quorum::MemberId self, std::uint32_t rank, OnUndelivered on_undelivered,
             Duration link_timeout, rdma::Paths paths)
    : loop_(loop),
      token_(token),
      self_(self),
      rank_(rank),
      on_undelivered_(std::move(on_undelivered)),
      link_timeout_(link_timeout),
      exporter_(loop, address, token, std::move(paths)) {}

void Donor::send_snapshot(const std::vector<quorum::StateTransfer>& transfers, Payload snapshot) {
  wait_for_snapshot();
  std::vector<std::uint64_t> ids;
  const std::scoped_lock lock(mutex_);
  for (const quorum::StateTransfer& transfer : transfers) {
    if (std::ranges::count(current_, transfer.id) == 0) continue;
    Outgoing& outgoing = outgoing_[ids.emplace_back(transfer.id)];
    outgoing.stripe = static_cast<std::uint32_t>(std::ranges::find(transfer.donors, self_) -
                                                 transfer.donors.begin());
    outgoing.stripes = static_cast<std::uint32_t>(transfer.donors.size());
    outgoing.link = net::Link::dial(
        loop_, transfer.heal_addresses.at(rank_), token_,
        {.on_frame = [this, id = transfer.id](const net::LinkPtr&,
                                              const net::Frame& frame) { on_ack(id, frame); },
         .on_broken = [this, id = transfer.id](const net::LinkPtr&,
                                               const Error& error) { on_broken(id, error); },
         .delivery_timeout = link_timeout_});
  }
  Memory spare = [bytes = std::exchange(spare_, {})](std::size_t /*size*/) mutable {
    return std::exchange(bytes, {});
  };
  copying_ = std::async(std::launch::async, &Donor::send_stripes, this, ids, std::move(snapshot),
                        std::move(spare));
}

void Donor::prepare(std::size_t size, std::function<void(bool busy)> on_busy) {
  // The previous task has all but ended. It is waited for after the lock is released.
  std::future<void> earlier;
  const std::scoped_lock lock(mutex_);
  wants_spare_ = size > 0;
  if (!wants_spare_) spare_ = {};
  if (spare_.size() >= size || std::exchange(is_preparing_, true)) return;
  earlier = std::move(preparing_);
  preparing_ = std::async(std::launch::async, [this, size, on_busy = std::move(on_busy)] {
    on_busy(true);
    Bytes memory;
    try {
      memory = prefaulted_memory(size);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): sending will fail too.
    }
    on_busy(false);
    const std::scoped_lock done(mutex_);
    is_preparing_ = false;
    if (wants_spare_) spare_ = std::move(memory);
  });
}

void Donor::wait_for_snapshot() {
  if (copying_.valid()) copying_.get();
}

bool Donor::is_donating() {
  const std::scoped_lock lock(mutex_);
  return !outgoing_.empty();
}

void Donor::publish(const Payload& update) {
  wait_for_snapshot();
  std::unique_lock lock(mutex_);
  const std::vector<std::uint64_t> transfers = current_;
  if (outgoing_.empty()) return;
  if (!buffer_pool_) buffer_pool_ = host_memory(1);
  const Memory recycled = std::bind_front(&BufferPool::allocate, *buffer_pool_);
  lock.unlock();
  send_stripes(transfers, update, recycled);
}

void Donor::send_stripes(const std::vector<std::uint64_t>& transfers, const Payload& payload,
                         const Memory& memory) {
  StripeReady ready{.state = payload.state, .sizes = sizes_of(payload.parts)};
  const Layout layout(ready.sizes);
  Bytes head;
  Bytes stripe;
  for (const std::uint64_t transfer : transfers) {
    std::unique_lock lock(mutex_);
    auto outgoing = outgoing_.find(transfer);
    if (outgoing == outgoing_.end()) continue;
    // Learners that joined together have the same donors, and so share one copy.
    if (ready.stripe != outgoing->second.stripe || ready.stripes != outgoing->second.stripes) {
      ready.stripe = outgoing->second.stripe;
      ready.stripes = outgoing->second.stripes;
      lock.unlock();
      head = ready.stripe == 0 ? payload.head : Bytes();
      const Extent extent = layout.stripe(ready.stripe, ready.stripes);
      stripe = layout.cut(payload.parts, extent, memory(extent.size));
      ready.checksum = checksum_of(head, stripe);
    } else {
      lock.unlock();
    }
    // Registering memory with a NIC can take seconds, and heartbeats need the lock meanwhile.
    ready.handle = exporter_.expose(stripe);
    lock.lock();
    outgoing = outgoing_.find(transfer);
    if (outgoing == outgoing_.end()) {
      withdraw(ready.handle.key);
      continue;
    }
    auto& [link, index, stripes, unread, snapshot_key, snapshot_bytes] = outgoing->second;
    Backlog backlog{.snapshot_bytes = snapshot_bytes};
    for (const auto& [key, handle] : unread) {
      if (key != snapshot_key) backlog.add(handle.size);
    }
    unread[ready.handle.key] = ready.handle;
    if (backlog.is_over()) {
      end_locked(transfer);
      continue;
    }
    ready.transfer = transfer;
    if (!snapshot_key) {
      snapshot_key = ready.handle.key;
      snapshot_bytes = layout.size();
    }
    link->send({net::encode(ready), head});
  }
}

void Donor::on_ack(std::uint64_t transfer, const net::Frame& frame) {
  const auto ack = net::decode<StripeAck>(frame.head);
  const std::scoped_lock lock(mutex_);
  const auto outgoing = outgoing_.find(transfer);
  if (outgoing == outgoing_.end()) return;
  if (const auto read = outgoing->second.unread.extract(ack.key)) withdraw(read.key());
}

void Donor::on_broken(std::uint64_t transfer, const Error& error) {
  std::unique_lock lock(mutex_);
  const auto outgoing = outgoing_.find(transfer);
  if (outgoing == outgoing_.end()) return;
  const auto& key = outgoing->second.snapshot_key;
  const bool delivered = key && !outgoing->second.unread.contains(*key);
  end_locked(transfer);
  lock.unlock();
  if (!delivered) on_undelivered_({transfer, text("a donor cannot reach it: {}", error.what())});
}

void Donor::keep_only(const std::vector<std::uint64_t>& transfers) {
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t transfer : std::exchange(current_, transfers)) {
    if (std::ranges::count(transfers, transfer) == 0) end_locked(transfer);
  }
}

void Donor::withdraw(std::uint64_t key) {
  // Deregistering memory is slow, so it happens on another thread.
  if (auto registration = exporter_.withdraw(key)) {
    std::thread([ending = std::move(registration)] {}).detach();
  }
}

void Donor::end_locked(std::uint64_t transfer) {
  const auto outgoing = outgoing_.extract(transfer);
  if (!outgoing) return;
  if (outgoing_.empty()) buffer_pool_.reset();
  outgoing.mapped().link->close();
  for (const auto& [key, handle] : outgoing.mapped().unread) withdraw(key);
}

}  // namespace roost::heal
