#include "host/reply_merger.hpp"

namespace roost::host {
namespace {

// Copying a larger one costs more than a frame of its own.
constexpr std::size_t max_merged_reply = std::size_t{16} << 10;

}  // namespace

void ReplyMerger::expect(const actor::ProcRef& caller, std::uint64_t call, std::uint64_t mesh,
                         std::size_t ranks) {
  // A host can stand in a mesh more than once.
  gatherings_.try_emplace({caller.id, call}, Gathering{caller, mesh, 0, {call, {}}, {}})
      .first->second.missing += ranks;
}

std::vector<ReplyMerger::Merged> ReplyMerger::add(const actor::ProcRef& caller,
                                                  actor::Replies replies, Bytes body) {
  std::vector<Merged> merged;
  const auto entry = gatherings_.find({caller.id, replies.call});
  if (entry == gatherings_.end() || replies.parts.size() != 1) {
    merged.push_back({{caller, std::move(replies)}, std::move(body)});
    return merged;
  }
  Gathering& gathering = entry->second;
  const actor::Replies::Part part = replies.parts.front();
  const bool small = body.size() <= max_merged_reply && body.size() == part.size;
  if (small) {
    gathering.replies.parts.push_back(part);
    gathering.bodies += body.chars();
  }
  // The caller must hear of a failure at once.
  if (--gathering.missing == 0 || part.outcome == actor::Outcome::failed) {
    flush(gathering, merged);
    gatherings_.erase(entry);
  }
  if (!small) merged.push_back({{caller, std::move(replies)}, std::move(body)});
  return merged;
}

std::vector<ReplyMerger::Merged> ReplyMerger::release(std::uint64_t mesh) {
  std::vector<Merged> merged;
  for (auto& [key, gathering] : gatherings_) {
    if (gathering.mesh == mesh) flush(gathering, merged);
  }
  std::erase_if(gatherings_, [&](const auto& entry) { return entry.second.mesh == mesh; });
  return merged;
}

void ReplyMerger::flush(Gathering& gathering, std::vector<Merged>& merged) {
  if (gathering.replies.parts.empty()) return;
  merged.push_back(
      {{gathering.caller, std::move(gathering.replies)}, Bytes::copy_of(gathering.bodies)});
}

}  // namespace roost::host
