#include "host/remote/dialer.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.hpp"

namespace roost::host {
namespace {

constexpr Duration retry_pause = std::chrono::milliseconds(50);
constexpr std::size_t max_pauses_per_retry = 20;
// A firewall may drop the packets to one address of a name, and TCP would keep trying for minutes.
constexpr Duration timeout_per_address = std::chrono::seconds(3);
// A machine that refuses connections has mostly lost its agent, so it is given up this many times
// sooner than a silent one. It is not given up at once, because a proxy may only be restarting.
constexpr int refusals_are_quicker_by = 10;
// A single rejection of the token could come from a worker that was just ending.
constexpr int max_rejections = 2;

}  // namespace

actor::HostDown lost_host(const net::Address& host, const std::string& reason) {
  return {host, text("its host {} was lost: {}", host, reason), actor::Outcome::host_lost};
}

Dialer::Dialer(net::EventLoop& loop, const Directory& directory, net::Address host,
               Handlers handlers)
    : loop_(loop), directory_(directory), host_(std::move(host)), handlers_(std::move(handlers)) {}

bool Dialer::can_dial() const {
  return (host_.starts_with("tcp://") && host_.find(' ') == std::string::npos) ||
         (host_.starts_with("ipc://") && host_.rfind("://") == host_.find("://"));
}

void Dialer::start() {
  if (!can_dial()) return;
  std::exchange(series_, {}).request_stop();
  retry_timer_.reset();
  attempts_ = 0;
  if (link_) ++next_address_;
  attempt();
}

void Dialer::stop() {
  std::exchange(series_, {}).request_stop();
  retry_timer_.reset();
  refused_since_.reset();
}

void Dialer::close() {
  stop();
  address_timer_.reset();
  if (link_) std::exchange(link_, nullptr)->close();
}

// A name server can take long, so the look-up has a thread of its own. That thread may refer to the
// loop, which lives until the agent's process ends.
void Dialer::attempt() {
  ++attempts_;
  const net::Address via = directory_.route_to(host_).via;
  const auto look_up = [this, &loop = loop_, name = via.empty() ? host_ : via,
                        series = series_.get_token()] {
    Resolution resolution;
    try {
      resolution.addresses = net::resolve(name);
    } catch (const Error& error) {
      resolution.error = error.what();
    }
    loop.post([this, series, resolution] {
      if (!series.stop_requested()) dial(resolution);
    });
  };
  try {
    std::thread(look_up).detach();
  } catch (const std::system_error& error) {
    retry(error.what());
  }
}

void Dialer::dial(const Resolution& resolution) {
  const auto& [addresses, error] = resolution;
  if (addresses.empty()) {
    retry(error);
    return;
  }
  const net::Address& address = addresses[next_address_ % addresses.size()];
  const Directory::Route route = directory_.route_to(host_);
  if (link_) link_->close();
  link_ = net::Link::dial(loop_, route.via.empty() ? address : host_, route.token, handlers_.link,
                          address);
  handlers_.on_dialled(*link_);
  address_timer_.reset();
  if (addresses.size() == 1) return;
  address_timer_.emplace(loop_, timeout_per_address, [this] {
    if (link_ && !link_->greeted() && !handlers_.has_link()) start();
  });
}

std::optional<actor::HostDown> Dialer::on_failed(const Error& error,
                                                 std::optional<Duration> silence_timeout) {
  const net::LinkPtr link = std::exchange(link_, nullptr);
  ++next_address_;
  if (error.kind() == Fault::protocol) {
    return actor::HostDown{host_, text("the host {} cannot be used: {}", host_, error.what())};
  }
  if (!silence_timeout && link->greeted() && !link->trusted() && ++rejections_ == max_rejections) {
    const std::string cause = text(
        "the host {} has refused this job's token. Give both the same token, and use the address "
        "that the host advertises",
        host_);
    return actor::HostDown{host_, cause, actor::Outcome::unauthorized};
  }
  // A tunnel can take long to restart, so its refusals count for no more than silence.
  if (silence_timeout && error.kind() == Fault::refused && !handlers_.has_link() &&
      directory_.route_to(host_).via.empty()) {
    const Time now = Clock::now();
    refused_since_ = refused_since_.value_or(now);
    if (now - *refused_since_ > *silence_timeout / refusals_are_quicker_by) {
      return lost_host(host_, "its agent has ended");
    }
  } else {
    refused_since_.reset();
  }
  if (!handlers_.has_link()) retry(error.what());
  return std::nullopt;
}

void Dialer::retry(std::string error) {
  last_error_ = std::move(error);
  retry_timer_.emplace(loop_, retry_pause * std::min(attempts_, max_pauses_per_retry),
                       [this] { attempt(); });
}

}  // namespace roost::host
