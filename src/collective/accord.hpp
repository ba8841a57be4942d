#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "collective/share_tree.hpp"

namespace roost::collective {

// What each rank tells all others during an all-reduce on GPUs, over Roost's own links.
namespace word {

struct Present {
  std::vector<ShareRange> nodes;
  std::string gpu;           // NCCL takes no two ranks with the same.
  std::int32_t version = 0;  // Of NCCL.
  std::string communicator;  // The invitation to the one that it has, if any.
};

struct Invitation {  // From rank 0, unless all have the same communicator.
  std::string id;
};

struct Supplied {  // It waits for nothing but its peers any more.
  std::string note;
};

struct Done {};

struct Declined {  // It sums over the links, and so must all.
  std::string reason;
};

}  // namespace word

using Word =
    std::variant<word::Present, word::Invitation, word::Supplied, word::Done, word::Declined>;

// What follows from those words, alike for all ranks. No I/O.
//
// A rank ends only once all are Done, and one that has said so declines only after another. So no
// rank has left while others turn to the links.
class Accord {
 public:
  explicit Accord(std::uint32_t ranks) : ranks_(ranks) {}

  // A rank's own words count too.
  void hear(std::uint32_t rank, Word word);

  // The first reason that was given.
  const std::optional<std::string>& declined() const { return declined_; }
  bool all_are_present() const { return present_.size() == ranks_; }
  bool all_are_supplied() const { return notes_.size() == ranks_; }
  bool all_are_done() const { return done_.size() == ranks_; }
  bool awaits(std::uint32_t rank) const { return !done_.contains(rank); }
  const std::optional<std::string>& invitation() const { return invitation_; }
  const std::map<std::uint32_t, std::string>& notes() const { return notes_; }

  // Once all are present. The first is empty if NCCL can be used.
  std::string obstacle() const;
  bool needs_communicator() const;
  std::vector<std::vector<ShareRange>> holdings() const;

 private:
  std::uint32_t ranks_;
  std::map<std::uint32_t, word::Present> present_;
  std::optional<std::string> invitation_;
  std::map<std::uint32_t, std::string> notes_;
  std::set<std::uint32_t> done_;
  std::optional<std::string> declined_;
};

}  // namespace roost::collective
