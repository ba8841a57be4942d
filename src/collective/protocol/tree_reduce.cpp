#include "collective/protocol/tree_reduce.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/overloaded.hpp"
#include "device/arithmetic.hpp"

namespace roost::collective {
namespace {

// A chunk is large enough to be worth a frame, and small enough to be summed in the cache.
constexpr std::size_t min_chunk_size = std::size_t{16} << 10;
constexpr std::size_t max_chunk_size = std::size_t{256} << 10;
// The limit on the vector's size times the number of ranks.
constexpr std::size_t max_owned_by_all = std::size_t{64} << 10;
constexpr std::size_t beyond_cache = std::size_t{8} << 20;

// The stage has this many for addends, and as many for totals. Few are ever touched.
constexpr std::size_t slots_size = 128 * max_chunk_size;

// A longer window than this would only push the chunks out of the cache.
constexpr std::uint64_t least_window = 8;
constexpr double bytes_per_second_to_fill = 4e9;
constexpr double max_bytes_to_fill = 256 << 20;

std::size_t divide_up(std::size_t dividend, std::size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

std::size_t chunk_size_for(const ReduceArgs& args, std::uint32_t ranks) {
  const std::size_t element = args.doubles > 0 ? sizeof(double) : sizeof(float);
  return std::clamp(element * divide_up(args.result.size() / element, ranks), min_chunk_size,
                    max_chunk_size);
}

}  // namespace

std::size_t TreeReduce::stage_size() { return 2 * slots_size; }

TreeReduce::TreeReduce(std::uint32_t rank, const Topology& topology, ReduceArgs args,
                       const Bytes& stage, bool are_nodes_shared, Send send)
    : rank_(rank),
      ranks_(topology.ranks()),
      topology_(topology),
      group_(topology.group_of(rank)),
      args_(std::move(args)),
      send_(std::move(send)),
      owned_by_all_(args_.result.size() * ranks_ <= max_owned_by_all && !args_.quantized &&
                    ranks_ <= Topology::max_group_size),
      are_nodes_shared_(are_nodes_shared),
      chunk_size_(owned_by_all_ ? max_owned_by_all : chunk_size_for(args_, ranks_)),
      window_(std::max(least_window, std::uint64_t{are_nodes_shared ? 4U : 2U} * ranks_)),
      addend_slots_(stage.slice(0, slots_size), max_chunk_size),
      total_slots_(stage.slice(slots_size, slots_size), max_chunk_size),
      finished_(divide_up(args_.result.size(), chunk_size_)),
      awaited_(ranks_) {
  count_awaited();
  if (!args_.with_notes) return;
  notes_.emplace(rank, topology,
                 [this](std::uint32_t to, Bytes body) { send_(to, Note{}, std::move(body)); });
}

void TreeReduce::count_awaited() {
  const std::size_t chunks = finished_.size();
  if (owned_by_all_) std::ranges::fill(awaited_, chunks);
  // Each of the first chunks stands for all of its owner's.
  for (std::uint32_t owner = 0; owner < ranks_ && owner < chunks && !owned_by_all_; ++owner) {
    const std::size_t count = divide_up(chunks - owner, ranks_);
    const std::uint32_t relay = relay_of(owner);
    awaited_[relay == rank_ ? owner : relay] += count;
    if (relay != rank_) continue;
    for (const std::uint32_t mate : group_) awaited_[mate] += count;
    if (owner != rank_) continue;
    for (const auto& group : topology_.groups()) awaited_[topology_.relay(group, owner)] += count;
  }
  awaited_[rank_] = 0;
}

void TreeReduce::widen_for(Duration round_trip) {
  const double size =
      std::min(in_seconds(round_trip) * bytes_per_second_to_fill, max_bytes_to_fill);
  window_ = std::max(window_, static_cast<std::uint64_t>(size) / chunk_size_);
}

void TreeReduce::release(std::size_t size) {
  released_chunks_ = size == args_.result.size() ? finished_.size() : size / chunk_size_;
  fill_window();
}

bool TreeReduce::done() const {
  return first_unfinished_ == finished_.size() && (!notes_ || notes_->done());
}

bool TreeReduce::awaits(std::uint32_t rank) const {
  return awaited_.at(rank) > 0 || (notes_ && notes_->awaits(rank));
}

std::vector<Bytes> TreeReduce::notes() const {
  if (!notes_) return {};
  const auto all = std::views::values(notes_->notes());
  return {all.begin(), all.end()};
}

void TreeReduce::receive(std::uint32_t from, const Piece& piece, Bytes body) {
  const auto check = [&](std::uint64_t chunk, bool has_body) {
    require_fit(from < ranks_ && awaited_[from] > 0 && chunk < finished_.size() &&
                !finished_[chunk]);
    const std::size_t plain = chunk_of(args_.result, chunk).size();
    const std::size_t size =
        args_.quantized ? device::quantized_size(plain / sizeof(float)) : plain;
    require_fit(body.size() == (has_body ? size : 0));
  };
  std::visit(Overloaded{[&](const Note&) {
                          require_fit(notes_.has_value());
                          notes_->receive(from, body);
                        },
                        [&](const Addend& addend) {
                          check(addend.chunk, addend.of > 0);
                          require_fit(relay_of(addend.chunk) == rank_);
                          gather(from, addend, std::move(body));
                        },
                        [&](const Total& total) {
                          check(total.chunk, true);
                          const std::uint32_t relay = relay_of(total.chunk);
                          require_fit(from == (relay == rank_ ? owner_of(total.chunk) : relay));
                          --awaited_[from];
                          if (relay == rank_ && group_.size() > 1) {
                            total_slots_.free_those_before(total.finished);
                            const Bytes copy = total_slots_.take(total.chunk, body.size());
                            device::copy(copy, body);
                            hand_to_mates(total, copy);
                          }
                          finish(total.chunk, body);
                        }},
             piece);
  fill_window();
}

// Each chunk of such a result has just been read, and so is in the cache.
bool TreeReduce::is_in_place() const {
  return args_.nodes.size() == 1 && args_.nodes.begin()->second.data() == args_.result.data();
}

Bytes TreeReduce::chunk_of(const Bytes& vector, std::uint64_t chunk) const {
  const std::size_t offset = chunk * chunk_size_;
  return vector.slice(offset, std::min(chunk_size_, vector.size() - offset));
}

std::uint32_t TreeReduce::owner_of(std::uint64_t chunk) const {
  return owned_by_all_ ? rank_ : static_cast<std::uint32_t>(chunk % ranks_);
}

std::uint32_t TreeReduce::relay_of(std::uint64_t chunk) const {
  return topology_.relay(group_, owner_of(chunk));
}

void TreeReduce::fill_window() {
  const auto count = static_cast<std::uint32_t>(args_.nodes.size());
  while (next_to_send_ < released_chunks_ && next_to_send_ < first_unfinished_ + window_) {
    const std::uint64_t chunk = next_to_send_++;
    if (count == 0) contribute({chunk, {}, 0, first_unfinished_}, {});
    for (const auto& [node, vector] : args_.nodes) {
      const Bytes body = read_addend(vector, chunk);
      contribute({chunk, node, count, first_unfinished_},
                 args_.quantized ? device::quantize(body) : body);
    }
  }
}

Bytes TreeReduce::read_addend(const Bytes& vector, std::uint64_t chunk) {
  Bytes plain = chunk_of(vector, chunk);
  const bool is_read_in_place = are_nodes_shared_ || relay_of(chunk) == rank_ || args_.quantized;
  if (args_.scattered == nullptr && is_read_in_place && !plain.gpu()) return plain;
  // A scattered vector's memory may be gone once the attempt has ended, so no link may refer to it.
  if (args_.scattered != nullptr && owner_of(chunk) == rank_) {
    Bytes piece = args_.scattered->find(chunk * chunk_size_, plain.size());
    if (!piece.empty()) return piece;
  }
  Bytes copy = addend_slots_.take(chunk, plain.size());
  if (args_.scattered != nullptr) {
    args_.scattered->copy_to(copy, chunk * chunk_size_);
  } else {
    device::copy(copy, plain);
  }
  return copy;
}

void TreeReduce::contribute(const Addend& addend, const Bytes& body) {
  if (owned_by_all_ && ranks_ > 1) {
    // The others get a copy, because no reply tells this rank when they have finished reading.
    const Bytes copy = Bytes::copy_of(body.chars());
    for (std::uint32_t step = 1; step < ranks_; ++step)
      send_((rank_ + step) % ranks_, addend, copy);
  }
  const std::uint32_t relay = relay_of(addend.chunk);
  relay == rank_ ? gather(rank_, addend, body) : send_(relay, addend, body);
}

void TreeReduce::gather(std::uint32_t from, const Addend& addend, Bytes body) {
  PendingChunk& pending = pending_chunks_[addend.chunk];
  if (addend.of > 0) require_fit(pending.addends.emplace(addend.node, std::move(body)).second);
  pending.finished = std::min(pending.finished, addend.finished);
  if (++pending.counts[from] != std::max(addend.of, 1U)) return;
  if (from != rank_) --awaited_[from];
  const bool is_owner = owner_of(addend.chunk) == rank_;
  const std::size_t senders = group_.size() + (is_owner ? topology_.groups().size() - 1 : 0);
  if (++pending.complete_ranks < (owned_by_all_ ? ranks_ : senders)) return;
  auto whole = std::move(pending_chunks_.extract(addend.chunk).mapped());
  if (is_owner) {
    total_up({addend.chunk, whole.finished}, std::move(whole.addends));
  } else {
    pass_on(addend.chunk, whole);
  }
}

// Only siblings are added here. A share that this group lacks may be another's.
void TreeReduce::pass_on(std::uint64_t chunk, const PendingChunk& pending) {
  struct Sum {
    ShareRange node;
    Bytes body;
    bool is_writable = false;
  };
  const std::size_t doubles =
      device::doubles_in(chunk_of(args_.result, chunk), args_.result, args_.doubles);
  std::vector<Sum> sums;
  for (const auto& [node, body] : pending.addends) {
    Sum sum{node, body};
    // To quantize a sum anew would make the bits depend on the hosts.
    while (!args_.quantized && !sums.empty() &&
           sibling_of(sum.node, args_.leaves) == sums.back().node) {
      const Sum& left = sums.back();
      const Bytes target = left.is_writable ? left.body : addend_slots_.take(chunk, body.size());
      device::add(target, left.body, sum.body, doubles);
      sum = {{left.node.begin, sum.node.end}, target, true};
      sums.pop_back();
    }
    sums.push_back(std::move(sum));
  }
  const auto count = static_cast<std::uint32_t>(sums.size());
  if (count == 0) send_(owner_of(chunk), Addend{chunk, {}, 0, pending.finished}, {});
  for (Sum& sum : sums) {
    send_(owner_of(chunk), Addend{chunk, sum.node, count, pending.finished}, std::move(sum.body));
  }
}

void TreeReduce::total_up(const Total& head, Nodes addends) {
  const std::uint64_t chunk = head.chunk;
  total_slots_.free_those_before(head.finished);
  const Bytes place = chunk_of(args_.result, chunk);
  // All ranks have begun this all-reduce, so none still reads the totals of the last.
  Bytes total = total_slots_.take(chunk, place.size());
  if (args_.quantized) {
    for (auto& [node, body] : addends) {
      const Bytes quantized = std::exchange(body, device::cpu().allocate(total.size()));
      device::dequantize(body, quantized);
    }
  }
  const std::size_t doubles = device::doubles_in(place, args_.result, args_.doubles);
  const auto root = sum_node(addends, {0, args_.leaves}, total, doubles, 0);
  // An addend that is left over overlaps another, or is not a node of the tree.
  require_fit(addends.empty());
  if (!root) {
    device::zero(total);
  } else if (root->data() != total.data()) {
    device::copy(total, *root);
  }
  if (args_.quantized) total = device::quantize(total);
  if (!owned_by_all_) {
    for (const Topology::Group& group : topology_.groups()) {
      if (&group != &group_) send_(topology_.relay(group, rank_), head, total);
    }
    hand_to_mates(head, total);
  }
  finish(chunk, total);
}

void TreeReduce::hand_to_mates(const Total& head, const Bytes& total) {
  for (const std::uint32_t mate : group_) {
    if (mate != rank_) send_(mate, head, total);
  }
}

// Removes the addends below `node` and sums them. Returns null if there are none, the addend itself
// if there is one, and otherwise `target`, which then holds their sum.
// NOLINTNEXTLINE(misc-no-recursion): the depth is log2(shares).
std::optional<Bytes> TreeReduce::sum_node(Nodes& addends, ShareRange node, const Bytes& target,
                                          std::size_t doubles, std::size_t depth) {
  if (auto held = addends.extract(node)) return std::move(held.mapped());
  const auto first = addends.lower_bound({node.begin, 0});
  if (node.size() <= 1 || first == addends.end() || first->first.begin >= node.end) {
    return std::nullopt;
  }
  const auto left = sum_node(addends, left_child(node), target, doubles, depth + 1);
  Bytes spare = target;
  if (left && left->data() == target.data()) {
    Bytes& scratch = scratch_[depth];
    if (scratch.empty()) scratch = device::cpu().allocate(chunk_size_);
    spare = scratch.slice(0, target.size());
  }
  const auto right = sum_node(addends, right_child(node), spare, doubles, depth + 1);
  if (!left || !right) return left ? left : right;
  device::add(target, *left, *right, doubles);
  return target;
}

void TreeReduce::finish(std::uint64_t chunk, const Bytes& total) {
  const Bytes target = chunk_of(args_.result, chunk);
  if (args_.quantized) {
    const Bytes plain = target.gpu() ? Bytes::allocate(target.size()) : target;
    device::dequantize(plain, total);
    if (target.gpu()) device::copy(target, plain);
  } else if (args_.result.size() >= beyond_cache && !target.gpu() && !is_in_place()) {
    device::copy_past_cache(target, total);
  } else {
    device::copy(target, total);
  }
  finished_[chunk] = true;
  while (first_unfinished_ < finished_.size() && finished_[first_unfinished_]) ++first_unfinished_;
  addend_slots_.free_those_before(first_unfinished_);
}

}  // namespace roost::collective
