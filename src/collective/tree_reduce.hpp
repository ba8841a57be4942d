#pragma once

#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "collective/partial_sums.hpp"

namespace roost::collective {

// A rank's few bytes that every rank gets as they are.
struct Note {};

// One chunk of one partial sum, for the rank that owns the chunk.
struct Addend {
  std::uint64_t chunk = 0;
  ShareRange node;
};

// One chunk of the result, from its owner to all.
struct Total {
  std::uint64_t chunk = 0;
};

using Piece = std::variant<Note, Addend, Total>;

// One rank's part in an all-reduce, without I/O.
//
// The vector is cut into chunks, owned by the ranks in turn. An owner gathers its chunk of all
// partial sums, finishes the share tree, and sends the total back. A ring would move as many bytes,
// but would add in an order that depends on the number of ranks. The partial sums stay intact, so
// an aborted attempt loses no work.
class TreeReduce {
 public:
  using Send = std::function<void(std::uint32_t rank, const Piece&, Bytes body)>;

  // Sends the first pieces.
  TreeReduce(std::uint32_t rank, std::uint32_t ranks, const PartialSums& sums, const Bytes& note,
             Bytes result, Send send);

  void receive(std::uint32_t from, const Piece& piece, Bytes body);
  bool done() const { return first_unfinished_ == finished_.size() && notes_.size() == ranks_; }
  const std::map<std::uint32_t, Bytes>& notes() const { return notes_; }

 private:
  struct Gathering {
    std::map<ShareRange, Bytes> addends;
    std::uint64_t shares = 0;
  };

  Bytes chunk_of(const Bytes& vector, std::uint64_t chunk) const;
  std::uint32_t owner_of(std::uint64_t chunk) const;
  void send_to_others(const Piece& piece, const Bytes& body) const;
  void fill_window();
  void gather(const Addend& addend, Bytes body);
  Bytes sum_node(const Gathering& gathering, ShareRange node, const Bytes& target,
                 std::size_t depth);
  void finish(std::uint64_t chunk);

  std::uint32_t rank_;
  std::uint32_t ranks_;
  const PartialSums& sums_;
  Bytes result_;
  Send send_;
  std::size_t chunk_size_;

  std::vector<bool> finished_;
  std::uint64_t first_unfinished_ = 0;
  std::uint64_t next_to_send_ = 0;
  std::map<std::uint64_t, Gathering> gatherings_;
  std::map<std::size_t, Bytes> scratch_;  // One chunk per depth of the tree.
  std::map<std::uint32_t, Bytes> notes_;
};

}  // namespace roost::collective
