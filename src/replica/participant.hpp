#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "heal/donor.hpp"
#include "heal/intake.hpp"
#include "replica/reducer.hpp"

namespace roost::replica {

// What the trainer has to do next. See quorum::task for those that it shares with the member.
namespace turn {

struct Idle {};  // Nothing yet; ask again.

struct Restore {  // Load this state, then call restored().
  std::vector<std::uint32_t> donors;
  Bytes head;
  std::vector<Bytes> parts;
};

struct Offer {};  // Call offer().

struct Commit {
  std::uint64_t kind = 0;
  std::vector<SeatNotes> notes;  // In the order of the seats.
  bool leader = false;
  Bytes sum;  // The trainer's, until it begins the next round.
};

}  // namespace turn

using Turn = std::variant<turn::Idle, quorum::task::Found, turn::Restore, turn::Offer,
                          quorum::task::Proceed, quorum::task::Leave, quorum::task::Compute,
                          quorum::task::Audit, turn::Commit, quorum::Dismissal>;

struct ParticipantSettings {
  quorum::MemberId id;
  // The lighthouse is at this address or, if there is none, at the one in that file.
  net::Address lighthouse;
  std::string lighthouse_file;
  net::Address listen = net::any_loopback_port();
  bool shares_memory = true;

  std::string name;
  quorum::Charter charter;
  std::uint64_t progress = 0;
  std::size_t floats = 0;  // Of the largest round that is expected.
  std::optional<int> gpu;  // Where the vectors lie.
  collective::NcclSettings nccl = collective::NcclSettings::usual();

  Duration patience = std::chrono::minutes(10);
  Duration link_timeout{};  // See net::LinkHandlers::delivery_timeout.
  int hang_signal = 0;      // Sent to the trainer's thread if it is evicted as hung.
};

// One rank's part in a training job. It does the member's tasks that need no model, such as the
// all-reduce and fetching a snapshot, with all their retries, and hands the others to the trainer.
// For the trainer's thread alone. All ranks of a replica make the same calls.
class Participant {
 public:
  Participant(std::shared_ptr<Crew> crew, const ParticipantSettings& settings,
              const net::Token& token);
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  ~Participant();

  // See quorum::Member.
  void enter(bool keeps_state);
  void begin(const RoundTerms& terms);
  // The timeout does not cut an all-reduce short; only the lighthouse does.
  Turn next_turn(Duration timeout);

  void founded();
  void restored();
  // The parts must not change before the next Commit, or a call of settle(). On a GPU, all work
  // on them must be over.
  void offer(Bytes head, std::vector<Bytes> parts);
  void settle() { donor_.settle(); }
  // About how large a snapshot is, so that memory for it can be made ready before it is wanted.
  void expect_snapshots_of(std::size_t size) { snapshot_size_ = size; }
  void audited(std::uint64_t digest);
  void warmed();
  void set_patient(bool patient);

  // The vector of the share being computed, or of the seat in a round that is not dealt. It is
  // filled from the front, and what is filled may be on its way at once.
  Bytes open_vector();
  // On a GPU, for each stream that has been given work on it since the last filled().
  void follow(device::StreamId writer) { reducer_.follow(writer); }
  void filled(std::size_t floats) { reducer_.filled(floats); }
  // Every replica gets the note with the Commit. Without one the share is left out.
  void computed(std::optional<std::string> note);
  // Lets the all-reduce of a round that is not dealt run until the next turn.
  void overlap();

  // Between rounds, for a trainer that averages by itself. Any one thread at a time.
  std::shared_ptr<const quorum::View> view() { return delegate_.seating().view; }
  std::uint64_t round() const { return state_.round; }
  Bytes allocate(std::size_t size) { return reducer_.allocate(size); }
  std::vector<Bytes> all_reduce(std::uint64_t epoch, const Bytes& vector, device::StreamId writer,
                                bool quantized, const std::optional<std::string>& note);

  // Any thread.
  collective::SumPath sum_path() const { return reducer_.path(); }

  // Every rank's word, or none once the replica is dismissed.
  std::vector<std::string> confer(std::string word) {
    return delegate_.crew().confer(std::move(word));
  }
  // Any thread, on any rank.
  void ask_to_leave() { delegate_.raise(Delegate::WantsToLeave{}); }
  // Tells the job that this replica is going, and waits for that to be recorded.
  void leave(bool finished, Duration timeout);

 private:
  void take(const quorum::Lesson& lesson, Duration timeout);
  Turn restore(const quorum::task::Restore& task);
  Turn replay();
  std::uint64_t digest_for(const quorum::task::Reduce& task);
  void reduce(const quorum::task::Reduce& task);
  Turn apply(const quorum::task::Apply& task);
  void stop();
  void prepare_to_donate(const quorum::Standing& standing);
  void on_standing(const quorum::Standing& standing);

  net::EventLoop data_loop_{"roost-data"};
  quorum::MemberId id_;
  int hang_signal_;
  pid_t trainer_thread_;
  Delegate delegate_;
  Reducer reducer_;
  heal::Donor donor_;
  heal::Intake intake_;
  std::atomic<std::size_t> snapshot_size_ = 0;
  std::atomic<bool> knows_of_dismissal_ = false;

  quorum::Mark state_;
  std::uint64_t operations_ = 0;
  RoundTerms terms_;
  std::uint64_t audit_ = 0;
  std::optional<quorum::task::Compute> computing_;
  std::vector<quorum::Lesson> to_offer_;
  std::uint64_t received_in_ = 0;  // The lesson.
  std::optional<heal::Shipment> received_;
};

}  // namespace roost::replica
