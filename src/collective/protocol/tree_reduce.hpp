#pragma once

#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "base/clock.hpp"
#include "collective/protocol/note_exchange.hpp"
#include "collective/protocol/reduce_args.hpp"
#include "collective/protocol/slots.hpp"

namespace roost::collective {

struct Note {};  // A message of the NoteExchange.

// One chunk of one partial sum, on its way to the rank that owns the chunk. A sender that has no
// partial sums sends an empty one with `of` set to 0.
struct Addend {
  std::uint64_t chunk = 0;
  ShareRange node;
  std::uint32_t of = 0;  // How many addends the sender has for this chunk.
  // All ranks whose shares these are have finished with the totals of the chunks before this one.
  std::uint64_t finished = 0;
};

// One chunk of the result, on its way from its owner to all.
struct Total {
  std::uint64_t chunk = 0;
  std::uint64_t finished = 0;  // Like an Addend's, for all ranks.
};

using Piece = std::variant<Note, Addend, Total>;

// One rank's state machine for an all-reduce whose bits do not depend on who holds which share. It
// does no I/O.
//
// The vector is cut into chunks, which the ranks own in rotation. In each group of the Topology,
// the owner's relay gathers that chunk of the group's partial sums, adds up the subtrees of the
// share tree that are whole, and sends those on. The owner finishes the tree, and the total goes
// back the same way. A ring would move as many bytes, but would add in an order that depends on the
// number of ranks. The partial sums are never changed, so an aborted attempt loses no work. A small
// vector is summed by each of a few ranks, which takes only one hop.
//
// The additions run in the host's memory, so a vector on a GPU is staged there a chunk at a time.
class TreeReduce {
 public:
  // A body stays unchanged until its receiver has used it, or the attempt is given up.
  using Send = std::function<void(std::uint32_t rank, const Piece&, Bytes body)>;

  static std::size_t stage_size();

  // What a rank's mates are to read is copied into `stage`, except for nodes that are shared memory
  // themselves. The next all-reduce may use the stage as soon as this one is done.
  TreeReduce(std::uint32_t rank, const Topology& topology, ReduceArgs args, const Bytes& stage,
             bool are_nodes_shared, Send send);
  TreeReduce(const TreeReduce&) = delete;
  TreeReduce& operator=(const TreeReduce&) = delete;
  ~TreeReduce() = default;

  // Lets it send far enough ahead to fill a path with that round trip.
  void widen_for(Duration round_trip);
  // Declares that the first `size` bytes of the nodes are final.
  void release(std::size_t size);
  void add_note(const Bytes& note) { notes_.value().add_own(note); }
  void receive(std::uint32_t from, const Piece& piece, Bytes body);

  bool done() const;
  bool awaits(std::uint32_t rank) const;
  // Returns each rank's, if the arguments ask for notes.
  std::vector<Bytes> notes() const;

 private:
  struct PendingChunk {
    Nodes addends;
    std::map<std::uint32_t, std::uint32_t> counts;  // How many addends each rank has sent.
    std::size_t complete_ranks = 0;
    std::uint64_t finished = UINT64_MAX;  // The least of its addends'.
  };

  bool is_in_place() const;
  Bytes chunk_of(const Bytes& vector, std::uint64_t chunk) const;
  std::uint32_t owner_of(std::uint64_t chunk) const;
  // Returns who gathers the chunk for this rank's group.
  std::uint32_t relay_of(std::uint64_t chunk) const;
  void count_awaited();
  void fill_window();
  Bytes read_addend(const Bytes& vector, std::uint64_t chunk);
  void contribute(const Addend& addend, const Bytes& body);
  void gather(std::uint32_t from, const Addend& addend, Bytes body);
  void pass_on(std::uint64_t chunk, const PendingChunk& pending);
  void total_up(const Total& head, Nodes addends);
  std::optional<Bytes> sum_node(Nodes& addends, ShareRange node, const Bytes& target,
                                std::size_t doubles, std::size_t depth);
  void hand_to_mates(const Total& head, const Bytes& total);
  void finish(std::uint64_t chunk, const Bytes& total);

  std::uint32_t rank_;
  std::uint32_t ranks_;
  const Topology& topology_;
  const Topology::Group& group_;
  ReduceArgs args_;
  Send send_;
  bool owned_by_all_;
  bool are_nodes_shared_;
  std::size_t chunk_size_;
  // How many chunks it may send ahead of the totals that it has. That bounds what the others hold,
  // so links never have to stop reading.
  std::uint64_t window_;
  Slots addend_slots_;  // One is free again once this rank has its chunk's total.
  Slots total_slots_;   // One is free again once all ranks have finished with it.

  std::vector<bool> finished_;
  std::uint64_t first_unfinished_ = 0;
  std::uint64_t next_to_send_ = 0;
  std::uint64_t released_chunks_ = 0;
  std::vector<std::uint64_t> awaited_;  // How many chunks each rank has yet to deliver.
  std::map<std::uint64_t, PendingChunk> pending_chunks_;
  std::map<std::size_t, Bytes> scratch_;  // One chunk per depth of the tree.
  std::optional<NoteExchange> notes_;
};

}  // namespace roost::collective
