#include "replica/rank_group.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {
namespace {

// Silence is counted in heartbeats, so that time for which this process was stopped does not count.
constexpr Duration heartbeat_interval = std::chrono::milliseconds(50);
// A rank's death and the replica's dismissal both abort the group.
constexpr std::chrono::years until_aborted(100);

}  // namespace

RankGroup::RankGroup(std::uint32_t rank, std::uint32_t size, const net::Address& address,
                     const net::Token& token)
    : rank_(rank),
      size_(size),
      leader_address_(address),
      token_(token),
      peers_(rank == 0 ? size : 1) {
  if (rank >= size) {
    throw Error(Fault::invalid_argument, text("there is no rank {} among {}", rank, size));
  }
  if (is_leader() && size > 1) listener_.emplace(loop_, address, token, link_handlers());
}

net::LinkHandlers RankGroup::link_handlers() {
  return {.on_frame = std::bind_front(&RankGroup::on_frame, this),
          .on_broken = std::bind_front(&RankGroup::on_broken, this),
          .pump = &pump_};
}

void RankGroup::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  if (is_leader() && !listener_) return;
  if (listener_) {
    listener_->start();
  } else {
    const std::scoped_lock lock(mutex_);
    peers_[0].link = net::Link::dial(loop_, leader_address_, token_, link_handlers());
  }
  loop_.every(heartbeat_interval, [this] { heartbeat(); });
}

void RankGroup::send(Kind kind, const std::string& body) {
  const std::scoped_lock lock(mutex_);
  for (const Peer& peer : peers_) {
    if (peer.link) peer.link->send({net::encode(Head{kind, rank_}), Bytes::copy_of(body)});
  }
}

void RankGroup::broadcast(const std::string& message) { send(Kind::message, message); }

void RankGroup::notify(const std::string& notification) { send(Kind::notification, notification); }

std::optional<std::string> RankGroup::receive_broadcast(Duration timeout) {
  return receive(0, timeout);
}

std::optional<std::string> RankGroup::receive(std::size_t from, Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  std::unique_lock lock(mutex_);
  auto& messages = peers_[from].messages;
  while (messages.empty() && !aborted_ && Clock::now() < deadline) {
    lock.unlock();
    pump_.wait(changed_, deadline - Clock::now());
    lock.lock();
  }
  if (messages.empty()) return std::nullopt;
  std::string message = std::move(messages.front());
  messages.pop_front();
  return message;
}

std::vector<std::string> RankGroup::gather(std::string message) {
  if (!is_leader()) {
    send(Kind::message, message);
    return {};
  }
  std::vector<std::string> messages{std::move(message)};
  for (std::size_t rank = 1; rank < peers_.size(); ++rank) {
    auto next = receive(rank, until_aborted);
    if (!next) return {};
    messages.push_back(std::move(*next));
  }
  return messages;
}

std::vector<std::string> RankGroup::all_gather(std::string message) {
  std::vector<std::string> messages = gather(std::move(message));
  if (is_leader()) {
    if (messages.size() > 1) broadcast(net::encode(messages));
    return messages;
  }
  const auto all = receive_broadcast(until_aborted);
  return all ? net::decode<std::vector<std::string>>(*all) : messages;
}

void RankGroup::abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  changed_.ring();
}

void RankGroup::on_frame(const net::LinkPtr& link, const net::Frame& frame) {
  const auto head = net::decode<Head>(frame.head);
  std::unique_lock lock(mutex_);
  if (head.from >= peers_.size() || head.from == rank_ ||
      (peers_[head.from].link && peers_[head.from].link != link)) {
    throw Error(Fault::protocol, text("rank {} does not belong to this replica", head.from));
  }
  Peer& peer = peers_[head.from];
  peer.link = link;
  peer.missed_heartbeats = 0;
  if (head.kind == Kind::message) {
    peer.messages.emplace_back(frame.body.chars());
    changed_.ring();
  }
  lock.unlock();
  if (head.kind == Kind::notification) handlers_.on_notification(std::string(frame.body.chars()));
}

void RankGroup::on_broken(const net::LinkPtr& link, const Error& error) {
  std::unique_lock lock(mutex_);
  const auto peer = std::ranges::find(peers_, link, &Peer::link);
  if (peer == peers_.end()) return;
  lock.unlock();
  handlers_.on_lost(static_cast<std::uint32_t>(peer - peers_.begin()), error);
}

void RankGroup::heartbeat() {
  send(Kind::heartbeat, {});
  std::unique_lock lock(mutex_);
  for (std::uint32_t rank = 0; rank < peers_.size(); ++rank) {
    if (rank != rank_) ++peers_[rank].missed_heartbeats;
  }
  const auto quietest = std::ranges::max_element(peers_, {}, &Peer::missed_heartbeats);
  const Duration silence = quietest->missed_heartbeats * heartbeat_interval;
  lock.unlock();
  handlers_.on_heartbeat(static_cast<std::uint32_t>(quietest - peers_.begin()), silence);
}

}  // namespace roost::replica
