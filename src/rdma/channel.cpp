#include "rdma/channel.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/log.hpp"
#include "base/text.hpp"

namespace roost::rdma {
namespace {

constexpr std::size_t carried_piece = std::size_t{2} << 20;
constexpr std::size_t pieces_in_flight = 16;
// Between two of these, the caller's patience and the owner's life are checked.
constexpr std::size_t copied_piece = std::size_t{16} << 20;
constexpr std::size_t pins_at_once = 256;
constexpr Duration longest_probe = std::chrono::milliseconds(500);
constexpr Duration rest_after_failure = std::chrono::minutes(5);

Range range_of(const Transfer& transfer) {
  return {transfer.remote.key, transfer.offset, transfer.local.size(), transfer.direction};
}

using Group = std::span<const Transfer>;

// The first transfer, with those after it that go on through the same buffer in the host's memory.
Group first_group(std::span<const Transfer> transfers) {
  const Transfer& first = transfers.front();
  std::size_t count = 1;
  std::size_t size = first.local.size();
  for (; count < std::min(transfers.size(), most_copied_together); ++count) {
    const Transfer& last = transfers[count - 1];
    const Transfer& next = transfers[count];
    size += next.local.size();
    if (first.remote.is_on_gpu || first.local.gpu() || next.local.gpu() ||
        next.remote.key != first.remote.key || next.direction != first.direction ||
        next.offset < last.offset + last.local.size() || size > copied_piece) {
      break;
    }
  }
  return transfers.first(count);
}

Range range_around(Group group) {
  Range range = range_of(group.front());
  range.size = group.back().offset + group.back().local.size() - range.offset;
  return range;
}

void warn_once_of_tcp(const net::Address& owner, const std::string& cause) {
  static std::atomic<bool> has_warned = false;
  if (!has_warned.exchange(true)) warn(text("using TCP in place of verbs to {}: {}", owner, cause));
}

// The local end of a piece, for what reaches only the host's memory.
class Leg {
 public:
  Leg(Direction direction, Bytes local)
      : local_(std::move(local)),
        is_landing_(direction == Direction::read && local_.gpu()),
        on_host_(is_landing_ ? Bytes::allocate(local_.size()) : device::on_host(local_)) {}

  const Bytes& on_host() const { return on_host_; }
  void finish() const {
    if (is_landing_) device::copy(local_, on_host_);
  }

