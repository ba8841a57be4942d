#include "heal/receiver.hpp"

#include <algorithm>
#include <deque>
#include <exception>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "device/parallel.hpp"
#include "net/codec.hpp"
#include "rdma/channel.hpp"

namespace roost::heal {
namespace {

constexpr Duration idle_timeout = std::chrono::minutes(1);
constexpr std::size_t worth_a_thread = std::size_t{4} << 20;

}  // namespace

// The state of one transfer. The Receiver's lock guards all of it.
struct Receiver::Session {
  struct Source {
    net::LinkPtr link;
    std::optional<Announcement> snapshot;
    std::deque<Announcement> updates;
    std::optional<Error> broken;
  };

  std::vector<Source> sources;  // There is one for each stripe.
  std::optional<Payload> snapshot;
  bool snapshot_taken = false;
  std::deque<Payload> updates;
  // The updates that are announced and not yet taken. Unread ones count, so that a learner on a
  // slow link knows of an overflow before its donors hang up.
  Backlog backlog;
  bool has_overflowed = false;
  std::exception_ptr snapshot_failure;
  std::exception_ptr update_failure;

  std::stop_source stop;
  std::jthread snapshot_thread;
  std::jthread update_thread;

  // Returns whether this update has made the buffer half full.
  bool count(std::size_t bytes) {
    const bool was_backlogged = backlog.is_over(2);
    backlog.add(bytes);
    has_overflowed = has_overflowed || backlog.is_over();
    return !was_backlogged && backlog.is_over(2);
  }

  // After an overflow the donors drop their stripes and hang up, which is no failure of the link.
  [[noreturn]] void fail(const std::exception_ptr& failure) const {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      const bool is_broken = error.kind() == Fault::timeout || error.kind() == Fault::protocol;
      if (has_overflowed && !is_broken) throw FellBehind();
      throw;
    }
  }
};

Receiver::Receiver(net::EventLoop& loop, const net::Address& address, net::Token token,
                   OnBacklogged on_backlogged, rdma::Paths paths)
    : loop_(loop),
      token_(std::move(token)),
      on_backlogged_(std::move(on_backlogged)),
      paths_(std::move(paths)),
      listener_(loop, address, token_,
                {.on_frame = std::bind_front(&Receiver::on_frame, this),
                 .on_broken = std::bind_front(&Receiver::on_broken, this)}) {}

Receiver::~Receiver() {
  {
    const std::scoped_lock lock(mutex_);
    close_locked();
  }
  reap();
}

std::optional<Payload> Receiver::next(std::uint64_t transfer, Duration timeout) {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] { return std::ranges::count(current_, transfer) == 0; };
  const auto has_result = [&] {
    if (!session_ || newest_transfer_ != transfer) return false;
    return session_->snapshot_taken ? !session_->updates.empty() || session_->update_failure
                                    : session_->snapshot || session_->snapshot_failure;
  };
  changed_.wait_for(lock, timeout, [&] { return is_over() || has_result(); });
  if (is_over() || !has_result()) return std::nullopt;

  Session& session = *session_;
  if (!session.snapshot_taken) {
    if (session.snapshot_failure) session.fail(session.snapshot_failure);
    session.snapshot_taken = true;
    return std::exchange(session.snapshot, std::nullopt);
  }
  if (session.updates.empty()) session.fail(session.update_failure);
  Payload update = std::move(session.updates.front());
  session.updates.pop_front();
  --session.backlog.count;
  session.backlog.bytes -= update.head.size() + Layout(sizes_of(update.parts)).size();
  return update;
}

void Receiver::keep_only(const std::vector<std::uint64_t>& transfers) {
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t transfer : std::exchange(current_, transfers)) {
    if (transfer < newest_transfer_ || std::ranges::count(transfers, transfer) > 0) continue;
    close_locked();
    newest_transfer_ = transfer;
  }
  changed_.notify_all();
}

// A donor's first stripe can arrive before the lighthouse has announced the transfer.
bool Receiver::open_locked(std::uint64_t transfer) {
  if (transfer <= newest_transfer_) return transfer == newest_transfer_ && session_;
  close_locked();
  newest_transfer_ = transfer;
  session_ = std::make_unique<Session>();
  session_->snapshot_thread = std::jthread(&Receiver::read_snapshot, this, std::ref(*session_));
  session_->update_thread = std::jthread(&Receiver::read_updates, this, std::ref(*session_));
  return true;
}

void Receiver::close_locked() {
  if (!session_) return;
  session_->stop.request_stop();
  for (const auto& source : session_->sources) {
    if (source.link) source.link->close();
  }
  closed_.push_back(std::move(session_));
  loop_.post([this] { reap(); });
}

void Receiver::reap() {
  // Their threads are joined after the lock is released.
  std::vector<std::unique_ptr<Session>> ending;
  const std::scoped_lock lock(mutex_);
  ending.swap(closed_);
}

