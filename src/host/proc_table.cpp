#include "host/proc_table.hpp"

#include <utility>

#include "base/text.hpp"

namespace roost::host {
namespace {

using actor::ProcId;
using actor::ProcRef;

// Mail for a proc can overtake the order to spawn it, but not by this much.
constexpr Duration wait_for_spawn_order = std::chrono::seconds(30);
// Each direct link costs a proc a descriptor. Beyond this many, its mail goes through the agent.
constexpr std::size_t max_direct_links = 256;

}  // namespace

Proc* ProcTable::find(const ProcId& id) {
  const auto proc = procs_.find(id);
  return proc == procs_.end() ? nullptr : &proc->second;
}

Proc* ProcTable::find_or_add(const ProcId& id) {
  if (Proc* known = find(id)) return known;
  if (ended_.find(id) != nullptr) return nullptr;
  try {
    if (procs_.size() > LivenessLocks::count) {
      throw Error(Fault::limit, text("a host runs at most {} procs", LivenessLocks::count));
    }
    auto [ours, theirs] = net::socket_pair();
    Proc proc{.link = link_to(id, std::move(ours)), .far_end = std::move(theirs)};
    loop_.after(wait_for_spawn_order, [this, id] {
      const Proc* still = find(id);
      if (still != nullptr && !still->owner) handlers_.on_never_spawned(id);
    });
    return &procs_.emplace(id, std::move(proc)).first->second;
  } catch (const Error& error) {
    record_final_end({id, could_not_start(error.what())});
    return nullptr;
  }
}

void ProcTable::add_running(const ProcId& id, Fd socket) {
  procs_[id].link = link_to(id, std::move(socket));
}

net::LinkPtr ProcTable::link_to(const ProcId& id, Fd socket) {
  const auto on_frame = [this, id](const net::LinkPtr&, net::Frame frame) {
    handlers_.on_packet(id, actor::packet_of(frame), std::move(frame.body));
  };
  const auto on_broken = [this, id](const net::LinkPtr& link, const Error&) {
    const Proc* proc = find(id);
    if (proc != nullptr && proc->link == link) handlers_.on_link_broken(id, *proc);
  };
  return net::Link::adopt(loop_, std::move(socket), {on_frame, on_broken});
}

std::optional<Proc> ProcTable::remove(const ProcId& id) {
  if (const Proc& proc = procs_.at(id); proc.child != 0) net::LinkPtr(proc.link)->drain();
  auto entry = procs_.extract(id);
  if (!entry) return std::nullopt;  // One of those packets has already ended it.
  Proc& proc = entry.mapped();
  proc.link->close();  // A child of the proc may keep the socket open.
  for (const ProcId& partner : proc.partners) {
    if (Proc* other = find(partner)) other->partners.erase(id);
  }
  return std::move(proc);
}

// Each proc gets its end of the link in order with the agent's other news. So neither can mistake a
// link to a successor for one to the proc that has ended.
void ProcTable::connect(const ProcRef& first, const ProcId& second) {
  Proc* one = find(first.id);
  Proc* other = find(second);
  const auto has_room = [](const Proc* proc) {
    return proc != nullptr && proc->partners.size() < max_direct_links;
  };
  if (!has_room(one) || !has_room(other) || one->partners.contains(second)) return;
  std::pair<Fd, Fd> ends;
  try {
    ends = net::socket_pair();
  } catch (const Error&) {
    return;  // Their mail keeps going through the agent.
  }
  const auto hand_over = [](Proc& to, const ProcRef& peer, Fd end) {
    to.partners.insert(peer.id);
    to.watchers.insert(peer);
    net::Frame frame = actor::frame_of(actor::Connected{peer});
    frame.descriptor = std::make_shared<Fd>(std::move(end));
    to.link->send(std::move(frame));
  };
  hand_over(*one, {second, first.host}, std::move(ends.first));
  hand_over(*other, first, std::move(ends.second));
}

}  // namespace roost::host
