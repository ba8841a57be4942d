#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "collective/exchange.hpp"
#include "heal/snapshot.hpp"
#include "quorum/member_client.hpp"

namespace roost::replica {

// What the trainer has to do next.
namespace turn {

struct Idle {};  // Nothing yet; ask again.

struct Restore {  // Load this state, then call restored().
  std::uint64_t step = 0;
  std::uint32_t donor = 0;
  heal::Parts parts;
};

struct Begin {  // Once, before any of those below: the replica holds the state after `step`.
  std::uint64_t step = 0;
};

struct Offer {};  // Call offer().

struct Compute {  // Fill share_vector(), then call computed().
  std::uint32_t share = 0;
};

struct Commit {  // result() is the step's sum, until the next step's all-reduce.
  std::uint64_t step = 0;
  std::vector<std::uint32_t> replicas;
  bool leader = false;
  std::vector<std::string> notes;  // One per share, in order.
};

}  // namespace turn

using Turn = std::variant<turn::Idle, turn::Restore, turn::Begin, turn::Offer, turn::Compute,
                          turn::Commit, quorum::Dismissal>;

struct ParticipantSettings {
  quorum::MemberId id;
  std::string view_store;
  std::uint32_t shares = 1;
  std::size_t floats = 0;
  std::vector<quorum::Setting> settings;
  Duration patience = std::chrono::minutes(10);
};

// One replica's part in a training job. It does the member's tasks that need no model, such as the
// all-reduce and fetching a snapshot, with all their retries, and hands the others to the trainer.
// For the trainer's thread alone.
class Participant {
 public:
  Participant(const ParticipantSettings& settings, const net::Token& token);
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  ~Participant();

  // The timeout does not cut an all-reduce or a transfer short; only the lighthouse does.
  Turn next_turn(Duration timeout);

  void restored();
  // The parts must not change before the next Commit.
  void offer(const heal::Parts& parts);
  Bytes share_vector();
  // Every replica gets the note with the Commit.
  void computed(std::uint32_t share, std::string note);
  const Bytes& result() const { return result_; }

  // Tells the job that this replica is done, and waits for that to be recorded.
  void leave(Duration timeout);

 private:
  struct ShareNote {
    std::uint32_t share = 0;
    std::string note;
  };

  Turn fetch(const quorum::task::Heal& task, const std::stop_token& stop);
  void reduce(const quorum::task::Reduce& task, const std::stop_token& stop);
  Turn apply(const quorum::task::Apply& task);
  void on_link_broken(std::uint64_t epoch, std::uint32_t rank, const Error& error);

  // Two threads, so that heartbeats never queue behind gradients.
  net::EventLoop control_loop_{"roost-member"};
  net::EventLoop data_loop_{"roost-data"};
  net::Token token_;
  collective::PartialSums sums_;
  Bytes result_;
  collective::Exchange exchange_;
  rdma::Exporter exporter_;
  quorum::MemberClient client_;

  std::optional<quorum::Mark> state_;  // Null until the Begin.
  std::uint64_t restoring_epoch_ = 0;
  std::optional<heal::Offer> offer_;
  Bytes share_vector_;
  std::vector<ShareNote> own_notes_;
  std::vector<std::string> all_notes_;
};

}  // namespace roost::replica
