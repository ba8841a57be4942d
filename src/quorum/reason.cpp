#include "quorum/reason.hpp"

namespace roost::quorum {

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

}  // namespace roost::quorum
