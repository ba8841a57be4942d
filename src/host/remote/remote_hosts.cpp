#include "host/remote/remote_hosts.hpp"

#include <utility>

#include "base/text.hpp"

namespace roost::host {
namespace {

// These apply to a host that nobody here has attached. One that is in the job should be listening
// already, and one that was lost is unlikely to be back.
constexpr Duration default_connect_timeout = std::chrono::seconds(10);
constexpr Duration connect_timeout_if_lost = std::chrono::seconds(1);

}  // namespace

RemoteHosts::RemoteHosts(net::EventLoop& loop, net::Token token, const net::Address& own_name,
                         Handlers handlers)
    : loop_(loop), directory_(std::move(token), own_name), handlers_(std::move(handlers)) {}

net::Address RemoteHosts::listen(const std::string& address) {
  net::Listener& listener =
      listener_.emplace(loop_, address, directory_.token(),
                        net::LinkHandlers{std::bind_front(&RemoteHosts::on_frame, this),
                                          std::bind_front(&RemoteHosts::on_broken, this)});
  directory_.add_own_name(listener.address());
  listener.start();
  return listener.address();
}

void RemoteHosts::close(const std::string& cause) {
  if (listener_) net::remove_file_of(listener_->bound());
  for (const auto& [host, session] : sessions_) session->say_goodbye(cause);
}

void RemoteHosts::attach(const actor::Attach& order) {
  directory_.set_silence_timeout(std::chrono::milliseconds(order.silence_ms));
  if (is_own(order.host)) return;
  directory_.set_route(order.host, {order.token, order.via});
  const std::chrono::milliseconds timeout(order.timeout_ms);
  if (Session* session = find(order.host)) {
    session->extend_connect_timeout(timeout);
  } else {
    open(order.host).connect(timeout);
  }
}

void RemoteHosts::send(const net::Address& host, net::Frame frame) {
  Session* session = find(host);
  if (session == nullptr) {
    session = &open(host);
    session->connect(lost_.find(host) != nullptr ? connect_timeout_if_lost
                                                 : default_connect_timeout);
  }
  session->send(std::move(frame));
}

bool RemoteHosts::confirm_delivery() {
  bool is_delivered = true;
  for (const auto& [host, session] : sessions_) is_delivered &= session->confirm_delivery();
  return is_delivered;
}

Session* RemoteHosts::find(const net::Address& host) const {
  const auto session = sessions_.find(host);
  return session == sessions_.end() ? nullptr : session->second.get();
}

Session& RemoteHosts::open(const net::Address& host) {
  std::shared_ptr<Session>& session = sessions_[host];
  if (session) return *session;
  session = std::make_shared<Session>(
      loop_, directory_, host,
      Session::Handlers{handlers_.on_packet,
                        [this](const net::LinkPtr& link) { accepted_.erase(link); },
                        std::bind_front(&RemoteHosts::on_lost, this)});
  return *session;
}

void RemoteHosts::on_frame(const net::LinkPtr& link, net::Frame frame) {
  if (const auto known = accepted_.find(link); known != accepted_.end()) {
    known->second->on_frame(link, std::move(frame));
    return;
  }
  const actor::Packet packet = actor::packet_of(frame);
  const auto* greeting = std::get_if<actor::Greeting>(&packet);
  if (greeting == nullptr) throw Error(Fault::protocol, "a host must introduce itself first");
  on_greeting(link, *greeting);
}

void RemoteHosts::on_broken(const net::LinkPtr& link, const Error& error) {
  const auto known = accepted_.find(link);
  if (known != accepted_.end()) known->second->on_broken(link, error);
}

void RemoteHosts::on_greeting(const net::LinkPtr& link, const actor::Greeting& greeting) {
  const net::Address host = session_name(greeting);
  Session* known = find(host);
  if (greeting.your_session != 0 && (known == nullptr || known->id() != greeting.your_session)) {
    link->send(actor::frame_of(actor::Greeting{}));  // A refusal. The dialer will close the link.
    return;
  }
  if (known != nullptr && known->conflicts_with(greeting)) known->end_as_forgotten();
  directory_.add_own_name(greeting.to);
  directory_.set_silence_timeout(std::chrono::milliseconds(greeting.silence_ms));
  Session& session = open(host);
  accepted_[link] = &session;
  session.accept(link, greeting);
}

// A host that knows this one by two names has two sessions with it. The second is kept under a name
// that nothing is ever sent to, so it only receives.
net::Address RemoteHosts::session_name(const actor::Greeting& greeting) const {
  const net::Address second = text("{} as {}", greeting.from, greeting.to);
  const Session* first = find(greeting.from);
  const bool is_second =
      sessions_.contains(second) ||
      (first != nullptr && first->conflicts_with(greeting) && first->own_name() != greeting.to);
  return is_second ? second : greeting.from;
}

void RemoteHosts::on_lost(const actor::HostDown& down) {
  // The session is the caller, so it is destroyed later.
  loop_.post([ended = std::move(sessions_.extract(down.host).mapped())] {});
  lost_.insert(down.host, true);
  handlers_.on_lost(down);
}

}  // namespace roost::host
