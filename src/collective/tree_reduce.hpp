#pragma once

#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "collective/terms.hpp"

namespace roost::collective {

// A rank's few bytes that every rank gets as they are.
struct Note {};

// One chunk of one partial sum, for the rank that owns the chunk. A rank without any says so.
struct Addend {
  std::uint64_t chunk = 0;
  ShareRange node;
  std::uint32_t of = 0;  // How many the rank sends of this chunk.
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
// an aborted attempt loses no work. A small vector is owned by all, which saves the way back.
// It sums in the host's memory, so vectors on a GPU are staged there a chunk at a time.
class TreeReduce {
 public:
  // A body stays as it is until its receiver has used it, or the attempt is given up.
  using Send = std::function<void(std::uint32_t rank, const Piece&, Bytes body)>;

  static std::size_t stage_size();

  enum class Addends : std::uint8_t {
    sent,
    staged,  // The only node goes by way of the stage.
    lent,    // Their owners read them where they lie.
  };

  // Totals are made in `stage`. It may be used for the next all-reduce as soon as this one is done.
  TreeReduce(std::uint32_t rank, std::uint32_t ranks, Terms terms, Bytes stage, Addends addends,
             Send send);

  // The nodes are final up to this many bytes.
  void release(std::size_t size);
  void add_note(const Bytes& note);
  void receive(std::uint32_t from, const Piece& piece, Bytes body);

  bool done() const;
  bool awaits(std::uint32_t rank) const { return awaited_.at(rank) > 0; }
  const std::map<std::uint32_t, Bytes>& notes() const { return notes_; }

 private:
  struct Gathering {
    Nodes addends;
    std::map<std::uint32_t, std::uint32_t> counts;  // By rank.
    std::uint32_t complete_ranks = 0;
  };

  Bytes chunk_of(const Bytes& vector, std::uint64_t chunk) const;
  Bytes slot(std::size_t index, std::uint64_t chunk) const;
  std::uint32_t owner_of(std::uint64_t chunk) const;
  void send_to_others(const Piece& piece, const Bytes& body) const;
  void fill_window();
  void contribute(const Addend& addend, const Bytes& body);
  void gather(std::uint32_t from, const Addend& addend, Bytes body);
  void total_up(std::uint64_t chunk, Nodes addends);
  std::optional<Bytes> sum_node(Nodes& addends, ShareRange node, const Bytes& target,
                                std::size_t doubles, std::size_t depth);
  void finish(std::uint64_t chunk, const Bytes& total);

  std::uint32_t rank_;
  std::uint32_t ranks_;
  Terms terms_;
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
  std::vector<std::uint64_t> awaited_;  // How much each rank has yet to deliver.
  std::map<std::uint64_t, Gathering> gatherings_;
  std::map<std::size_t, Bytes> scratch_;  // One chunk per depth of the tree.
  std::map<std::uint32_t, Bytes> notes_;
};

}  // namespace roost::collective
