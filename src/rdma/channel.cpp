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

constexpr std::size_t tcp_piece = std::size_t{2} << 20;
constexpr std::size_t pieces_in_flight = 16;
// Between two pieces of this size, the channel checks its limits and that the owner is alive.
constexpr std::size_t copied_piece = std::size_t{16} << 20;
constexpr std::size_t pins_at_once = 256;
constexpr Duration probe_timeout = std::chrono::milliseconds(500);
constexpr Duration retry_delay = std::chrono::minutes(5);

Range range_of(const Transfer& transfer) {
  return {transfer.remote.key, transfer.offset, transfer.local.size(), transfer.direction};
}

using Group = std::span<const Transfer>;

// The first transfer, and those after it that continue through the same buffer in host memory.
Group first_group(std::span<const Transfer> transfers) {
  const Transfer& first = transfers.front();
  std::size_t count = 1;
  std::size_t size = first.local.size();
  for (; count < std::min(transfers.size(), max_batched_copies); ++count) {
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

// Stages a piece of GPU memory on the host, for the paths that can only reach host memory.
class Staging {
 public:
  Staging(Direction direction, Bytes local)
      : local_(std::move(local)),
        is_staged_(direction == Direction::read && local_.gpu()),
        on_host_(is_staged_ ? Bytes::allocate(local_.size()) : device::on_host(local_)) {}

  const Bytes& on_host() const { return on_host_; }
  void finish() const {
    if (is_staged_) device::copy(local_, on_host_);
  }

 private:
  Bytes local_;
  bool is_staged_;
  Bytes on_host_;
};

// A process that brings no GPU memory of its own is not made to open a GPU.
std::optional<Bytes> map_gpu_memory(const ProcessInfo& owner, const Reply& pinned,
                                    const Bytes& local) {
  if (pinned.gpu && owner.pid == ::getpid()) {
    auto* const start = reinterpret_cast<std::byte*>(pinned.address);  // NOLINT(*-no-int-to-ptr)
    return Bytes::at(pinned.gpu, nullptr, {start, local.size()});
  }
  if (!pinned.mapping || pinned.mapping->size != local.size()) return std::nullopt;
  return device::at(local.gpu()).map(*pinned.mapping);
}

// Two cards need not be on one fabric. Finding that out takes seconds, so the result is remembered.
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
    // An error that comes sooner is due to the caller's own timeout or the owner's death.
    const std::scoped_lock lock(mutex);
    if (Clock::now() - began > probe_timeout) silent_until[card] = began + retry_delay;
    throw;
  }
}

}  // namespace

Channel::Channel(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
                 Paths paths)
    : owner_(owner),
      paths_(std::move(paths)),
      connection_(loop, owner, token),
      why_no_verbs_(paths_.why_no_nic) {}

Path Channel::run(std::span<const Transfer> transfers, const WaitLimits& limits) {
  try {
    for (const Transfer& each : transfers) {
      if (each.remote.address != owner_) throw Error(Fault::protocol, "it has another owner");
      throw_if_refused(check_access(range_of(each), each.remote.size, each.remote.writable));
    }
    if (std::ranges::all_of(transfers, &Bytes::empty, &Transfer::local)) return Path::same_host;
    if (paths_.same_host && !std::exchange(has_greeted_, true)) greet(limits);
    std::vector<Transfer> rest;
    if (local_owner_) {
      transfers = rest = copy_directly(transfers, limits);
      if (rest.empty()) return Path::same_host;
    }
    if (paths_.nic && !queues_ && Clock::now() >= next_try_) try_verbs(limits);
    connection_.check(limits);
    if (copy_by_verbs(transfers, limits)) return Path::verbs;
    if (!paths_.tcp) {
      throw Error(Fault::system, text("TCP is not allowed, and verbs is off: {}", why_no_verbs_));
    }
    if (paths_.nic && !local_owner_) warn_once_of_tcp(owner_, why_no_verbs_);
    copy_by_tcp(transfers, limits);
    return Path::tcp;
  } catch (const Error& error) {
    fail(error);
  }
}

void Channel::drop(std::uint64_t key, const WaitLimits& limits) {
  try {
    connection_.send(Drop{key});
    connection_.next_reply(limits);
  } catch (const Error& error) {
    fail(error);
  }
}

void Channel::fail(const Error& error) {
  queues_.reset();
  connection_.end();
  throw Error(error.kind(), text("cannot use the buffer at {}: {}", owner_, error.what()));
}

void Channel::greet(const WaitLimits& limits) {
  connection_.send(Hello{});
  local_owner_ = connection_.next_reply(limits).process;
  if (local_owner_ && !local_owner_->is_accessible()) local_owner_.reset();
}

