#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collective/all_reducer.hpp"
#include "collective/launch_order.hpp"
#include "replica/rank_leader.hpp"

namespace roost::replica {

// The trainer's description of a round. The first five fields must be the same on all replicas.
struct RoundSpec {
  std::uint64_t kind = 0;  // Tells a step from a sync, a `once` and so on.
  std::size_t floats = 0;  // The size of the vector, in which a double counts twice.
  std::size_t doubles = 0;
  bool dealt = true;  // This and `idle` are explained in quorum::Round.
  bool quantized = false;
  bool idle = false;
  // The work in this stream may still be reading the last round's sum.
  device::StreamId stream = 0;
  // The ranks of the replica run the same backward pass at the same time, unlike a pipeline's.
  bool in_lockstep = false;
};

struct ReducerSettings {
  bool shares_memory = true;
  std::uint32_t shares = 0;
  std::size_t floats = 0;
  std::optional<int> gpu;
  Duration link_timeout{};
  collective::NcclSettings nccl;
};

// The metadata of one voter's part in a round, which every replica receives with the sum.
struct Ballot {
  std::uint32_t replica = 0;
  std::uint64_t digest = 0;  // A digest of the weights that it computed with.
  std::string note;
};

// Where the trainer is to put a share's gradient, from the front.
struct Addend {
  Bytes vector;
  bool adds = false;     // It is added to what the vector holds.
  bool is_lent = false;  // It stays where it is, and the vector is unused. See Reducer::lend().
};

// Owns one rank's gradient vectors and runs its all-reduces with the same rank of the other
// replicas. It is for one thread at a time, although a round's all-reduce may run in the background
// while that thread fills the last share's vector.
class Reducer {
 public:
  Reducer(net::EventLoop& loop, const net::Address& address, const net::Token& token,
          const ReducerSettings& settings, RankLeader& leader);

  void start() { all_reducer_.start(); }
  const collective::Endpoint& endpoint() const { return all_reducer_.endpoint(); }
  Bytes allocate(std::size_t size) { return all_reducer_.allocate(size); }
  collective::SumPath path() const { return all_reducer_.path(); }

  // Switches to the current view, and ends the all-reduce of an earlier one. It must be called
  // before any partial sum is changed.
  RankLeader::CurrentView sync_with_view();

  void begin(const RoundSpec& spec);
  Addend open(std::uint32_t share, bool can_lend);
  // Gives the next pieces of the open addend, which saves a copy and a vector's memory. They must
  // not change until the round is committed, or take_lent() has returned.
  void lend(std::span<const device::Scattered::Piece> pieces) { lent_.value().append(pieces); }
  // Copies what was lent into its vector, before the trainer computes a further share.
  void take_lent();
  // Declares that the open addend is final up to there, once `writer` has done its work.
  void filled(std::size_t floats, device::StreamId writer);
  // Makes the later work of a stream wait until the GPU has added up the shares so far.
  void precede(device::StreamId next) { stream_->precede(next); }
  void wait_for_gpu() { stream_->finish(); }

  // Starts the all-reduce in the background, on as much of the open vector as is filled. Passing a
  // ballot declares that all of it is. All ranks of the replica must call it.
  void launch(const quorum::task::Reduce& task, const std::optional<Ballot>& ballot);
  // Runs the all-reduce to its end. Returns false if the attempt was aborted.
  bool reduce(const quorum::task::Reduce& task, const Ballot& ballot);
  const std::vector<Ballot>& ballots() const { return ballots_; }
  Bytes result() const { return result_.slice(0, spec_.floats * sizeof(float)); }

  // On a GPU, copies a replayed sum into the result vector, since there may be no room for a
  // second.
  Bytes place_replayed(const Bytes& sum);

  // Sums `vector` over the voters in place, outside a round. With a note, it also gathers all
  // notes.
  std::vector<Bytes> all_reduce(const quorum::Attempt& attempt, const quorum::MemberId& self,
                                const Bytes& vector, device::StreamId writer, bool quantized,
                                const std::optional<std::string>& note);

 private:
  struct Run {
    quorum::Attempt attempt;
    collective::InputProgress input;
    collective::LaunchOrder order;
    bool overlaps = true;  // Otherwise it gets its input only once that is complete.
    std::future<std::vector<Bytes>> notes;
  };

  void launch_in_order(const quorum::task::Reduce& task);
  void prepare(const quorum::task::Reduce& task, std::launch where, bool in_order = false);
  void complete_input(const Ballot& ballot);

  RankLeader& leader_;
  collective::AllReducer all_reducer_;
  std::uint32_t shares_;
  std::unique_ptr<device::Stream> stream_;
  collective::PartialSums sums_;
  Bytes result_;

  RoundSpec spec_;
  bool uses_nccl_ = false;  // The newest round with a vector may have.
  std::size_t filled_ = 0;
  std::optional<device::Scattered> lent_;
  std::vector<Ballot> ballots_;
  std::unique_ptr<Run> run_;
};

}  // namespace roost::replica
