#include "quorum/driver/member_client.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "net/codec.hpp"

namespace roost::quorum {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_redial_delay = 2ms;
constexpr int missed_heartbeats_before_search = 4;

}  // namespace

MemberClient::MemberClient(net::EventLoop& loop, Locate locate, net::Token token, Member member,
                           OnChange on_change)
    : loop_(loop),
      locate_(std::move(locate)),
      token_(std::move(token)),
      on_change_(std::move(on_change)),
      member_(std::move(member)) {}

void MemberClient::start() {
  loop_.post([this] { tick(); });
}

Task MemberClient::await_task(Duration timeout) {
  std::unique_lock lock(mutex_);
  const Time deadline = Clock::now() + timeout;
  while (std::holds_alternative<task::Wait>(member_.next_task()) && Clock::now() < deadline) {
    lock.unlock();
    pump_.wait(changed_, deadline - Clock::now());
    lock.lock();
  }
  Task task = member_.take_task();
  publish_locked();
  return task;
}

void MemberClient::update(const std::function<void(Member&)>& change) {
  const std::scoped_lock lock(mutex_);
  change(member_);
  publish_locked();
}

void MemberClient::publish_locked() {
  if (link_) {
    if (const auto report = member_.take_report(Clock::now())) {
      link_->send({net::encode(*report), {}});
    }
  }
  MemberStatus status{member_.view(), member_.transfers(), member_.expects_transfer(),
                      member_.dismissal()};
  if (status.view != status_.view || status.transfers != status_.transfers ||
      status.expects_transfer != status_.expects_transfer ||
      status.dismissal.has_value() != status_.dismissal.has_value()) {
    status_ = std::move(status);
    on_change_(status_);
    // If the member gave up by itself, closing the link tells the lighthouse at once.
    if (status_.dismissal && link_) link_->close();
  }
  changed_.ring();
}

void MemberClient::tick() {
  Duration heartbeat{};
  bool dismissed = false;
  bool is_silent = false;
  update([&](Member& member) {
    member.tick(Clock::now());
    heartbeat = member.heartbeat();
    dismissed = member.dismissal().has_value();
    is_silent = Clock::now() - heard_ > missed_heartbeats_before_search * heartbeat;
  });
  if (dismissed) return;
  // A frozen lighthouse keeps its connections open, although it may have a successor.
  if (is_silent) find_lighthouse();
  loop_.after(heartbeat / 2, [this] { tick(); });
}

void MemberClient::find_lighthouse() {
  net::Address address;
  try {
    address = locate_();
  } catch (const Error& error) {
    warn(error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (address.empty() || member_.dismissal() || (link_ && address == lighthouse_)) return;
  if (link_) link_->close();
  lighthouse_ = address;
  link_ = net::Link::dial(
      loop_, address, token_,
      {.on_frame =
           [this](const net::LinkPtr&, const net::Frame& frame) {
             const auto directive = net::decode<Directive>(frame.head);
             update([&](Member& member) {
               heard_ = Clock::now();
               redial_delay_ = {};
               member.on_directive(directive, heard_);
             });
           },
       .on_broken =
           [this](const net::LinkPtr& link, const Error&) {
             update([&](Member& member) {
               if (link != link_) return;
               link_.reset();
               redial_delay_ =
                   std::min(first_redial_delay + (redial_delay_ * 5 / 4), member.heartbeat());
               loop_.after(redial_delay_, [this] { find_lighthouse(); });
             });
           },
       .pump = &pump_,
       // Without this, TCP might not retransmit for minutes after a partition.
       .delivery_timeout = std::clamp<Duration>(2 * member_.silence_timeout(), 10s, 30s)});
  member_.report_soon();
  publish_locked();
}

}  // namespace roost::quorum