void Channel::try_verbs(const WaitLimits& limits) {
  next_try_ = Clock::now() + retry_delay;
  try {
    queues_ = paths_.nic->make_queue_pair();
    connection_.send(ConnectQueues{queues_->address()});
    const Reply reply = connection_.next_reply(limits);
    if (!reply.queues) throw Error(Fault::system, text("at the owner, {}", reply.error));
    queues_->connect(*reply.queues);
    probe(*queues_, *reply.queues, [&] { connection_.check(limits); });
  } catch (const Error& error) {
    if (connection_.unanswered() > 0) throw;
    queues_.reset();
    why_no_verbs_ = error.what();
  }
}

std::vector<Transfer> Channel::copy_directly(std::span<const Transfer> transfers,
                                             const WaitLimits& limits) {
  std::vector<Transfer> rest;
  while (!transfers.empty()) {
    connection_.check(limits);
    std::vector<Group> groups;
    while (!transfers.empty() && groups.size() < pins_at_once) {
      transfers = transfers.subspan(groups.emplace_back(first_group(transfers)).size());
      connection_.send(Pin{range_around(groups.back())});
    }
    for (const Group group : groups) {
      const Reply pinned = connection_.next_reply(limits);
      if (group.size() > 1) {
        connection_.check(limits);
        local_owner_.value().copy_together(group, pinned.address - group.front().offset);
      } else if (!copy_pinned(group.front(), pinned, limits)) {
        rest.push_back(group.front());
      }
    }
    connection_.send(Unpin{});
  }
  return rest;
}

bool Channel::copy_pinned(const Transfer& transfer, const Reply& pinned, const WaitLimits& limits) {
  const Bytes& local = transfer.local;
  const bool reads = transfer.direction == Direction::read;
  const ProcessInfo& owner = local_owner_.value();
  const std::optional<Bytes> mapped = map_gpu_memory(owner, pinned, local);
  if (pinned.gpu && !mapped) return local.empty();
  for (std::size_t done = 0; done < local.size(); done += copied_piece) {
    connection_.check(limits);
    const Bytes piece = local.slice(done, std::min(copied_piece, local.size() - done));
    if (mapped) {
      const Bytes theirs = mapped->slice(done, piece.size());
      device::copy(reads ? piece : theirs, reads ? theirs : piece);
    } else {
      const Staging staging(transfer.direction, piece);
      owner.copy(transfer.direction, pinned.address + done, staging.on_host());
      staging.finish();
    }
  }
  return true;
}

bool Channel::copy_by_verbs(std::span<const Transfer> transfers, const WaitLimits& limits) {
  if (!queues_) return false;
  const auto is_unreachable = [](const Transfer& each) {
    return !each.remote.registered && !each.local.empty();
  };
  if (std::ranges::any_of(transfers, is_unreachable)) {
    why_no_verbs_ = "its owner could not register it";
    return false;
  }
  try {
    queues_->run(transfers, [&] { connection_.check(limits); });
    return true;
  } catch (const Error& error) {
    why_no_verbs_ = error.what();
    if (error.kind() == Fault::limit) return false;
    if (error.kind() == Fault::timeout || error.kind() == Fault::aborted) throw;
    // A card says only that it was not let in, or got no answer. The owner knows why.
    for (const Transfer& each : transfers) {
      connection_.send(Pin{range_of(each)});
      connection_.send(Unpin{});
      connection_.next_reply(limits);
    }
    try_verbs(limits);  // Also ends the owner's queue pair, so that no late packet lands.
    return false;
  }
}

void Channel::copy_by_tcp(std::span<const Transfer> transfers, const WaitLimits& limits) {
  std::deque<Staging> in_flight;
  const auto finish_one = [&] {
    connection_.next_reply(limits);
    in_flight.front().finish();
    in_flight.pop_front();
  };
  for (const Transfer& each : transfers) {
    const bool reads = each.direction == Direction::read;
    for (std::size_t done = 0; done < each.local.size(); done += tcp_piece) {
      if (in_flight.size() == pieces_in_flight) finish_one();
      connection_.check(limits);
      const std::size_t size = std::min(tcp_piece, each.local.size() - done);
      const Bytes& piece =
          in_flight.emplace_back(each.direction, each.local.slice(done, size)).on_host();
      connection_.send(Copy{{each.remote.key, each.offset + done, size, each.direction}},
                       reads ? Bytes() : piece, reads ? piece : Bytes());
    }
  }
  while (!in_flight.empty()) finish_one();
}

}  // namespace roost::rdma
