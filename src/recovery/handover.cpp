#include "recovery/handover.hpp"

namespace roost::recovery {
namespace {

// Replicas that get a signal together do not all report it at the same moment.
constexpr std::chrono::seconds wait_for_other_leavers{2};
constexpr std::chrono::seconds wait_for_leader{10};

}  // namespace

void Handover::on_leaving(ReplicaId replica, std::uint64_t step, bool writes) {
  training_.erase(replica);
  if (writes) {
    writers_.insert(replica);
  } else {
    waiting_[replica] = {step};
  }
}

void Handover::on_gone(ReplicaId replica) {
  training_.erase(replica);
  waiting_.erase(replica);
  writers_.erase(replica);
}

std::vector<Handover::LetGo> Handover::decide(
    const std::function<bool(ReplicaId)>& is_about_to_leave, Time now) {
  std::vector<LetGo> orders;
  if (waiting_.empty()) return orders;
  std::optional<std::uint64_t> staying;  // The furthest step of those that stay.
  for (const auto& [replica, step] : training_) {
    if (!is_about_to_leave(replica)) staying = std::max(staying.value_or(0), step);
  }
  for (auto& [replica, waiter] : waiting_) {
    const Duration waited = now - waiter.since.emplace(waiter.since.value_or(now));
    const bool others_go_on =
        staying && (*staying > waiter.step + 1 || waited > wait_for_other_leavers);
    if (waiter.step <= saved_ || others_go_on) orders.push_back({replica, false});
  }
  for (const LetGo& order : orders) waiting_.erase(order.replica);
  if (waiting_.empty() || !writers_.empty()) return orders;

  const auto furthest =
      std::ranges::max_element(waiting_, {}, [](const auto& entry) { return entry.second.step; });
  if (training_.empty() || now - furthest->second.since.value() > wait_for_leader) {
    orders.push_back({furthest->first, true});
    writers_.insert(furthest->first);
    waiting_.erase(furthest);
  }
  return orders;
}

bool Handover::has_other_than(ReplicaId replica) const {
  return writers_.size() > writers_.count(replica) || waiting_.size() > waiting_.count(replica);
}

}  // namespace roost::recovery
