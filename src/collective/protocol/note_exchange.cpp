#include "collective/protocol/note_exchange.hpp"

#include "collective/protocol/reduce_args.hpp"
#include "net/codec.hpp"

namespace roost::collective {

NoteExchange::NoteExchange(std::uint32_t rank, const Topology& topology, Send send)
    : rank_(rank), topology_(topology), send_(std::move(send)) {
  for (std::uint32_t peer = 0; peer < topology.ranks(); ++peer) {
    if (!is_direct(peer) && topology.are_partners(rank, peer)) partners_.push_back(peer);
  }
  awaited_partners_.insert(partners_.begin(), partners_.end());
}

bool NoteExchange::is_direct(std::uint32_t peer) const {
  return topology_.ranks() <= Topology::max_group_size || topology_.are_mates(rank_, peer);
}

bool NoteExchange::awaits(std::uint32_t rank) const {
  if (rank == rank_) return false;
  return is_direct(rank) ? !notes_.contains(rank) : awaited_partners_.contains(rank);
}

void NoteExchange::add_own(const Bytes& note) {
  if (notes_.contains(rank_)) return;
  for (std::uint32_t peer = 0; peer < topology_.ranks(); ++peer) {
    if (peer != rank_ && is_direct(peer)) send_(peer, note);
  }
  add_direct(rank_, note);
}

void NoteExchange::receive(std::uint32_t from, const Bytes& body) {
  require_fit(from < topology_.ranks() && awaits(from));
  if (is_direct(from)) {
    add_direct(from, body);
    return;
  }
  const auto notes = net::decode<std::vector<std::string>>(body.chars());
  const Topology::Group& group = topology_.group_of(from);
  require_fit(notes.size() == group.size());
  for (std::size_t i = 0; i < group.size(); ++i) notes_.emplace(group[i], Bytes::copy_of(notes[i]));
  awaited_partners_.erase(from);
}

void NoteExchange::add_direct(std::uint32_t from, const Bytes& note) {
  notes_.emplace(from, note);
  const Topology::Group& group = topology_.group_of(rank_);
  if (++direct_notes_ < group.size() || partners_.empty()) return;
  std::vector<std::string> notes;
  notes.reserve(group.size());
  for (const std::uint32_t mate : group) notes.emplace_back(notes_.at(mate).chars());
  const Bytes body = Bytes::copy_of(net::encode(notes));
  for (const std::uint32_t partner : partners_) send_(partner, body);
}

}  // namespace roost::collective
