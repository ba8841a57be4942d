#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "base/clock.hpp"

namespace roost::sim {

using namespace std::chrono_literals;

// Uses only the engine's raw output, so that a seed means the same with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t any() { return engine_(); }
  std::uint32_t below(std::size_t limit) { return static_cast<std::uint32_t>(any() % limit); }
  bool percent(std::uint32_t chance) { return below(100) < chance; }
  Duration up_to(Duration limit) {
    return Duration(1 + (any() % static_cast<std::uint64_t>(limit.count())));
  }

 private:
  std::mt19937_64 engine_;
};

// A simulated process.
struct Node {
  int id = 0;
  bool alive = true;
  Time frozen_until;
};

// Simulated time, and the network between nodes.
class Scheduler {
 public:
  using Action = std::function<void()>;

  struct Weather {
    std::uint32_t loss_percent = 0;
    std::uint32_t duplicate_percent = 0;
    std::uint32_t late_percent = 0;  // Late enough to arrive in another epoch or term.
  };

  explicit Scheduler(Dice& dice) : dice_(dice) {}

  Time now() const { return now_; }

  void after(Duration delay, Action action) { queue_.emplace(now_ + delay, std::move(action)); }

  // Never runs if the node has died, and waits while it is frozen.
  void on(const Node& node, Duration delay, Action action) {
    after(delay, [this, &node, action = std::move(action)] {
      if (!node.alive) return;
      if (now_ < node.frozen_until) {
        on(node, node.frozen_until - now_ + dice_.up_to(1ms), action);
      } else {
        action();
      }
    });
  }

  void send(const Node& from, const Node& to, const Action& deliver) {
    if (!reaches(from, to) || dice_.percent(weather.loss_percent)) return;
    do {
      on(to, dice_.up_to(dice_.percent(weather.late_percent) ? 2s : 3ms), deliver);
    } while (dice_.percent(weather.duplicate_percent));
  }

  bool reaches(const Node& from, const Node& to) const { return !cuts_.contains({from.id, to.id}); }

  // It cuts one direction only.
  void cut(const Node& from, const Node& to, Duration duration) {
    const auto entry = cuts_.insert({from.id, to.id});
    after(duration, [this, entry] { cuts_.erase(entry); });
  }

  void run_next() {
    auto next = queue_.extract(queue_.begin());
    now_ = next.key();
    next.mapped()();
  }

  Weather weather;

 private:
  Dice& dice_;
  Time now_;
  std::multimap<Time, Action> queue_;
  std::multiset<std::pair<int, int>> cuts_;
};

}  // namespace roost::sim
