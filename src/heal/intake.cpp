#include "heal/intake.hpp"

#include <algorithm>
#include <deque>
#include <exception>
#include <future>
#include <thread>
#include <utility>

#include "base/text.hpp"
#include "device/device.hpp"
#include "net/codec.hpp"
#include "rdma/channel.hpp"

namespace roost::heal {
namespace {

constexpr Duration idle_timeout = std::chrono::minutes(1);
constexpr std::size_t worth_a_thread = std::size_t{4} << 20;
constexpr std::size_t max_readers_at_once = 8;

// Half of the cores stay free, since no priority lets a trainer interrupt the clearing of a page.
std::size_t readers_at_once() {
  return std::clamp<std::size_t>(std::thread::hardware_concurrency() / 2, 1, max_readers_at_once);
}

}  // namespace

// All under the Intake's lock.
struct Intake::Session {
  struct Source {
    net::LinkPtr link;
    std::optional<Arrival> snapshot;
    std::deque<Arrival> updates;
    std::optional<Error> broken;
  };

  std::vector<Source> sources;  // By stripe.
  std::optional<Shipment> snapshot;
  bool snapshot_taken = false;
  std::deque<Shipment> updates;
  Backlog backlog;
  std::exception_ptr snapshot_failure;
  std::exception_ptr update_failure;

  std::stop_source stop;
  std::jthread snapshot_thread;
  std::jthread update_thread;
};

Intake::Intake(net::EventLoop& loop, const net::Address& address, net::Token token,
               OnCrowded on_crowded, rdma::Paths paths)
    : loop_(loop),
      token_(std::move(token)),
      on_crowded_(std::move(on_crowded)),
      paths_(std::move(paths)),
      listener_(loop, address, token_,
                {.on_frame = std::bind_front(&Intake::on_frame, this),
                 .on_broken = std::bind_front(&Intake::on_broken, this)}) {}

Intake::~Intake() {
  {
    const std::scoped_lock lock(mutex_);
    close_locked();
  }
  reap();
}

std::optional<Shipment> Intake::next(std::uint64_t lesson, Duration timeout) {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] { return std::ranges::count(current_, lesson) == 0; };
  const auto has_news = [&] {
    if (!session_ || newest_lesson_ != lesson) return false;
    return session_->snapshot_taken ? !session_->updates.empty() || session_->update_failure
                                    : session_->snapshot || session_->snapshot_failure;
  };
  changed_.wait_for(lock, timeout, [&] { return is_over() || has_news(); });
  if (is_over() || !has_news()) return std::nullopt;

  Session& session = *session_;
  if (!session.snapshot_taken) {
    if (session.snapshot_failure) std::rethrow_exception(session.snapshot_failure);
    session.snapshot_taken = true;
    return std::exchange(session.snapshot, std::nullopt);
  }
  if (session.updates.empty()) std::rethrow_exception(session.update_failure);
  Shipment update = std::move(session.updates.front());
  session.updates.pop_front();
  --session.backlog.count;
  session.backlog.bytes -= update.head.size() + Layout(sizes_of(update.parts)).size();
  return update;
}

void Intake::keep_only(const std::vector<std::uint64_t>& lessons) {
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t lesson : std::exchange(current_, lessons)) {
    if (lesson < newest_lesson_ || std::ranges::count(lessons, lesson) > 0) continue;
    close_locked();
    newest_lesson_ = lesson;
  }
  changed_.notify_all();
}

// A donor's notice can come before the lighthouse's word of the lesson.
bool Intake::open_locked(std::uint64_t lesson) {
  if (lesson <= newest_lesson_) return lesson == newest_lesson_ && session_;
  close_locked();
  newest_lesson_ = lesson;
  session_ = std::make_unique<Session>();
  session_->snapshot_thread = std::jthread(&Intake::read_snapshot, this, std::ref(*session_));
  session_->update_thread = std::jthread(&Intake::read_updates, this, std::ref(*session_));
  return true;
}

void Intake::close_locked() {
  if (!session_) return;
  session_->stop.request_stop();
  for (const auto& source : session_->sources) {
    if (source.link) source.link->close();
  }
  closed_.push_back(std::move(session_));
  loop_.post([this] { reap(); });
}

void Intake::reap() {
  std::vector<std::unique_ptr<Session>> ending;  // Joined after the lock is released.
  const std::scoped_lock lock(mutex_);
  ending.swap(closed_);
}

void Intake::on_frame(const net::LinkPtr& link, net::Frame frame) {
  Arrival arrival{net::decode<Notice>(frame.head), std::move(frame.body), link};
  const Notice& notice = arrival.notice;
  const std::scoped_lock lock(mutex_);
  if (!open_locked(notice.lesson)) {
    link->close();
    return;
  }
  auto& sources = session_->sources;
  if (sources.empty()) sources.resize(std::min(notice.stripes, quorum::max_shares));
  if (notice.stripes != sources.size() || notice.stripe >= notice.stripes) {
    throw Error(Fault::protocol, "a donor sent a stripe that is not part of the lesson");
  }
  Session::Source& source = sources[notice.stripe];
  if (std::exchange(source.link, link)) {
    source.updates.push_back(std::move(arrival));
  } else {
    source.snapshot = std::move(arrival);
  }
  changed_.notify_all();
}

