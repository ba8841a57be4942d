#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "net/listener.hpp"

namespace roost::replica {

// Links the ranks of one replica to rank 0, the *captain*, who alone speaks to the lighthouse.
//
// Words are ordered: every rank must make the matching calls in the same order, from its trainer's
// thread. So at most a few wait at a time. Notices are delivered at once, on the crew's thread.
class Crew {
 public:
  struct Handlers {
    std::function<void(const std::string&)> on_notice;
    std::function<void(std::uint32_t rank, const Error&)> on_lost;
    // Regularly: the rank that has been silent for longest, and for how long.
    std::function<void(std::uint32_t rank, Duration)> on_pulse;
  };

  // The captain listens at `address`, and the others dial it.
  Crew(std::uint32_t rank, std::uint32_t size, const net::Address& address,
       const net::Token& token);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() { stop(); }

  std::uint32_t rank() const { return rank_; }
  std::uint32_t size() const { return size_; }
  bool is_captain() const { return rank_ == 0; }
  net::Address address() const { return listener_ ? listener_->address() : ""; }

  // Once, before any word.
  void start(Handlers handlers);
  void stop() { loop_.stop(); }

  // From the captain to all. hear() gives null at the timeout, and after abort().
  void tell(const std::string& word);
  std::optional<std::string> hear(Duration timeout);
  // The captain gets every rank's word, and the others nothing. Nor does it after abort().
  std::vector<std::string> gather(std::string word);
  // All get every rank's word, or nothing after abort().
  std::vector<std::string> confer(std::string word);

  // Any thread. From the captain to all, or from another rank to the captain.
  void notify(const std::string& notice);
  void abort();

 private:
  enum class Kind : std::uint8_t { pulse, word, notice };
  friend constexpr Kind last_value(Kind /*unused*/) { return Kind::notice; }
  struct Head {
    Kind kind = Kind::pulse;
    std::uint32_t from = 0;
  };
  struct Mate {
    net::LinkPtr link;
    std::deque<std::string> words;
    std::uint32_t missed_pulses = 0;
  };

  net::LinkHandlers link_handlers();
  void send(Kind kind, const std::string& body);
  void on_frame(const net::LinkPtr& link, const net::Frame& frame);
  void on_broken(const net::LinkPtr& link, const Error& error);
  void pulse();

  net::EventLoop loop_{"roost-crew"};
  std::uint32_t rank_;
  std::uint32_t size_;
  net::Address captain_;
  net::Token token_;
  std::optional<net::Listener> listener_;
  Handlers handlers_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Mate> mates_;  // By rank. The others know only the captain.
  bool aborted_ = false;
};

}  // namespace roost::replica