void Receiver::on_frame(const net::LinkPtr& link, net::Frame frame) {
  Announcement announcement{net::decode<StripeReady>(frame.head), std::move(frame.body), link};
  const StripeReady& ready = announcement.ready;
  std::unique_lock lock(mutex_);
  if (!open_locked(ready.transfer)) {
    link->close();
    return;
  }
  auto& sources = session_->sources;
  if (sources.empty()) sources.resize(std::min<std::size_t>(ready.stripes, quorum::max_donors));
  if (ready.stripes != sources.size() || ready.stripe >= ready.stripes) {
    throw Error(Fault::protocol, "a donor sent a stripe that is not part of the state transfer");
  }
  Session::Source& source = sources[ready.stripe];
  bool is_newly_backlogged = false;
  if (std::exchange(source.link, link)) {
    if (ready.stripe == 0) {
      is_newly_backlogged = session_->count(announcement.head.size() + Layout(ready.sizes).size());
    }
    source.updates.push_back(std::move(announcement));
  } else {
    session_->backlog.snapshot_bytes = Layout(ready.sizes).size();
    source.snapshot = std::move(announcement);
  }
  changed_.notify_all();
  lock.unlock();
  if (is_newly_backlogged) on_backlogged_();
}

void Receiver::on_broken(const net::LinkPtr& link, const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!session_) return;
  for (auto& source : session_->sources) {
    if (source.link == link) source.broken = error;
  }
  changed_.notify_all();
}

void Receiver::read_snapshot(Session& session) {
  lower_thread_priority();
  std::optional<Payload> snapshot;
  std::exception_ptr failure;
  try {
    Readers readers;
    snapshot =
        fetch(await_stripes(session, true), readers, host_memory(0), session.stop.get_token());
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::scoped_lock lock(mutex_);
  session.snapshot = std::move(snapshot);
  session.snapshot_failure = failure;
  changed_.notify_all();
}

void Receiver::read_updates(Session& session) {
  try {
    const BufferPool memory = host_memory(1);
    for (Readers readers;;) {
      Payload update =
          fetch(await_stripes(session, false), readers, memory, session.stop.get_token());
      const std::scoped_lock lock(mutex_);
      session.updates.push_back(std::move(update));
      if (session.has_overflowed) {
        // Keep the first update, with which the trainer can still warm up.
        session.updates.resize(1);
        throw FellBehind();
      }
      changed_.notify_all();
    }
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    session.update_failure = std::current_exception();
    changed_.notify_all();
  }
}

std::vector<Receiver::Announcement> Receiver::await_stripes(Session& session, bool snapshot) {
  const auto has_next = [&](const Session::Source& source) {
    return snapshot ? source.snapshot.has_value() : !source.updates.empty();
  };
  const auto is_exhausted = [&](const Session::Source& source) {
    return source.broken && !has_next(source);
  };
  auto& sources = session.sources;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, session.stop.get_token(), [&] {
    return !sources.empty() &&
           (std::ranges::all_of(sources, has_next) || std::ranges::any_of(sources, is_exhausted));
  });
  if (session.stop.stop_requested()) throw Error(Fault::aborted, "the state transfer is over");
  if (const auto exhausted = std::ranges::find_if(sources, is_exhausted);
      exhausted != sources.end()) {
    throw Error(Fault::disconnected,
                text("a donor has hung up: {}", exhausted->broken.value().what()));
  }
  std::vector<Announcement> stripes;
  for (auto& source : sources) {
    stripes.push_back(std::move(snapshot ? source.snapshot.value() : source.updates.front()));
    if (!snapshot) source.updates.pop_front();
  }
  return stripes;
}

Payload Receiver::fetch(const std::vector<Announcement>& stripes, Readers& readers,
                        const BufferPool& memory, const std::stop_token& stop) {
  const StripeReady& first = stripes.front().ready;
  const Layout layout(first.sizes);
  const Bytes whole = memory.allocate(layout.size());
  readers.resize(stripes.size());
  const auto read_stripe = [&](std::size_t index) {
    const auto& [ready, head, link] = stripes[index];
    if (ready.state != first.state || ready.sizes != first.sizes) {
      throw Error(Fault::protocol, "the donors' stripes are not of the same state");
    }
    if (!readers[index]) {
      readers[index] = std::make_unique<rdma::Channel>(loop_, ready.handle.address, token_, paths_);
    }
    const Extent extent = layout.stripe(ready.stripe, ready.stripes);
    const Bytes target = whole.slice(extent.offset, extent.size);
    const rdma::Transfer read{rdma::Direction::read, ready.handle, target};
    readers[index]->run({&read, 1}, {.idle = idle_timeout, .stop = stop});
    if (checksum_of(head, target) != ready.checksum) {
      throw Error(Fault::protocol,
                  text("the stripe from {} has the wrong checksum", ready.handle.address));
    }
    link->send({net::encode(StripeAck{ready.handle.key}), {}});
  };
  if (layout.size() < worth_a_thread) {
    for (std::size_t index = 0; index < stripes.size(); ++index) read_stripe(index);
  } else {
    device::parallel_for(stripes.size(), read_stripe);
  }
  return {first.state, stripes.front().head, layout.parts_of(whole)};
}

}  // namespace roost::heal
