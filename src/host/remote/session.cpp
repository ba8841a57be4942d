#include "host/remote/session.hpp"

#include <algorithm>
#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::host {
namespace {

// Silence is counted in checks, so that time for which this agent was held up does not count.
constexpr int checks_per_silence = 10;
// A silent session dials again early, since a router may have forgotten just one connection, and
// TCP's own retries become ever rarer.
constexpr int checks_per_redial = 2;
constexpr std::size_t max_connections = 2;

}  // namespace

Session::Session(net::EventLoop& loop, const Directory& directory, net::Address host,
                 Handlers handlers)
    : loop_(loop),
      directory_(directory),
      host_(std::move(host)),
      own_name_(directory.own_name()),
      handlers_(std::move(handlers)),
      id_(random_id()),
      dialer_(loop, directory, host_, dialer_handlers()) {}

Dialer::Handlers Session::dialer_handlers() {
  return {.link = {std::bind_front(&Session::on_frame, this),
                   std::bind_front(&Session::on_broken, this)},
          .on_dialled = std::bind_front(&Session::greet, this),
          .has_link = [this] { return !connections_.empty(); }};
}

void Session::connect(Duration timeout) {
  extend_connect_timeout(timeout);
  dialer_.start();
  timer_.emplace(loop_, dialer_.can_dial() ? timeout : Duration(), [this] { check_connected(); });
}

void Session::extend_connect_timeout(Duration timeout) {
  connect_deadline_ = std::max(connect_deadline_, Clock::now() + timeout);
}

void Session::check_connected() {
  if (!dialer_.can_dial()) {
    end({host_, text("the host {} listens nowhere, and has no link to this one", host_)});
  } else if (const Duration left = connect_deadline_ - Clock::now(); left > Duration()) {
    timer_.emplace(loop_, left, [this] { check_connected(); });
  } else {
    end({host_,
         text(
             "the host {} cannot be reached ({}). Check that its worker runs, and that this is the "
             "address that it advertises",
             host_, dialer_.last_error())});
  }
}

void Session::greet(net::Link& link) {
  const Duration silence = is_established() ? silence_timeout_ : directory_.silence_timeout();
  link.send(actor::frame_of(actor::Greeting{own_name_, host_,
                                            static_cast<std::uint32_t>(poll_timeout(silence)), id_,
                                            remote_id_, stream_.take_ack()}));
}

void Session::accept(const net::LinkPtr& link, const actor::Greeting& greeting) {
  own_name_ = greeting.to;
  link->send(actor::frame_of(actor::Greeting{greeting.to, greeting.from, greeting.silence_ms, id_,
                                             greeting.session, stream_.take_ack()}));
  use(link, greeting);
}

void Session::on_answer(const net::LinkPtr& link, const actor::Packet& packet) {
  const auto* answer = std::get_if<actor::Greeting>(&packet);
  if (answer == nullptr) throw Error(Fault::protocol, "a host must introduce itself first");
  if (answer->session == 0 || conflicts_with(*answer)) {
    end_as_forgotten();
    return;
  }
  dialer_.release();
  use(link, *answer);
}

void Session::use(const net::LinkPtr& link, const actor::Greeting& greeting) {
  dialer_.stop();
  if (connections_.size() == max_connections) drop(connections_.front().link);
  connections_.push_back({link});
  stream_.confirm(greeting.received);
  resend();
  if (std::exchange(remote_id_, greeting.session) != 0) return;
  silence_timeout_ = std::chrono::milliseconds(std::max(greeting.silence_ms, 100U));
  check_silence();
}

void Session::on_frame(const net::LinkPtr& link, net::Frame frame) {
  actor::Packet packet = actor::packet_of(frame);
  if (dialer_.owns(link)) {
    on_answer(link, packet);
    return;
  }
  const auto connection = std::ranges::find(connections_, link, &Connection::link);
  ROOST_ASSERT(connection != connections_.end());  // A closed link delivers nothing.
  std::optional<std::uint64_t>& next = connection->next;
  if (const auto* rewind = std::get_if<actor::Rewind>(&packet)) {
    next = rewind->next;
  } else if (const auto* heartbeat = std::get_if<actor::Heartbeat>(&packet)) {
    stream_.confirm(heartbeat->received);
    if (heartbeat->wants_answer) send_heartbeat(*link);
  } else if (const auto* goodbye = std::get_if<actor::Goodbye>(&packet)) {
    end(lost_host(host_, goodbye->cause));
  } else if (!next) {
    throw Error(Fault::protocol, "a host must say where its frames begin");
  } else if (stream_.receive((*next)++, frame)) {
    if (stream_.owes_ack()) send_heartbeat(*link);
    handlers_.on_packet(std::move(packet), std::move(frame.body));
  }
}

void Session::on_broken(const net::LinkPtr& link, const Error& error) {
  if (dialer_.owns(link)) {
    const auto silence = is_established() ? std::optional(silence_timeout_) : std::nullopt;
    if (const auto down = dialer_.on_failed(error, silence)) end(*down);
    return;
  }
  const bool was_in_use = link.get() == &newest_link();
  drop(link);
  if (error.kind() != Fault::disconnected) {
    // A new link would carry the same frames, and so meet the same error.
    end(lost_host(host_, error.what()));
  } else if (connections_.empty()) {
    dialer_.start();
  } else if (was_in_use) {
    resend();
  }
}

void Session::send(net::Frame frame) {
  if (!connections_.empty()) newest_link().send(frame);
  stream_.add(std::move(frame));
}

void Session::resend() {
  newest_link().send(actor::frame_of(actor::Rewind{stream_.confirmed()}));
  for (const net::Frame& frame : stream_.unconfirmed()) newest_link().send(frame);
}

void Session::send_heartbeat(net::Link& link, bool wants_answer) {
  link.send(actor::frame_of(actor::Heartbeat{stream_.take_ack(), wants_answer}));
}

bool Session::confirm_delivery() {
  if (!is_established() || stream_.unconfirmed().empty()) return true;
  if (!connections_.empty()) send_heartbeat(newest_link(), true);
  return false;
}

void Session::say_goodbye(const std::string& cause) {
  if (!connections_.empty()) newest_link().send(actor::frame_of(actor::Goodbye{cause}));
}

void Session::check_silence() {
  // Any bytes count as a sign of life, since a heartbeat can be queued behind a long message.
  std::uint64_t heard = 0;
  for (const Connection& connection : connections_) heard += connection.link->bytes_received();
  const bool is_silent = std::exchange(bytes_heard_, heard) == heard || heard == 0;
  silent_checks_ = is_silent ? silent_checks_ + 1 : 0;
  if (silent_checks_ >= checks_per_silence) {
    end({host_, text("its host {} has been silent for {} s", host_, in_seconds(silence_timeout_))});
    return;
  }
  if (is_silent && silent_checks_ % checks_per_redial == 0) dialer_.start();
  if (!connections_.empty()) send_heartbeat(newest_link());
  timer_.emplace(loop_, silence_timeout_ / checks_per_silence, [this] { check_silence(); });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a reference could point into `connections_`.
void Session::drop(net::LinkPtr link) {
  link->close();
  std::erase_if(connections_, [&](const Connection& each) { return each.link == link; });
  handlers_.on_link_closed(link);
}

void Session::end_as_forgotten() {
  end(lost_host(host_, "it has restarted, or had given this one up"));
}

void Session::end(const actor::HostDown& down) {
  timer_.reset();
  dialer_.close();
  while (!connections_.empty()) drop(connections_.back().link);
  handlers_.on_lost(down);
}

}  // namespace roost::host
