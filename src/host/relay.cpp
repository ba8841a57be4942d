#include "host/relay.hpp"

#include <array>
#include <utility>

namespace roost::host {
namespace {

using actor::Mail;
using actor::Notification;
using actor::ProcId;

// A larger body is not copied into shared memory, since the agent does nothing else while it
// copies.
constexpr std::size_t max_copy_to_share = std::size_t{1} << 30;

// The first message of a flow makes its receiver watch the sender. An order to spawn makes the
// agent that gets it watch the sender, which is how the lease of the new procs ends.
void add_watchers(Proc& sender, const actor::Packet& packet) {
  if (const auto* mail = std::get_if<Mail>(&packet)) {
    for (const Mail::Leg& leg : mail->legs) {
      for (const actor::Target& target : leg.targets) {
        if (target.position.sequence != 0) continue;
        sender.watchers.insert({{mail->mesh, target.rank}, leg.host});
      }
    }
  }
  const auto* order = std::get_if<actor::AgentRequest>(&packet);
  if (order != nullptr && std::holds_alternative<actor::SpawnProcs>(order->request)) {
    sender.watchers.insert({{actor::agent_mesh, 0}, order->host});
  }
}

}  // namespace

Relay::Relay(net::EventLoop& loop, ProcTable& procs, RemoteHosts& hosts, Handlers handlers)
    : procs_(procs), hosts_(hosts), handlers_(std::move(handlers)), segments_(loop) {}

void Relay::receive_from_proc(const ProcId& from, actor::Packet packet, Bytes body) {
  auto* notice = std::get_if<Notification>(&packet);
  if (auto* replies = notice != nullptr ? std::get_if<actor::Replies>(&notice->event) : nullptr) {
    route(replies_.add(notice->to, std::move(*replies), std::move(body)));
    return;
  }
  if (Proc* sender = procs_.find(from)) add_watchers(*sender, packet);
  route_any(std::move(packet), std::move(body));
}

void Relay::route_any(actor::Packet packet, Bytes body) {
  if (auto* mail = std::get_if<Mail>(&packet)) {
    route(std::move(*mail), std::move(body));
  } else if (auto* notice = std::get_if<Notification>(&packet)) {
    route(std::move(*notice), std::move(body));
  } else if (auto* order = std::get_if<actor::AgentRequest>(&packet)) {
    route(std::move(*order));
  } else {
    throw Error(Fault::protocol, "a host agent received a message that is not meant for one");
  }
}

void Relay::route(Mail mail, Bytes body) {
  for (Mail::Leg& leg : std::exchange(mail.legs, {})) {
    if (!hosts_.is_own(leg.host)) {
      const net::Address host = leg.host;
      hosts_.send(
          host, actor::frame_of(Mail{mail.from, mail.mesh, {std::move(leg)}, mail.message}, body));
      continue;
    }
    if (leg.targets.size() > 1 && !body.file() && body.size() >= net::min_shared_size &&
        body.size() <= max_copy_to_share) {
      body = segments_.join(std::array{body.chars()});
    }
    deliver(mail, leg, body);
  }
}

void Relay::deliver(const Mail& mail, const Mail::Leg& leg, const Bytes& body) {
  if (mail.mesh == actor::agent_mesh) {
    if (const auto* credit = std::get_if<actor::Credit>(&mail.message)) {
      handlers_.on_credit(mail.from.id, *credit);
    }
    return;
  }
  const auto* envelope = std::get_if<actor::Envelope>(&mail.message);
  bool all_live = true;
  actor::Packet packet = Mail{mail.from, mail.mesh, {{{}, {{}}}}, mail.message};
  for (const actor::Target& target : leg.targets) {
    const ProcId id{mail.mesh, target.rank};
    const bool is_first = target.position.sequence == 0;
    if (Proc* proc = procs_.find_or_add(id)) {
      if (is_first) proc->watchers.insert(mail.from);
      std::get<Mail>(packet).legs.front().targets.front() = target;
      proc->link->send(actor::frame_of(packet, body));
      continue;
    }
    all_live = false;
    const actor::ProcDown down = procs_.final_end_of(id);
    if (is_first) route({mail.from, down});
    if (envelope != nullptr && envelope->call == 0 && envelope->sender != 0) {
      route({mail.from, actor::Undeliverable{envelope->sender, envelope->name, down.cause}});
    }
  }
  if (envelope != nullptr && envelope->merge && all_live && leg.targets.size() > 1) {
    replies_.expect(mail.from, envelope->call, mail.mesh, leg.targets.size());
  }
}

void Relay::route(Notification notice, Bytes body) {
  if (!hosts_.is_own(notice.to.host)) {
    const net::Address host = notice.to.host;
    hosts_.send(host, actor::frame_of(std::move(notice), std::move(body)));
    return;
  }
  const auto* down = std::get_if<actor::ProcDown>(&notice.event);
  if (down != nullptr && notice.to.id.mesh == actor::agent_mesh) handlers_.on_proc_down(down->proc);
  Proc* proc = procs_.find(notice.to.id);
  if (proc == nullptr) return;
  if (down != nullptr) {
    const auto watcher = proc->watchers.lower_bound({down->proc, {}});
    if (watcher != proc->watchers.end() && watcher->id == down->proc) proc->watchers.erase(watcher);
  }
  proc->link->send(actor::frame_of(std::move(notice), std::move(body)));
}

void Relay::route(std::vector<ReplyMerger::Merged> merged) {
  for (ReplyMerger::Merged& each : merged) route(std::move(each.notice), std::move(each.body));
}

void Relay::route(actor::AgentRequest order) {
  if (hosts_.is_own(order.host)) {
    handlers_.on_order(order);
    return;
  }
  const net::Address host = order.host;
  hosts_.send(host, actor::frame_of(std::move(order)));
}

}  // namespace roost::host
