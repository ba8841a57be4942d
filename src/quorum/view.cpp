#include "quorum/view.hpp"

#include <algorithm>

#include "base/hash.hpp"

namespace roost::quorum {

CommitId CommitId::genesis(std::uint64_t epoch) { return {0, hash_of({epoch})}; }

CommitId CommitId::next(std::uint64_t epoch) const {
  return {round + 1, hash_of({history, round, epoch})};
}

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
    case Reason::diverged:
      return "its weights differ from the other replicas'";
    case Reason::lost_track:
      return "it lost its donors while it was catching up";
    case Reason::no_majority:
      return "the replicas' weights differ, and no majority agrees. Give the Replica all that "
             "outlives a step as its state, and update it on every replica alike. If that is so, "
             "suspect the hardware, and resume from the last checkpoint";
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
  const auto voter = std::ranges::lower_bound(voters, member, {}, &Voter::member);
  if (voter == voters.end() || voter->member != member) return std::nullopt;
  return static_cast<std::size_t>(voter - voters.begin());
}

ShareList View::shares_of(std::size_t index, std::uint64_t round) const {
  return round == base.round + 1 ? voters.at(index).first_shares : even_shares(index);
}

ShareList View::even_shares(std::size_t index) const {
  const std::size_t parts = std::max<std::size_t>(voters.size(), config.elastic ? full_size : 0);
  return even_part(config.shares, parts, index);
}

bool View::needs_full_hash(std::uint64_t round) const {
  return round == base.round + 1 && std::ranges::count(voters, base.round, &Voter::joined) > 0;
}

}  // namespace roost::quorum
