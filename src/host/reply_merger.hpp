#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "actor/packets.hpp"

namespace roost::host {

// Holds the replies of one host's ranks to a call, to send them as one. No I/O.
class ReplyMerger {
 public:
  struct Merged {
    actor::Notice notice;
    Bytes body;
  };

  void expect(const actor::ProcRef& caller, std::uint64_t call, std::uint64_t mesh,
              std::size_t ranks);
  // These return what is to be sent now. A reply that is not expected passes through.
  std::vector<Merged> add(const actor::ProcRef& caller, actor::Replies replies, Bytes body);
  // Gives up waiting in every call to a mesh, because one of its procs has ended.
  std::vector<Merged> release(std::uint64_t mesh);

 private:
  struct Gathering {
    actor::ProcRef caller;
    std::uint64_t mesh = 0;
    std::size_t missing = 0;
    actor::Replies replies;
    std::string bodies;
  };

  static void flush(Gathering& gathering, std::vector<Merged>& merged);

  std::map<std::pair<actor::ProcId, std::uint64_t>, Gathering> gatherings_;
};

}  // namespace roost::host
