#include "collective/tree_reduce.hpp"

#include <algorithm>
#include <utility>

#include "base/overloaded.hpp"

namespace roost::collective {
namespace {

// Large enough to be worth a frame, and small enough to be summed in cache.
constexpr std::size_t min_chunk_floats = std::size_t{4} << 10;
constexpr std::size_t max_chunk_floats = std::size_t{64} << 10;

// How many chunks a rank sends each owner ahead of the totals that it has. This bounds what an
// owner holds, so links need not stop reading.
constexpr std::uint64_t window_per_owner = 4;

std::size_t divide_up(std::size_t dividend, std::size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

void require(bool condition) {
  if (!condition) throw Error(Fault::protocol, "a peer's part does not fit this all-reduce");
}

}  // namespace

TreeReduce::TreeReduce(std::uint32_t rank, std::uint32_t ranks, const PartialSums& sums,
                       const Bytes& note, Bytes result, Send send)
    : rank_(rank),
      ranks_(ranks),
      sums_(sums),
      result_(std::move(result)),
      send_(std::move(send)),
      chunk_size_(sizeof(float) *
                  std::clamp(divide_up(sums.floats(), ranks), min_chunk_floats, max_chunk_floats)),
      finished_(divide_up(result_.size(), chunk_size_)) {
  ROOST_ASSERT(rank < ranks && result_.size() == sums.floats() * sizeof(float));
  notes_[rank] = note;
  send_to_others(Note{}, note);
  fill_window();
}

void TreeReduce::receive(std::uint32_t from, const Piece& piece, Bytes body) {
  const auto check = [&](std::uint64_t chunk, std::uint32_t owner) {
    require(chunk < finished_.size() && !finished_[chunk] && owner_of(chunk) == owner &&
            body.size() == chunk_of(result_, chunk).size());
  };
  require(from < ranks_ && from != rank_);
  std::visit(Overloaded{[&](const Note&) { require(notes_.emplace(from, std::move(body)).second); },
                        [&](const Addend& addend) {
                          check(addend.chunk, rank_);
                          gather(addend, std::move(body));
                        },
                        [&](const Total& total) {
                          check(total.chunk, from);
                          sums_.device().copy(chunk_of(result_, total.chunk), body);
                          finish(total.chunk);
                        }},
             piece);
  fill_window();
}

Bytes TreeReduce::chunk_of(const Bytes& vector, std::uint64_t chunk) const {
  const std::size_t offset = chunk * chunk_size_;
  return vector.slice(offset, std::min(chunk_size_, vector.size() - offset));
}

std::uint32_t TreeReduce::owner_of(std::uint64_t chunk) const {
  return static_cast<std::uint32_t>(chunk % ranks_);
}

void TreeReduce::send_to_others(const Piece& piece, const Bytes& body) const {
  for (std::uint32_t step = 1; step < ranks_; ++step) send_((rank_ + step) % ranks_, piece, body);
}

void TreeReduce::fill_window() {
  while (next_to_send_ < finished_.size() &&
         next_to_send_ < first_unfinished_ + (window_per_owner * ranks_)) {
    const std::uint64_t chunk = next_to_send_++;
    for (const auto& [node, vector] : sums_.nodes()) {
      if (owner_of(chunk) == rank_) {
        gather({chunk, node}, chunk_of(vector, chunk));
      } else {
        send_(owner_of(chunk), Addend{chunk, node}, chunk_of(vector, chunk));
      }
    }
  }
}

void TreeReduce::gather(const Addend& addend, Bytes body) {
  Gathering& gathering = gatherings_[addend.chunk];
  require(!finished_[addend.chunk] && addend.node.begin < addend.node.end &&
          gathering.addends.emplace(addend.node, std::move(body)).second);
  gathering.shares += addend.node.size();
  if (gathering.shares < sums_.shares()) return;
  // If the sizes add up and sum_node finds every leaf covered, no share was counted twice.
  require(gathering.shares == sums_.shares());

  const Bytes total = chunk_of(result_, addend.chunk);
  const Bytes root = sum_node(gathering, {0, sums_.shares()}, total, 0);
  if (root.data() != total.data()) sums_.device().copy(total, root);
  gatherings_.erase(addend.chunk);
  send_to_others(Total{addend.chunk}, total);
  finish(addend.chunk);
}

// Returns the addend for `node` if there is one, and otherwise `target`, holding the sum.
// NOLINTNEXTLINE(misc-no-recursion): the depth is log2(shares).
Bytes TreeReduce::sum_node(const Gathering& gathering, ShareRange node, const Bytes& target,
                           std::size_t depth) {
  if (const auto held = gathering.addends.find(node); held != gathering.addends.end()) {
    return held->second;
  }
  require(node.size() > 1);
  Bytes& scratch = scratch_[depth];
  if (scratch.empty()) scratch = sums_.device().allocate(chunk_size_);
  const Bytes left = sum_node(gathering, left_child(node), target, depth + 1);
  const Bytes right =
      sum_node(gathering, right_child(node), scratch.slice(0, target.size()), depth + 1);
  sums_.device().add(target, left, right);
  return target;
}

void TreeReduce::finish(std::uint64_t chunk) {
  finished_[chunk] = true;
  while (first_unfinished_ < finished_.size() && finished_[first_unfinished_]) ++first_unfinished_;
}

}  // namespace roost::collective
