#include "collective/protocol/gpu_schedule.hpp"

#include <algorithm>
#include <utility>

namespace roost::collective {
namespace {

constexpr std::size_t slice_alignment = 256;

}  // namespace

GpuSchedule::GpuSchedule(std::uint32_t rank, const std::vector<std::vector<ShareRange>>& holdings,
                         ReduceArgs args, Bytes inbox)
    : rank_(rank),
      ranks_(static_cast<std::uint32_t>(holdings.size())),
      args_(std::move(args)),
      inbox_(std::move(inbox)) {
  for (std::uint32_t holder = 0; holder < ranks_; ++holder) {
    for (const ShareRange node : holdings[holder]) addends_.push_back({node, holder});
  }
  std::ranges::sort(addends_, {}, &Addend::node);
  std::size_t used = 0;
  plan({0, args_.leaves}, used);
  // An addend that is left over overlaps another, or is not a node of the tree.
  require_fit(used == addends_.size());

  const std::size_t size = args_.result.size();
  const std::size_t fitting = inbox_.size() / std::max<std::size_t>(used, 1) / slice_alignment;
  ROOST_ASSERT(fitting > 0);
  slice_size_ = slice_alignment * std::min(fitting, (size / ranks_ / slice_alignment) + 1);
  windows_ = (size + (slice_size_ * ranks_) - 1) / (slice_size_ * ranks_);
}

// Plans the merges of the addends below `node`, beginning with the one at index `next`. Returns the
// index of the addend that will hold their sum.
// NOLINTNEXTLINE(misc-no-recursion): the depth is log2(shares).
std::optional<std::size_t> GpuSchedule::plan(ShareRange node, std::size_t& next) {
  if (next == addends_.size() || !node.contains(addends_[next].node.begin)) return std::nullopt;
  if (addends_[next].node == node) return next++;
  if (node.size() <= 1) return std::nullopt;
  const auto left = plan(left_child(node), next);
  const auto right = plan(right_child(node), next);
  if (left && right) merges_.push_back({*left, *right});
  return left ? left : right;
}

std::size_t GpuSchedule::needs(std::size_t phase) const {
  return std::min(args_.result.size(), (phase + 1) * slice_size_ * ranks_);
}

// The slice is empty if it lies beyond the end of the vector.
Bytes GpuSchedule::slice(const Bytes& vector, std::size_t window, std::uint32_t owner) const {
  const std::size_t offset = std::min(vector.size(), ((window * ranks_) + owner) * slice_size_);
  return vector.slice(offset, std::min(slice_size_, vector.size() - offset));
}

Bytes GpuSchedule::slot(std::size_t addend, std::size_t size) const {
  return inbox_.slice(addend * slice_size_, size);
}

std::vector<P2pOp> GpuSchedule::ops(std::size_t phase) const {
  std::vector<P2pOp> ops;
  const auto add = [&](P2pOp::Direction direction, std::uint32_t peer, Bytes memory) {
    if (peer != rank_ && !memory.empty()) ops.push_back({direction, peer, std::move(memory)});
  };
  for (std::uint32_t peer = 0; peer < ranks_; ++peer) {
    if (phase > 0) {
      add(P2pOp::Direction::send, peer, slice(args_.result, phase - 1, rank_));
      add(P2pOp::Direction::receive, peer, slice(args_.result, phase - 1, peer));
    }
    for (const auto& [node, vector] : args_.nodes) {
      add(P2pOp::Direction::send, peer, slice(vector, phase, peer));
    }
  }
  const std::size_t size = slice(args_.result, phase, rank_).size();
  for (std::size_t index = 0; index < addends_.size(); ++index) {
    add(P2pOp::Direction::receive, addends_[index].holder, slot(index, size));
  }
  return ops;
}

void GpuSchedule::sum(std::size_t phase, device::Stream& stream) const {
  const Bytes total = slice(args_.result, phase, rank_);
  if (total.empty()) return;
  // This rank's own addends are read in place and are never overwritten.
  std::vector<Bytes> sums;
  sums.reserve(addends_.size());
  for (const auto& [node, holder] : addends_) {
    sums.push_back(holder == rank_ ? slice(args_.nodes.at(node), phase, rank_)
                                   : slot(sums.size(), total.size()));
  }
  for (const Merge& merge : merges_) {
    const Bytes target = &merge == &merges_.back() ? total : slot(merge.left, total.size());
    stream.add(target, sums[merge.left], sums[merge.right],
               device::doubles_in(total, args_.result, args_.doubles));
    sums[merge.left] = target;
  }
  if (sums.empty()) {
    stream.zero(total);
  } else if (sums.front().data() != total.data()) {
    stream.copy(total, sums.front());
  }
}

}  // namespace roost::collective
