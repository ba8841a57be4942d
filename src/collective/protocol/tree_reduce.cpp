#include "collective/protocol/tree_reduce.hpp"

#include <algorithm>
#include <utility>

#include "base/overloaded.hpp"
#include "device/arithmetic.hpp"

namespace roost::collective {
namespace {

// A chunk is large enough to be worth a frame, and small enough to be summed in the cache.
constexpr std::size_t min_chunk_floats = std::size_t{4} << 10;
constexpr std::size_t max_chunk_floats = std::size_t{64} << 10;
// The limit on the vector's size times the number of ranks.
constexpr std::size_t max_owned_by_all = std::size_t{64} << 10;
constexpr std::size_t beyond_cache = std::size_t{8} << 20;

constexpr std::uint64_t total_slots = 4;
constexpr std::uint64_t addend_slots = 64;

// Returns how many chunks a rank may send ahead of the totals that it has received. The window
// bounds what an owner holds, so links never have to stop reading. It also tells when a slot of the
// stage is free: an owner that has all addends of a chunk knows that every rank has finished with
// its total from one window earlier. Where addends are copied, the window is just large enough to
// keep the network and the owners busy, since further copies would fall out of the cache.
std::uint64_t window_for(std::uint64_t ranks, TreeReduce::Addends addends) {
  constexpr std::uint64_t fills_the_network = 8;
  if (addends == TreeReduce::Addends::shared) return total_slots * ranks;
  return std::clamp(fills_the_network, 2 * ranks, total_slots * ranks);
}

std::size_t divide_up(std::size_t dividend, std::size_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

std::size_t chunk_size_for(const ReduceArgs& args, std::uint32_t ranks) {
  const std::size_t element = args.doubles > 0 ? sizeof(double) : sizeof(float);
  return std::clamp(element * divide_up(args.result.size() / element, ranks),
                    min_chunk_floats * sizeof(float), max_chunk_floats * sizeof(float));
}

void require(bool condition) {
  if (!condition) throw Error(Fault::protocol, "a peer's part does not fit this all-reduce");
}

}  // namespace

std::size_t TreeReduce::stage_size() {
  return (total_slots + addend_slots) * max_chunk_floats * sizeof(float);
}

TreeReduce::TreeReduce(std::uint32_t rank, std::uint32_t ranks, ReduceArgs args, Bytes stage,
                       Addends addends, Send send)
    : rank_(rank),
      ranks_(ranks),
      args_(std::move(args)),
      stage_(std::move(stage)),
      send_(std::move(send)),
      owned_by_all_(args_.result.size() * ranks <= max_owned_by_all && !args_.quantized),
      window_(window_for(ranks, addends)),
      stages_addends_(addends == Addends::staged && args_.nodes.size() == 1 &&
                      window_ <= addend_slots && !owned_by_all_ && !args_.quantized),
      chunk_size_(owned_by_all_ ? max_owned_by_all : chunk_size_for(args_, ranks)),
      finished_(divide_up(args_.result.size(), chunk_size_)) {
  ROOST_ASSERT(rank < ranks && stage_.size() == stage_size());
  const auto owned_by = [&](std::uint32_t owner) {
    return (finished_.size() + ranks - 1 - owner) / ranks;
  };
  for (std::uint32_t peer = 0; peer < ranks; ++peer) {
    const std::size_t chunks = owned_by_all_ ? finished_.size() : owned_by(rank) + owned_by(peer);
    awaited_.push_back(peer == rank ? 0 : chunks + (args_.with_notes ? 1 : 0));
  }
}

void TreeReduce::release(std::size_t size) {
  released_chunks_ = size == args_.result.size() ? finished_.size() : size / chunk_size_;
  fill_window();
}

void TreeReduce::add_note(const Bytes& note) {
  if (notes_.emplace(rank_, note).second) send_to_others(Note{}, note);
}

bool TreeReduce::done() const {
  return first_unfinished_ == finished_.size() && (!args_.with_notes || notes_.size() == ranks_);
}

void TreeReduce::receive(std::uint32_t from, const Piece& piece, Bytes body) {
  const auto check = [&](std::uint64_t chunk, std::uint32_t owner, bool has_body) {
    require(chunk < finished_.size() && !finished_[chunk] && owner_of(chunk) == owner);
    const Bytes plain = chunk_of(args_.result, chunk);
    const std::size_t size =
        args_.quantized ? device::quantized_size(plain.size() / sizeof(float)) : plain.size();
    require(body.size() == (has_body ? size : 0));
  };
  require(from < ranks_ && awaits(from));
  std::visit(Overloaded{[&](const Note&) {
                          require(args_.with_notes && notes_.emplace(from, body).second);
                          --awaited_[from];
                        },
                        [&](const Addend& addend) {
                          check(addend.chunk, rank_, addend.of > 0);
                          gather(from, addend, std::move(body));
                        },
                        [&](const Total& total) {
                          check(total.chunk, from, true);
                          --awaited_[from];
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

Bytes TreeReduce::slot(std::size_t index, std::uint64_t chunk) const {
  return stage_.slice(index * max_chunk_floats * sizeof(float),
                      chunk_of(args_.result, chunk).size());
}

std::uint32_t TreeReduce::owner_of(std::uint64_t chunk) const {
  return owned_by_all_ ? rank_ : static_cast<std::uint32_t>(chunk % ranks_);
}

void TreeReduce::send_to_others(const Piece& piece, const Bytes& body) const {
  for (std::uint32_t step = 1; step < ranks_; ++step) send_((rank_ + step) % ranks_, piece, body);
}

void TreeReduce::fill_window() {
  const auto count = static_cast<std::uint32_t>(args_.nodes.size());
  while (next_to_send_ < released_chunks_ && next_to_send_ < first_unfinished_ + window_) {
    const std::uint64_t chunk = next_to_send_++;
    if (count == 0) contribute({chunk, {}, 0}, {});
    for (const auto& [node, vector] : args_.nodes) {
      const Bytes body = read_addend(vector, chunk);
      contribute({chunk, node, count}, args_.quantized ? device::quantize(body) : body);
    }
  }
}

// A scattered vector's memory may be gone once the attempt has ended, so no link may refer to it.
Bytes TreeReduce::read_addend(const Bytes& vector, std::uint64_t chunk) const {
  const Bytes plain = chunk_of(vector, chunk);
  const bool is_own = owner_of(chunk) == rank_;
  if (args_.scattered == nullptr && (is_own || !stages_addends_)) return device::on_host(plain);
  if (args_.scattered != nullptr && is_own) {
    Bytes piece = args_.scattered->find(chunk * chunk_size_, plain.size());
    if (!piece.empty()) return piece;
  }
  Bytes copy = stages_addends_ ? slot(total_slots + (chunk % window_), chunk)
                               : Bytes::allocate(plain.size());
  if (args_.scattered != nullptr) {
    args_.scattered->copy_to(copy, chunk * chunk_size_);
  } else {
    device::copy(copy, plain);
  }
  return copy;
}

void TreeReduce::contribute(const Addend& addend, const Bytes& body) {
  const std::uint32_t owner = owner_of(addend.chunk);
  // The others get a copy, because no reply tells this rank when they have finished reading.
  if (owned_by_all_ && ranks_ > 1) send_to_others(addend, Bytes::copy_of(body.chars()));
  if (owner == rank_) {
    gather(rank_, addend, body);
  } else {
    send_(owner, addend, body);
  }
}

void TreeReduce::gather(std::uint32_t from, const Addend& addend, Bytes body) {
  PendingChunk& pending = pending_chunks_[addend.chunk];
  if (addend.of > 0) require(pending.addends.emplace(addend.node, std::move(body)).second);
  if (++pending.counts[from] != std::max(addend.of, 1U)) return;
  if (from != rank_) --awaited_[from];
  if (++pending.complete_ranks < ranks_) return;
  total_up(addend.chunk, std::move(pending_chunks_.extract(addend.chunk).mapped().addends));
}

void TreeReduce::total_up(std::uint64_t chunk, Nodes addends) {
  Bytes total = slot((chunk / ranks_) % total_slots, chunk);
  if (args_.quantized) {
    for (auto& [node, body] : addends) {
      const Bytes quantized = std::exchange(body, device::cpu().allocate(total.size()));
      device::dequantize(body, quantized);
    }
  }
  const std::size_t doubles =
      device::doubles_in(chunk_of(args_.result, chunk), args_.result, args_.doubles);
  const auto root = sum_node(addends, {0, args_.leaves}, total, doubles, 0);
  // An addend that is left over overlaps another, or is not a node of the tree.
  require(addends.empty());
  if (!root) {
    device::zero(total);
  } else if (root->data() != total.data()) {
    device::copy(total, *root);
  }
  if (args_.quantized) total = device::quantize(total);
  if (!owned_by_all_) send_to_others(Total{chunk}, total);
  finish(chunk, total);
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
}

}  // namespace roost::collective
