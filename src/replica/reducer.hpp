#pragma once

#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "collective/exchange.hpp"
#include "replica/delegate.hpp"

namespace roost::replica {

// What the trainer says of a round as it begins. The first five are the same on all replicas.
struct RoundTerms {
  std::uint64_t kind = 0;
  std::size_t floats = 0;  // The vector's size, in which a double counts twice.
  std::size_t doubles = 0;
  bool dealt = true;
  bool quantized = false;
  bool idle = false;
  std::uint64_t digest = 0;  // Of the weights.
  std::string note;
  device::StreamId stream = 0;  // Whose work so far may still read the last round's sum.
};

struct ReducerSettings {
  bool shares_memory = true;
  std::uint32_t shares = 0;
  std::size_t floats = 0;
  std::optional<int> gpu;
  Duration link_timeout{};
  collective::NcclSettings nccl;
};

// What every replica learns of one seat's part in a round.
struct SeatNotes {
  std::uint32_t replica = 0;
  std::uint64_t digest = 0;  // Of the weights that it has worked with.
  std::string note;
  std::vector<std::pair<std::uint32_t, std::string>> shares;
};

// One rank's vectors and all-reduces. For one thread at a time, although a round's all-reduce may
// run in the background while that thread fills the last share's vector.
class Reducer {
 public:
  Reducer(net::EventLoop& loop, const net::Address& address, const net::Token& token,
          const ReducerSettings& settings, Delegate& delegate);

  void start() { exchange_.start(); }
  const collective::Endpoint& endpoint() const { return exchange_.endpoint(); }
  Bytes allocate(std::size_t size) { return exchange_.allocate(size); }
  collective::SumPath path() const { return exchange_.path(); }

  // Ends what belongs to a view that has passed. Must come before any sum is changed.
  Delegate::Seating catch_up();

  void begin(const RoundTerms& terms, std::uint32_t replica);
  Bytes open(std::uint32_t share);
  void follow(device::StreamId writer) { stream_->follow(writer); }
  void filled(std::size_t floats);
  // Waits for the GPU.
  void finish_share() { stream_->finish(); }
  void add_note(std::uint32_t share, std::string note);

  // In the background, as far as the open vector is filled. A digest says that all of it is.
  void launch(const quorum::task::Reduce& task, std::optional<std::uint64_t> digest);
  // False if the attempt was aborted.
  bool reduce(const quorum::task::Reduce& task, std::uint64_t digest);
  const std::vector<SeatNotes>& notes() const { return notes_; }
  Bytes result() const { return result_.slice(0, terms_.floats * sizeof(float)); }

  // A replayed sum, where the trainer has its own: on a GPU there may be no room for a second.
  Bytes place_replayed(const Bytes& sum);

  // Outside a round: sums `vector` over the seats in place, and gathers the notes if there is one.
  std::vector<Bytes> all_reduce(const quorum::Attempt& attempt, const quorum::MemberId& self,
                                const Bytes& vector, device::StreamId writer, bool quantized,
                                const std::optional<std::string>& note);

 private:
  struct Run {
    quorum::Attempt attempt;
    collective::Supply supply;
    std::future<std::vector<Bytes>> notes;
  };

  void prepare(const quorum::task::Reduce& task, std::launch where);
  void complete_supply(std::uint64_t digest);

  Delegate& delegate_;
  collective::Exchange exchange_;
  std::uint32_t shares_;
  std::unique_ptr<device::Stream> stream_;
  collective::PartialSums sums_;
  Bytes result_;

  RoundTerms terms_;
  std::size_t filled_ = 0;
  SeatNotes own_notes_;
  std::vector<SeatNotes> notes_;
  std::unique_ptr<Run> run_;
};

}  // namespace roost::replica
