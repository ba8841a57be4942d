#pragma once

#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "collective/protocol/reduce_args.hpp"

namespace roost::collective {

// A few bytes of metadata from one rank, which every rank receives unchanged.
struct Note {};

// One chunk of one partial sum, sent to the rank that owns the chunk. A rank that has no partial
// sums sends an empty one with `of` set to 0.
struct Addend {
  std::uint64_t chunk = 0;
  ShareRange node;
  std::uint32_t of = 0;  // How many addends the rank sends for this chunk.
};

// One chunk of the result, from its owner to all.
struct Total {
  std::uint64_t chunk = 0;
};

using Piece = std::variant<Note, Addend, Total>;

// One rank's state machine for an all-reduce whose bits do not depend on who holds which share. It
// does no I/O.
//
// The vector is cut into chunks, which the ranks own in rotation. An owner gathers its chunk of all
// partial sums, adds them along the share tree, and sends the total to all. A ring would move as
// many bytes, but would add in an order that depends on the number of ranks. The partial sums are
// never changed, so an aborted attempt loses no work. A small vector is summed by every rank, which
// saves one hop.
//
// The additions run in the host's memory, so a vector on a GPU is staged there a chunk at a time.
class TreeReduce {
 public:
  // A body stays unchanged until its receiver has used it, or the attempt is given up.
  using Send = std::function<void(std::uint32_t rank, const Piece&, Bytes body)>;

  static std::size_t stage_size();

  // How addends get to the owners of their chunks.
  enum class Addends : std::uint8_t {
    sent,    // They are sent over the links.
    staged,  // The only node is copied into the stage, which is shared memory.
    shared,  // They are already in shared memory, where their owners read them.
  };

  // Totals are computed in `stage`, which the next all-reduce may use as soon as this one is done.
  TreeReduce(std::uint32_t rank, std::uint32_t ranks, ReduceArgs args, Bytes stage, Addends addends,
             Send send);

  // Declares that the first `size` bytes of the nodes are final.
  void release(std::size_t size);
  void add_note(const Bytes& note);
  void receive(std::uint32_t from, const Piece& piece, Bytes body);

  bool done() const;
  bool awaits(std::uint32_t rank) const { return awaited_.at(rank) > 0; }
  const std::map<std::uint32_t, Bytes>& notes() const { return notes_; }

 private:
  struct PendingChunk {
    Nodes addends;
    std::map<std::uint32_t, std::uint32_t> counts;  // How many addends each rank has sent.
    std::uint32_t complete_ranks = 0;
  };

  bool is_in_place() const;
  Bytes chunk_of(const Bytes& vector, std::uint64_t chunk) const;
  Bytes slot(std::size_t index, std::uint64_t chunk) const;
  std::uint32_t owner_of(std::uint64_t chunk) const;
  void send_to_others(const Piece& piece, const Bytes& body) const;
  void fill_window();
  Bytes read_addend(const Bytes& vector, std::uint64_t chunk) const;
  void contribute(const Addend& addend, const Bytes& body);
  void gather(std::uint32_t from, const Addend& addend, Bytes body);
  void total_up(std::uint64_t chunk, Nodes addends);
  std::optional<Bytes> sum_node(Nodes& addends, ShareRange node, const Bytes& target,
                                std::size_t doubles, std::size_t depth);
  void finish(std::uint64_t chunk, const Bytes& total);

  std::uint32_t rank_;
  std::uint32_t ranks_;
  ReduceArgs args_;
  Bytes stage_;
  Send send_;
  bool owned_by_all_;
  std::uint64_t window_;
  bool stages_addends_;
  std::size_t chunk_size_;

  std::vector<bool> finished_;
  std::uint64_t first_unfinished_ = 0;
  std::uint64_t next_to_send_ = 0;
  std::uint64_t released_chunks_ = 0;
  std::vector<std::uint64_t> awaited_;  // How many messages each rank has yet to deliver.
  std::map<std::uint64_t, PendingChunk> pending_chunks_;
  std::map<std::size_t, Bytes> scratch_;  // One chunk per depth of the tree.
  std::map<std::uint32_t, Bytes> notes_;
};

}  // namespace roost::collective
