#include "actor/messaging/sender.hpp"

#include <utility>

namespace roost::actor {

CallPtr Sender::send(const Destination& to, Envelope envelope, const Bytes& body,
                     std::optional<Gather> gather) {
  net::check_frame_size(0, body.size());
  CallPtr call = gather ? calls_.open(to, *gather) : nullptr;
  envelope.mailbox = to.mailbox;
  envelope.call = call ? call->id() : 0;
  envelope.merge = gather == Gather::merged && to.ranks.size() > 1;
  for (std::uint32_t index = 0; index < to.ranks.size(); ++index) {
    const ProcDown* down = router_.why_unreachable({to.procs.id, to.ranks[index]});
    if (down == nullptr) continue;
    if (call) {
      calls_.record(envelope.call, index, {Outcome::failed, Bytes::copy_of(down->cause)});
    } else {
      router_.notify({router_.self(), Undeliverable{envelope.sender, envelope.name, down->cause}});
    }
  }
  // The living ranks are spared a call that has failed already, in which they might hang. Actors
  // are spawned all the same, for the slices without a dead rank.
  if (call && call->done() && envelope.kind == MessageKind::endpoint) return call;
  for (const std::uint32_t rank : to.ranks) {
    const ProcId proc{to.procs.id, rank};
    if (router_.why_unreachable(proc) == nullptr) credits_.spend(proc, to.mailbox, body.size());
  }
  router_.send(to, std::move(envelope), body);
  return call;
}

}  // namespace roost::actor
