#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "heal/donor.hpp"
#include "heal/receiver.hpp"
#include "replica/reducer.hpp"

namespace roost::replica {

// What the trainer has to do next. The other alternatives of Action are described in quorum::task.
namespace action {

struct Idle {};  // There is nothing to do yet, so ask again.

// Load this snapshot, and then call restored().
struct Restore {
  std::vector<std::uint32_t> donors;
  Bytes head;
  std::vector<Bytes> parts;
};

struct SendSnapshot {};  // Pass the current state to send_snapshot().

struct Reduce {};  // All of this replica's shares are computed, so call reduce().

// The round is committed, so apply its sum to the weights.
struct Commit {
  std::uint64_t kind = 0;
  std::vector<Ballot> ballots;  // They are in the order of the voters.
  bool is_first_voter = false;
  Bytes sum;  // The trainer may use this memory until it begins the next round.
};

}  // namespace action

using Action =
    std::variant<action::Idle, quorum::task::Bootstrap, action::Restore, action::SendSnapshot,
                 quorum::task::Proceed, quorum::task::Leave, quorum::task::Compute,
                 quorum::task::HashWeights, action::Reduce, action::Commit, quorum::Dismissal>;

struct ParticipantSettings {
  quorum::MemberId id;
  // The lighthouse's address. If it is empty, the address is read from `lighthouse_file`.
  net::Address lighthouse;
  std::string lighthouse_file;
  net::Address listen = net::any_loopback_port();
  bool shares_memory = true;

  std::string name;
  quorum::JobConfig config;
  std::uint64_t progress = 0;
  std::size_t floats = 0;  // The size of the largest vector that is expected.
  std::optional<int> gpu;  // The GPU that holds the vectors, if any.
  collective::NcclSettings nccl = collective::NcclSettings::from_environment();

  // It gives up if the lighthouse, or another rank, is silent for this long.
  Duration timeout = std::chrono::minutes(10);
  Duration link_timeout{};  // See net::LinkHandlers::delivery_timeout.
  int hang_signal = 0;      // This is sent to the trainer's thread if it is evicted as hung.
};

// One rank's part in a training job, and the interface between the Python trainer and the runtime.
//
// The trainer calls next_action() in a loop. The participant itself does the tasks that need no
// model, such as fetching a snapshot, with all their retries. It returns the
// others to the trainer as actions. Unless a method says otherwise, it is for the trainer's thread
// only, and all ranks of a replica must make the same calls.
class Participant {
 public:
  Participant(std::shared_ptr<RankGroup> group, const ParticipantSettings& settings,
              const net::Token& token);
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  ~Participant();

  // These two are explained in quorum::Member.
  void enter();
  void begin(const RoundSpec& spec);
  Action next_action(Duration timeout);

  void bootstrapped();
  void restored();
  // The parts must not change until the next Commit, or until wait_for_snapshot() has returned. On
  // a GPU, all work on them must have finished.
  void send_snapshot(Bytes head, std::vector<Bytes> parts);
  void wait_for_snapshot() { donor_.wait_for_snapshot(); }
  // Gives the approximate size of a snapshot, so that its memory can be prepared in advance.
  void expect_snapshots_of(std::size_t size) { snapshot_size_ = size; }
  void weights_hashed(std::uint64_t digest);
  void warmed();
  void suspend_deadline(bool deadline_suspended);

  // Opens the addend for the share that is being computed or, in a round that is not dealt, for
  // this voter. The filled part may be sent at once. These three are explained in Reducer.
  Addend open_addend(bool can_lend);
  void lend(std::span<const device::Scattered::Piece> pieces) { reducer_.lend(pieces); }
  void filled(std::size_t floats, device::StreamId writer) { reducer_.filled(floats, writer); }
  // Reports that the share is done. The next one will be computed in `stream`.
  void computed(bool took_work, device::StreamId stream);
  // Runs the all-reduce, which only a decision of the lighthouse interrupts, and then votes with
  // that digest of the weights. Every replica gets the note with the Commit.
  void reduce(std::uint64_t digest, std::string note);
  // Starts the all-reduce of a round that is not dealt, so that it runs until the Reduce. That must
  // get the same arguments.
  void overlap(std::uint64_t digest, std::string note);

  // These are for a trainer that runs its own all-reduces between rounds. They may be called from
  // any one thread at a time.
  std::shared_ptr<const quorum::View> view() { return leader_.current_view().view; }
  std::uint64_t round() const { return state_.round; }
  Bytes allocate(std::size_t size) { return reducer_.allocate(size); }
  std::vector<Bytes> all_reduce(std::uint64_t epoch, const Bytes& vector, device::StreamId writer,
                                bool quantized, const std::optional<std::string>& note);

  // This may be called from any thread.
  collective::SumPath sum_path() const { return reducer_.path(); }

  // Returns the message of every rank of this replica, or none once the replica is dismissed.
  std::vector<std::string> all_gather_ranks(std::string message) {
    return leader_.group().all_gather(std::move(message));
  }
  // This may be called from any thread, and on any single rank.
  void ask_to_leave() { leader_.report_event(RankLeader::WantsToLeave{}); }
  // Tells the lighthouse that this replica is leaving, and waits until that is recorded.
  void leave(bool finished, Duration timeout);

 private:
  void receive(const quorum::StateTransfer& transfer, Duration timeout);
  Action restore(const quorum::task::Restore& task);
  Action replay();
  Ballot ballot_for(const quorum::task::Reduce& task, std::uint64_t digest, std::string note);
  Action apply(const quorum::task::Apply& task);
  void stop();
  void prepare_to_donate(const quorum::MemberStatus& status);
  void on_status(const quorum::MemberStatus& status);

  net::EventLoop data_loop_{"roost-data"};
  quorum::MemberId id_;
  int hang_signal_;
  pid_t trainer_thread_;
  RankLeader leader_;
  Reducer reducer_;
  heal::Donor donor_;
  heal::Receiver receiver_;
  std::atomic<std::size_t> snapshot_size_ = 0;
  std::atomic<bool> trainer_saw_dismissal_ = false;

  quorum::CommitId state_;
  std::uint64_t operations_ = 0;
  RoundSpec spec_;
  std::uint64_t full_hash_ = 0;
  std::optional<quorum::task::Compute> computing_;
  std::optional<quorum::task::Reduce> to_reduce_;
  std::vector<quorum::StateTransfer> to_donate_;
  std::uint64_t received_in_ = 0;  // The id of the state transfer that `received_` came from.
  std::optional<heal::Payload> received_;
};

}  // namespace roost::replica
