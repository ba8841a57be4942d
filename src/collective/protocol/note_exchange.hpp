#pragma once

#include <functional>
#include <map>
#include <set>

#include "base/bytes.hpp"
#include "collective/protocol/topology.hpp"

namespace roost::collective {

// Gives every rank a few bytes from each other. It does no I/O.
//
// A few ranks send their notes to all. Many send them to their mates, and then the notes of their
// whole group to their partners. Either way a message goes along every link that the sum uses, and
// so tells a rank that still waits in an earlier all-reduce to give it up.
class NoteExchange {
 public:
  using Send = std::function<void(std::uint32_t rank, Bytes body)>;

  NoteExchange(std::uint32_t rank, const Topology& topology, Send send);

  void add_own(const Bytes& note);
  void receive(std::uint32_t from, const Bytes& body);

  bool done() const { return notes_.size() == topology_.ranks() && awaited_partners_.empty(); }
  bool awaits(std::uint32_t rank) const;
  const std::map<std::uint32_t, Bytes>& notes() const { return notes_; }

 private:
  bool is_direct(std::uint32_t peer) const;
  void add_direct(std::uint32_t from, const Bytes& note);

  std::uint32_t rank_;
  const Topology& topology_;
  Send send_;
  std::vector<std::uint32_t> partners_;
  std::set<std::uint32_t> awaited_partners_;
  std::size_t direct_notes_ = 0;
  std::map<std::uint32_t, Bytes> notes_;
};

}  // namespace roost::collective
