#include "quorum/view.hpp"

#include <algorithm>

#include "base/hash.hpp"

namespace roost::quorum {

Mark Mark::genesis(std::uint64_t epoch) { return {0, hash_of({epoch})}; }

Mark Mark::next(std::uint64_t epoch) const { return {step + 1, hash_of({history, step, epoch})}; }

std::string describe(Reason reason) {
  switch (reason) {
    case Reason::died:
      return "its process was reported dead, or has been replaced";
    case Reason::left:
      return "it left the job";
    case Reason::disconnected:
      return "its connection to the lighthouse broke";
    case Reason::silent:
      return "it sent no heartbeat within the silence timeout";
    case Reason::hung:
      return "it had not finished the step when the hang timeout ran out";
    case Reason::cut_off:
      return "its connections to other replicas kept failing";
    case Reason::evicted:
      return "the job went on without it";
    case Reason::mismatch:
      return "its settings differ from the job's";
    case Reason::no_lighthouse:
      return "no lighthouse has answered for too long";
    case Reason::state_lost:
      return "no replica that holds the newest state is left";
    case Reason::too_few_replicas:
      return "the job has had fewer than its minimum of replicas for too long";
    case Reason::job_over:
      return "the job has finished";
  }
  return {};
}

std::optional<std::size_t> View::index_of(const MemberId& member) const {
  const auto seat = std::ranges::lower_bound(seats, member, {}, &Seat::member);
  if (seat == seats.end() || seat->member != member) return std::nullopt;
  return static_cast<std::size_t>(seat - seats.begin());
}

ShareList View::shares_of(std::size_t index, std::uint64_t step) const {
  if (step == base.step + 1) return seats.at(index).first_shares;
  return even_part(shares, seats.size(), index);
}

}  // namespace roost::quorum
