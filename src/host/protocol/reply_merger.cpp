#include "host/protocol/reply_merger.hpp"

namespace roost::host {
namespace {

// Copying a larger reply costs more than sending it in a frame of its own.
constexpr std::size_t max_merged_reply = std::size_t{16} << 10;

}  // namespace

void ReplyMerger::expect(const actor::ProcRef& caller, std::uint64_t call, std::uint64_t mesh,
                         std::size_t ranks) {
  // A host can appear in a mesh more than once.
  pending_.try_emplace({caller.id, call}, PendingCall{caller, mesh, 0, {call, {}}, {}})
      .first->second.missing += ranks;
}

std::vector<ReplyMerger::Merged> ReplyMerger::add(const actor::ProcRef& caller,
                                                  actor::Replies replies, Bytes body) {
  std::vector<Merged> merged;
  const auto entry = pending_.find({caller.id, replies.call});
  if (entry == pending_.end() || replies.parts.size() != 1) {
    merged.push_back({{caller, std::move(replies)}, std::move(body)});
    return merged;
  }
  PendingCall& pending = entry->second;
  const actor::Replies::Part part = replies.parts.front();
  const bool small = body.size() <= max_merged_reply && body.size() == part.size;
  if (small) {
    pending.replies.parts.push_back(part);
    pending.bodies += body.chars();
  }
  // The caller must hear of a failure at once.
  if (--pending.missing == 0 || part.outcome == actor::Outcome::failed) {
    flush(pending, merged);
    pending_.erase(entry);
  }
  if (!small) merged.push_back({{caller, std::move(replies)}, std::move(body)});
  return merged;
}

std::vector<ReplyMerger::Merged> ReplyMerger::release(std::uint64_t mesh) {
  std::vector<Merged> merged;
  for (auto& [key, pending] : pending_) {
    if (pending.mesh == mesh) flush(pending, merged);
  }
  std::erase_if(pending_, [&](const auto& entry) { return entry.second.mesh == mesh; });
  return merged;
}

void ReplyMerger::flush(PendingCall& pending, std::vector<Merged>& merged) {
  if (pending.replies.parts.empty()) return;
  merged.push_back({{pending.caller, std::move(pending.replies)}, Bytes::copy_of(pending.bodies)});
}

}  // namespace roost::host