void Intake::on_broken(const net::LinkPtr& link, const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!session_) return;
  for (auto& source : session_->sources) {
    if (source.link == link) source.broken = error;
  }
  changed_.notify_all();
}

void Intake::read_snapshot(Session& session) {
  give_way();
  std::optional<Shipment> snapshot;
  std::exception_ptr failure;
  try {
    Readers readers;
    snapshot = fetch(await_stripes(session, true), readers, session.stop.get_token());
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  const std::scoped_lock lock(mutex_);
  session.snapshot = std::move(snapshot);
  session.snapshot_failure = failure;
  changed_.notify_all();
}

void Intake::read_updates(Session& session) {
  try {
    for (Readers readers;;) {
      Shipment update = fetch(await_stripes(session, false), readers, session.stop.get_token());
      std::unique_lock lock(mutex_);
      const bool was_crowded = session.backlog.is_over(2);
      ++session.backlog.count;
      session.backlog.bytes += update.head.size() + Layout(sizes_of(update.parts)).size();
      session.updates.push_back(std::move(update));
      changed_.notify_all();
      if (session.backlog.is_over()) {
        // The first still lets the trainer go through its code once.
        session.updates.resize(1);
        throw FellBehind();
      }
      if (was_crowded || !session.backlog.is_over(2)) continue;
      lock.unlock();
      on_crowded_();
    }
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex_);
    session.update_failure = std::current_exception();
    changed_.notify_all();
  }
}

std::vector<Intake::Arrival> Intake::await_stripes(Session& session, bool snapshot) {
  const auto has_next = [&](const Session::Source& source) {
    return snapshot ? source.snapshot.has_value() : !source.updates.empty();
  };
  const auto is_dry = [&](const Session::Source& source) {
    return source.broken && !has_next(source);
  };
  auto& sources = session.sources;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, session.stop.get_token(), [&] {
    return !sources.empty() &&
           (std::ranges::all_of(sources, has_next) || std::ranges::any_of(sources, is_dry));
  });
  if (session.stop.stop_requested()) throw Error(Fault::aborted, "the lesson is over");
  if (const auto dry = std::ranges::find_if(sources, is_dry); dry != sources.end()) {
    throw Error(Fault::disconnected, text("a donor has hung up: {}", dry->broken.value().what()));
  }
  std::vector<Arrival> stripes;
  for (auto& source : sources) {
    stripes.push_back(std::move(snapshot ? source.snapshot.value() : source.updates.front()));
    if (!snapshot) source.updates.pop_front();
  }
  return stripes;
}

Shipment Intake::fetch(const std::vector<Arrival>& stripes, Readers& readers,
                       const std::stop_token& stop) {
  const Notice& first = stripes.front().notice;
  const Layout layout(first.sizes);
  const Bytes whole = device::cpu().allocate(layout.size());
  readers.resize(stripes.size());
  const auto read_stripe = [&](std::size_t index) {
    const auto& [notice, head, link] = stripes[index];
    if (notice.state != first.state || notice.sizes != first.sizes) {
      throw Error(Fault::protocol, "the donors' stripes are not of the same state");
    }
    if (!readers[index]) {
      readers[index] =
          std::make_unique<rdma::Channel>(loop_, notice.handle.address, token_, paths_);
    }
    const Extent extent = layout.stripe(notice.stripe, notice.stripes);
    const Bytes target = whole.slice(extent.offset, extent.size);
    const rdma::Transfer read{rdma::Direction::read, notice.handle, target};
    readers[index]->run({&read, 1}, {.idle = idle_timeout, .stop = stop});
    if (checksum_of(head, target) != notice.checksum) {
      throw Error(Fault::protocol,
                  text("the stripe from {} has the wrong checksum", notice.handle.address));
    }
    link->send({net::encode(Receipt{notice.handle.key}), {}});
  };
  const std::size_t lanes =
      layout.size() < worth_a_thread ? 1 : std::min(stripes.size(), readers_at_once());
  const auto read_lane = [&](std::size_t lane) {
    for (std::size_t index = lane; index < stripes.size(); index += lanes) read_stripe(index);
  };
  std::vector<std::future<void>> others;
  for (std::size_t lane = 1; lane < lanes; ++lane) {
    others.push_back(std::async(std::launch::async, read_lane, lane));
  }
  read_lane(0);
  for (auto& other : others) other.get();
  return {first.state, stripes.front().head, layout.parts_of(whole)};
}

}  // namespace roost::heal