 private:
  Bytes local_;
  bool is_landing_;
  Bytes on_host_;
};

// A process that brings no GPU memory of its own is not made to open a GPU.
std::optional<Bytes> reach_on_gpu(const ProcessCard& owner, const Reply& pinned,
                                  const Bytes& local) {
  if (pinned.gpu && owner.pid == ::getpid()) {
    auto* const start = reinterpret_cast<std::byte*>(pinned.address);  // NOLINT(*-no-int-to-ptr)
    return Bytes::at(pinned.gpu, nullptr, {start, local.size()});
  }
  if (!pinned.mapping || pinned.mapping->size != local.size()) return std::nullopt;
  return device::at(local.gpu()).map(*pinned.mapping);
}

// Two cards need not be on one fabric. To find that out takes seconds, so it is remembered.
void probe(QueuePair& queues, const QueueAddress& other, const std::function<void()>& check) {
  static std::mutex mutex;
  static std::map<std::pair<std::uint64_t, std::uint64_t>, Time> silent_until;
  const std::pair card(other.subnet, other.interface);
  const Time began = Clock::now();
  if (const std::scoped_lock lock(mutex);
      silent_until.contains(card) && began < silent_until[card]) {
    throw Error(Fault::disconnected, "its card has lately not answered");
  }
  try {
    const Transfer nothing{Direction::write};
    queues.run({&nothing, 1}, check);
  } catch (const Error&) {
    // An error that comes sooner is the caller's haste, or the owner's end.
    const std::scoped_lock lock(mutex);
    if (Clock::now() - began > longest_probe) silent_until[card] = began + rest_after_failure;
    throw;
  }
}

}  // namespace

Channel::Channel(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
                 Paths paths)
    : owner_(owner),
      paths_(std::move(paths)),
      conversation_(loop, owner, token),
      why_no_verbs_(paths_.why_no_nic) {}

Path Channel::run(std::span<const Transfer> transfers, const Patience& patience) {
  try {
    for (const Transfer& each : transfers) {
      if (each.remote.address != owner_) throw Error(Fault::protocol, "it has another owner");
      throw_if_refused(judge(range_of(each), each.remote.size, each.remote.writable));
    }
    if (std::ranges::all_of(transfers, &Bytes::empty, &Transfer::local)) return Path::same_host;
    if (paths_.same_host && !std::exchange(has_greeted_, true)) greet(patience);
    std::vector<Transfer> rest;
    if (neighbour_) {
      transfers = rest = copy_directly(transfers, patience);
      if (rest.empty()) return Path::same_host;
    }
    if (paths_.nic && !queues_ && Clock::now() >= next_try_) try_verbs(patience);
    conversation_.check(patience);
    if (leave_to_nic(transfers, patience)) return Path::verbs;
    if (!paths_.tcp) {
      throw Error(Fault::system, text("TCP is not allowed, and verbs is off: {}", why_no_verbs_));
    }
    if (paths_.nic && !neighbour_) warn_once_of_tcp(owner_, why_no_verbs_);
    carry(transfers, patience);
    return Path::tcp;
  } catch (const Error& error) {
    fail(error);
  }
}

void Channel::drop(std::uint64_t key, const Patience& patience) {
  try {
    conversation_.ask(Drop{key});
    conversation_.next_reply(patience);
  } catch (const Error& error) {
    fail(error);
  }
}

void Channel::fail(const Error& error) {
  queues_.reset();
  conversation_.end();
  throw Error(error.kind(), text("cannot use the buffer at {}: {}", owner_, error.what()));
}

void Channel::greet(const Patience& patience) {
  conversation_.ask(Hello{});
  neighbour_ = conversation_.next_reply(patience).process;
  if (neighbour_ && !neighbour_->is_within_reach()) neighbour_.reset();
}

void Channel::try_verbs(const Patience& patience) {
  next_try_ = Clock::now() + rest_after_failure;
  try {
    queues_ = paths_.nic->make_queue_pair();
    conversation_.ask(ConnectQueues{queues_->address()});
    const Reply reply = conversation_.next_reply(patience);
    if (!reply.queues) throw Error(Fault::system, text("at the owner, {}", reply.trouble));
    queues_->connect(*reply.queues);
    probe(*queues_, *reply.queues, [&] { conversation_.check(patience); });
  } catch (const Error& error) {
    if (conversation_.unanswered() > 0) throw;
    queues_.reset();
    why_no_verbs_ = error.what();
  }
}

std::vector<Transfer> Channel::copy_directly(std::span<const Transfer> transfers,
                                             const Patience& patience) {
  std::vector<Transfer> rest;
  while (!transfers.empty()) {
    conversation_.check(patience);
    std::vector<Group> groups;
    while (!transfers.empty() && groups.size() < pins_at_once) {
      transfers = transfers.subspan(groups.emplace_back(first_group(transfers)).size());
      conversation_.ask(Pin{range_around(groups.back())});
    }
    for (const Group group : groups) {
      const Reply pinned = conversation_.next_reply(patience);
      if (group.size() > 1) {
        conversation_.check(patience);
        neighbour_.value().copy_together(group, pinned.address - group.front().offset);
      } else if (!copy_pinned(group.front(), pinned, patience)) {
        rest.push_back(group.front());
      }
    }
    conversation_.ask(Unpin{});
  }
  return rest;
}

bool Channel::copy_pinned(const Transfer& transfer, const Reply& pinned, const Patience& patience) {
  const Bytes& local = transfer.local;
  const bool reads = transfer.direction == Direction::read;
  const ProcessCard& owner = neighbour_.value();
  const std::optional<Bytes> mapped = reach_on_gpu(owner, pinned, local);
  if (pinned.gpu && !mapped) return local.empty();
  for (std::size_t done = 0; done < local.size(); done += copied_piece) {
    conversation_.check(patience);
    const Bytes piece = local.slice(done, std::min(copied_piece, local.size() - done));
    if (mapped) {
      const Bytes theirs = mapped->slice(done, piece.size());
      device::copy(reads ? piece : theirs, reads ? theirs : piece);
    } else {
      const Leg leg(transfer.direction, piece);
      owner.copy(transfer.direction, pinned.address + done, leg.on_host());
      leg.finish();
    }
  }
  return true;
}

bool Channel::leave_to_nic(std::span<const Transfer> transfers, const Patience& patience) {
  if (!queues_) return false;
  const auto is_unreachable = [](const Transfer& each) {
    return !each.remote.registered && !each.local.empty();
  };
  if (std::ranges::any_of(transfers, is_unreachable)) {
    why_no_verbs_ = "its owner could not register it";
    return false;
  }
  try {
    queues_->run(transfers, [&] { conversation_.check(patience); });
    return true;
  } catch (const Error& error) {
    why_no_verbs_ = error.what();
    if (error.kind() == Fault::limit) return false;
    if (error.kind() == Fault::timeout || error.kind() == Fault::aborted) throw;
    // A card says only that it was not let in, or got no answer. The owner knows why.
    for (const Transfer& each : transfers) {
      conversation_.ask(Pin{range_of(each)});
      conversation_.ask(Unpin{});
      conversation_.next_reply(patience);
    }
    try_verbs(patience);  // Also ends the owner's queue pair, so that no late packet lands.
    return false;
  }
}

void Channel::carry(std::span<const Transfer> transfers, const Patience& patience) {
  std::deque<Leg> in_flight;
  const auto land_one = [&] {
    conversation_.next_reply(patience);
    in_flight.front().finish();
    in_flight.pop_front();
  };
  for (const Transfer& each : transfers) {
    const bool reads = each.direction == Direction::read;
    for (std::size_t done = 0; done < each.local.size(); done += carried_piece) {
      if (in_flight.size() == pieces_in_flight) land_one();
      conversation_.check(patience);
      const std::size_t size = std::min(carried_piece, each.local.size() - done);
      const Bytes& piece =
          in_flight.emplace_back(each.direction, each.local.slice(done, size)).on_host();
      conversation_.ask(Carry{{each.remote.key, each.offset + done, size, each.direction}},
                        reads ? Bytes() : piece, reads ? piece : Bytes());
    }
  }
  while (!in_flight.empty()) land_one();
}

}  // namespace roost::rdma
