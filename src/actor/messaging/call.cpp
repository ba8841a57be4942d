#include "actor/messaging/call.hpp"

#include <algorithm>
#include <utility>

namespace roost::actor {

void Call::record(std::size_t index, Answer answer) {
  const std::scoped_lock lock(mutex_);
  if (index >= answers_.size()) throw Error(Fault::protocol, "a reply names an unknown rank");
  if (done_ || answers_[index]) return;
  const bool fatal = answer.outcome == Outcome::failed && gather_ != Gather::each;
  answers_[index] = std::move(answer);
  arrivals_.push_back(index);
  done_ = fatal || arrivals_.size() == answers_.size();
  if (done_ || gather_ == Gather::each) subscribers_.ring(id_);
}

void Call::subscribe(const std::shared_ptr<Doorbell>& doorbell) {
  const std::scoped_lock lock(mutex_);
  subscribers_.add(doorbell);
}

const std::vector<std::optional<Answer>>& Call::answers() const {
  ROOST_ASSERT(done_);
  return answers_;
}

std::optional<std::pair<std::size_t, Answer>> Call::arrival(std::size_t earlier) const {
  const std::scoped_lock lock(mutex_);
  if (earlier >= arrivals_.size()) return std::nullopt;
  return std::pair(arrivals_[earlier], answers_[arrivals_[earlier]].value());
}

CallPtr PendingCalls::open(const Destination& to, Gather gather) {
  auto call = std::make_shared<Call>(++last_id_, to.ranks.size(), gather);
  if (!call->done())
    calls_.emplace_hint(calls_.end(), last_id_, Pending{call, to.procs.id, to.ranks});
  return call;
}

CallPtr PendingCalls::open(const std::vector<net::Address>& hosts) {
  auto call = std::make_shared<Call>(++last_id_, hosts.size(), Gather::each);
  if (!call->done()) calls_[last_id_] = {.call = call, .hosts = hosts};
  return call;
}

void PendingCalls::record(std::uint64_t call, std::size_t index, Answer answer) {
  const auto pending = calls_.find(call);
  if (pending == calls_.end()) return;
  pending->second.call->record(index, std::move(answer));
  if (pending->second.call->done()) calls_.erase(pending);
}

void PendingCalls::delegate(std::uint64_t call, std::uint32_t index, const ProcId& to) {
  const auto pending = calls_.find(call);
  if (pending != calls_.end() && index < pending->second.ranks.size())
    pending->second.delegates[index] = to;
}

void PendingCalls::proc_down(const ProcDown& down) {
  const Answer answer{Outcome::failed, Bytes::copy_of(down.cause)};
  std::erase_if(calls_, [&](const auto& entry) {
    const auto& [call, mesh, ranks, hosts, delegates] = entry.second;
    for (const auto& [index, delegate] : delegates) {
      if (delegate == down.proc) call->record(index, answer);
    }
    const auto rank = std::ranges::lower_bound(ranks, down.proc.rank);
    if (mesh == down.proc.mesh && rank != ranks.end() && *rank == down.proc.rank) {
      call->record(static_cast<std::size_t>(rank - ranks.begin()), answer);
    }
    return call->done();
  });
}

void PendingCalls::host_down(const std::optional<net::Address>& host, Outcome outcome,
                             const std::string& cause) {
  const Answer answer{outcome, Bytes::copy_of(cause)};
  std::erase_if(calls_, [&](const auto& entry) {
    const Pending& pending = entry.second;
    for (std::size_t index = 0; index < pending.hosts.size(); ++index) {
      if (!host || pending.hosts[index] == *host) pending.call->record(index, answer);
    }
    return pending.call->done();
  });
}

}  // namespace roost::actor
