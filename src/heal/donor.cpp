#include "heal/donor.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "device/device.hpp"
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

void Donor::offer(const std::vector<quorum::Lesson>& lessons, Shipment snapshot) {
  settle();
  std::vector<std::uint64_t> ids;
  const std::scoped_lock lock(mutex_);
  for (const quorum::Lesson& lesson : lessons) {
    if (std::ranges::count(current_, lesson.id) == 0) continue;
    Feed& feed = feeds_[ids.emplace_back(lesson.id)];
    feed.stripe =
        static_cast<std::uint32_t>(std::ranges::find(lesson.donors, self_) - lesson.donors.begin());
    feed.stripes = static_cast<std::uint32_t>(lesson.donors.size());
    feed.link = net::Link::dial(
        loop_, lesson.intakes.at(rank_), token_,
        {.on_frame = [this, id = lesson.id](const net::LinkPtr&,
                                            const net::Frame& frame) { on_receipt(id, frame); },
         .on_broken = [this, id = lesson.id](const net::LinkPtr&,
                                             const Error& error) { on_broken(id, error); },
         .delivery_timeout = link_timeout_});
  }
  Memory spare = [bytes = std::exchange(spare_, {})](std::size_t /*size*/) mutable {
    return std::exchange(bytes, {});
  };
  copying_ = std::async(std::launch::async, &Donor::ship, this, ids, std::move(snapshot),
                        std::move(spare));
}

void Donor::prepare(std::size_t size, std::function<void(bool busy)> on_busy) {
  std::future<void> earlier;  // It has done all but end, and is waited for after the lock.
  const std::scoped_lock lock(mutex_);
  wants_spare_ = size > 0;
  if (!wants_spare_) spare_ = {};
  if (spare_.size() >= size || std::exchange(is_preparing_, true)) return;
  earlier = std::move(preparing_);
  preparing_ = std::async(std::launch::async, [this, size, on_busy = std::move(on_busy)] {
    on_busy(true);
    Bytes memory;
    try {
      memory = touched_memory(size);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): offer() will meet it too.
    }
    on_busy(false);
    const std::scoped_lock done(mutex_);
    is_preparing_ = false;
    if (wants_spare_) spare_ = std::move(memory);
  });
}

void Donor::settle() {
  if (copying_.valid()) copying_.get();
}

bool Donor::is_teaching() {
  const std::scoped_lock lock(mutex_);
  return !feeds_.empty();
}

void Donor::publish(const Shipment& update) {
  settle();
  std::unique_lock lock(mutex_);
  const std::vector<std::uint64_t> lessons = current_;
  if (feeds_.empty()) return;
  if (!recycler_) {
    recycler_.emplace(1, [](std::size_t size) { return device::cpu().allocate(size); });
  }
  const Memory recycled = std::bind_front(&Recycler::allocate, *recycler_);
  lock.unlock();
  ship(lessons, update, recycled);
}

void Donor::ship(const std::vector<std::uint64_t>& lessons, const Shipment& shipment,
                 const Memory& memory) {
  Notice notice{.state = shipment.state, .sizes = sizes_of(shipment.parts)};
  const Layout layout(notice.sizes);
  Bytes head;
  Bytes stripe;
  for (const std::uint64_t lesson : lessons) {
    std::unique_lock lock(mutex_);
    auto feed = feeds_.find(lesson);
    if (feed == feeds_.end()) continue;
    // Learners who came together have the same donors, and share one copy.
    if (notice.stripe != feed->second.stripe || notice.stripes != feed->second.stripes) {
      notice.stripe = feed->second.stripe;
      notice.stripes = feed->second.stripes;
      lock.unlock();
      head = notice.stripe == 0 ? shipment.head : Bytes();
      const Extent extent = layout.stripe(notice.stripe, notice.stripes);
      stripe = layout.cut(shipment.parts, extent, memory(extent.size));
      notice.checksum = checksum_of(head, stripe);
    } else {
      lock.unlock();
    }
    // To register it with a card can take seconds, and the heartbeats need the lock.
    notice.handle = exporter_.expose(stripe);
    lock.lock();
    feed = feeds_.find(lesson);
    if (feed == feeds_.end()) {
      withdraw(notice.handle.key);
      continue;
    }
    auto& [link, index, stripes, unread, snapshot_key] = feed->second;
    Backlog backlog;
    for (const auto& [key, handle] : unread) {
      if (key != snapshot_key) backlog = {backlog.count + 1, backlog.bytes + handle.size};
    }
    unread[notice.handle.key] = notice.handle;
    if (backlog.is_over()) {
      end_locked(lesson);
      continue;
    }
    notice.lesson = lesson;
    if (!snapshot_key) snapshot_key = notice.handle.key;
    link->send({net::encode(notice), head});
  }
}

void Donor::on_receipt(std::uint64_t lesson, const net::Frame& frame) {
  const auto receipt = net::decode<Receipt>(frame.head);
  const std::scoped_lock lock(mutex_);
  const auto feed = feeds_.find(lesson);
  if (feed == feeds_.end()) return;
  if (const auto read = feed->second.unread.extract(receipt.key)) withdraw(read.key());
}

void Donor::on_broken(std::uint64_t lesson, const Error& error) {
  std::unique_lock lock(mutex_);
  const auto feed = feeds_.find(lesson);
  if (feed == feeds_.end()) return;
  const auto& key = feed->second.snapshot_key;
  const bool delivered = key && !feed->second.unread.contains(*key);
  end_locked(lesson);
  lock.unlock();
  if (!delivered) on_undelivered_({lesson, text("a donor cannot reach it: {}", error.what())});
}

void Donor::keep_only(const std::vector<std::uint64_t>& lessons) {
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t lesson : std::exchange(current_, lessons)) {
    if (std::ranges::count(lessons, lesson) == 0) end_locked(lesson);
  }
}

void Donor::withdraw(std::uint64_t key) {
  // To end a registration takes long too.
  if (auto registration = exporter_.withdraw(key)) {
    std::thread([ending = std::move(registration)] {}).detach();
  }
}

void Donor::end_locked(std::uint64_t lesson) {
  const auto feed = feeds_.extract(lesson);
  if (!feed) return;
  if (feeds_.empty()) recycler_.reset();
  feed.mapped().link->close();
  for (const auto& [key, handle] : feed.mapped().unread) withdraw(key);
}

}  // namespace roost::heal
