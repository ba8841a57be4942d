#include "replica/crew.hpp"

#include <algorithm>
#include <utility>

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::replica {
namespace {

// Silence is counted in pulses, so that time for which this process was stopped does not count.
constexpr Duration pulse_interval = std::chrono::milliseconds(50);

}  // namespace

Crew::Crew(std::uint32_t rank, std::uint32_t size, const net::Address& address,
           const net::Token& token)
    : rank_(rank), size_(size), captain_(address), token_(token), mates_(rank == 0 ? size : 1) {
  if (rank >= size) {
    throw Error(Fault::invalid_argument, text("there is no rank {} among {}", rank, size));
  }
  if (is_captain() && size > 1) listener_.emplace(loop_, address, token, link_handlers());
}

net::LinkHandlers Crew::link_handlers() {
  return {.on_frame = std::bind_front(&Crew::on_frame, this),
          .on_broken = std::bind_front(&Crew::on_broken, this)};
}

void Crew::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  if (is_captain() && !listener_) return;
  if (listener_) {
    listener_->start();
  } else {
    const std::scoped_lock lock(mutex_);
    mates_[0].link = net::Link::dial(loop_, captain_, token_, link_handlers());
  }
  loop_.every(pulse_interval, [this] { pulse(); });
}

void Crew::send(Kind kind, const std::string& body) {
  const std::scoped_lock lock(mutex_);
  for (const Mate& mate : mates_) {
    if (mate.link) mate.link->send({net::encode(Head{kind, rank_}), Bytes::copy_of(body)});
  }
}

void Crew::tell(const std::string& word) { send(Kind::word, word); }

void Crew::notify(const std::string& notice) { send(Kind::notice, notice); }

std::optional<std::string> Crew::hear(Duration timeout) {
  std::unique_lock lock(mutex_);
  auto& words = mates_[0].words;
  changed_.wait_for(lock, timeout, [&] { return !words.empty() || aborted_; });
  if (words.empty()) return std::nullopt;
  std::string word = std::move(words.front());
  words.pop_front();
  return word;
}

std::vector<std::string> Crew::gather(std::string word) {
  if (!is_captain()) {
    send(Kind::word, word);
    return {};
  }
  std::vector<std::string> words{std::move(word)};
  std::unique_lock lock(mutex_);
  for (std::size_t rank = 1; rank < mates_.size(); ++rank) {
    auto& waiting = mates_[rank].words;
    changed_.wait(lock, [&] { return !waiting.empty() || aborted_; });
    if (waiting.empty()) return {};
    words.push_back(std::move(waiting.front()));
    waiting.pop_front();
  }
  return words;
}

std::vector<std::string> Crew::confer(std::string word) {
  std::vector<std::string> words = gather(std::move(word));
  if (is_captain()) {
    if (words.size() > 1) tell(net::encode(words));
    return words;
  }
  // Only the captain's end, or its dismissal, cuts this short.
  constexpr std::chrono::years unbounded(100);
  const auto all = hear(unbounded);
  return all ? net::decode<std::vector<std::string>>(*all) : words;
}

void Crew::abort() {
  const std::scoped_lock lock(mutex_);
  aborted_ = true;
  changed_.notify_all();
}

void Crew::on_frame(const net::LinkPtr& link, const net::Frame& frame) {
  const auto head = net::decode<Head>(frame.head);
  std::unique_lock lock(mutex_);
  if (head.from >= mates_.size() || head.from == rank_ ||
      (mates_[head.from].link && mates_[head.from].link != link)) {
    throw Error(Fault::protocol, text("rank {} does not belong to this replica", head.from));
  }
  Mate& mate = mates_[head.from];
  mate.link = link;
  mate.missed_pulses = 0;
  if (head.kind == Kind::word) {
    mate.words.emplace_back(frame.body.chars());
    changed_.notify_all();
  }
  lock.unlock();
  if (head.kind == Kind::notice) handlers_.on_notice(std::string(frame.body.chars()));
}

void Crew::on_broken(const net::LinkPtr& link, const Error& error) {
  std::unique_lock lock(mutex_);
  const auto mate = std::ranges::find(mates_, link, &Mate::link);
  if (mate == mates_.end()) return;
  lock.unlock();
  handlers_.on_lost(static_cast<std::uint32_t>(mate - mates_.begin()), error);
}

void Crew::pulse() {
  send(Kind::pulse, {});
  std::unique_lock lock(mutex_);
  for (std::uint32_t rank = 0; rank < mates_.size(); ++rank) {
    if (rank != rank_) ++mates_[rank].missed_pulses;
  }
  const auto quietest = std::ranges::max_element(mates_, {}, &Mate::missed_pulses);
  const Duration silence = quietest->missed_pulses * pulse_interval;
  lock.unlock();
  handlers_.on_pulse(static_cast<std::uint32_t>(quietest - mates_.begin()), silence);
}

}  // namespace roost::replica
