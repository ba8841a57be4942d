#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "actor/packets.hpp"

namespace roost::host {

// Collects the replies that the ranks of one host give to a cast, so that they travel in one frame.
// A failure is sent at once, and a large reply on its own. It does no I/O.
class ReplyMerger {
 public:
  struct Merged {
    actor::Notification notice;
    Bytes body;
  };

  void expect(const actor::ProcRef& caller, std::uint64_t call, std::uint64_t mesh,
              std::size_t ranks);
  // These return what is to be sent now. A reply that is not expected passes through.
  std::vector<Merged> add(const actor::ProcRef& caller, actor::Replies replies, Bytes body);
  // Stops waiting for replies from a mesh, because one of its procs has ended.
  std::vector<Merged> release(std::uint64_t mesh);

 private:
  struct PendingCall {
    actor::ProcRef caller;
    std::uint64_t mesh = 0;
    std::size_t missing = 0;
    actor::Replies replies;
    std::string bodies;
  };

  static void flush(PendingCall& pending, std::vector<Merged>& merged);

  std::map<std::pair<actor::ProcId, std::uint64_t>, PendingCall> pending_;
};

}  // namespace roost::host
