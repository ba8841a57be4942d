// Runs the shipping Lighthouse and Member under simulated faults.

#include "chaos.hpp"
#include "seeds.hpp"

namespace roost::sim {
namespace {

std::vector<std::string> hard_parts() {
  using quorum::describe;
  using quorum::Reason;
  std::vector<std::string> wanted{"job: exact",
                                  "job: elastic",
                                  "job: DiLoCo",
                                  "job: TorchFT",
                                  "recovered, and healed once more",
                                  "lighthouse deposed",
                                  "a successor committed a doubtful round",
                                  "paused",
                                  "admitted during a pause",
                                  "admitted in a running job",
                                  "held for a replay",
                                  "held for a snapshot",
                                  "replayed",
                                  "replayed a once",
                                  "restored again",
                                  "a long once",
                                  "a void round",
                                  "hashed in full",
                                  "the digests of a round differed",
                                  "a buffer was backlogged",
                                  "a buffer overflowed",
                                  "a learner lost a donor",
                                  "a donor could not dial",
                                  "a rank was silent",
                                  "left early",
                                  "bootstrapped from a checkpoint",
                                  "no checkpoint to bootstrap from",
                                  "dismissed: " + describe(Reason::lost_track)};
  for (const Reason reason : {Reason::silent, Reason::hung, Reason::cut_off, Reason::diverged}) {
    wanted.push_back("removed: " + describe(reason));
  }
  for (const Reason reason :
       {Reason::job_over, Reason::no_majority, Reason::state_lost, Reason::too_few_replicas}) {
    wanted.push_back("ended: " + describe(reason));
  }
  return wanted;
}

}  // namespace
}  // namespace roost::sim

int main(int count, char** arguments) try {
  using namespace roost::sim;
  return roost::sim::run_seeds<Chaos>(count, arguments, hard_parts());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
