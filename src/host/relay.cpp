// What the agent does with the packets that pass through it.

#include <array>
#include <utility>

#include "base/overloaded.hpp"
#include "host/agent.hpp"

namespace roost::host {
namespace {

using actor::Mail;
using actor::Notice;
using actor::ProcId;
using actor::ProcRef;

// Each costs a proc a descriptor. Beyond them its mail keeps going through the agent.
constexpr std::size_t max_direct_links = 256;
// The agent does nothing else while it copies.
constexpr std::size_t max_copy_to_share = std::size_t{1} << 30;

}  // namespace

// `from` is null for a packet from another host.
void Agent::receive(actor::Packet packet, Bytes body, const ProcId* from) {
  const auto sender = from != nullptr ? procs_.find(*from) : procs_.end();
  if (auto* mail = std::get_if<Mail>(&packet)) {
    for (const Mail::Leg& leg : mail->legs) {
      for (const actor::Target& target : leg.targets) {
        if (sender == procs_.end() || target.position.sequence != 0) continue;
        sender->second.watchers.insert({{mail->mesh, target.rank}, leg.host});
      }
    }
    route(std::move(*mail), std::move(body));
  } else if (auto* notice = std::get_if<Notice>(&packet)) {
    auto* replies = std::get_if<actor::Replies>(&notice->news);
    if (replies != nullptr && from != nullptr) {
      route(replies_.add(notice->to, std::move(*replies), std::move(body)));
    } else {
      route(std::move(*notice), std::move(body));
    }
  } else if (auto* order = std::get_if<actor::Order>(&packet)) {
    if (sender != procs_.end() && std::holds_alternative<actor::SpawnProcs>(order->request)) {
      sender->second.watchers.insert({{actor::agent_mesh, 0}, order->host});  // The lease.
    }
    route(std::move(*order));
  } else if (std::holds_alternative<actor::Ready>(packet) && sender != procs_.end()) {
    spawner_.watch_liveness(sender->second.child);
  } else {
    throw Error(Fault::protocol, "a host agent received a message that is not meant for one");
  }
}

void Agent::route(Mail mail, Bytes body) {
  for (Mail::Leg& leg : std::exchange(mail.legs, {})) {
    if (!peers_.is_own(leg.host)) {
      const net::Address host = leg.host;
      peers_.send(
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

void Agent::deliver(const Mail& mail, const Mail::Leg& leg, const Bytes& body) {
  if (mail.mesh == actor::agent_mesh) {
    if (const auto* credit = std::get_if<actor::Credit>(&mail.message)) {
      output_.refund(mail.from.id, *credit);
    }
    return;
  }
  const auto* letter = std::get_if<actor::Letter>(&mail.message);

  bool all_live = true;
  actor::Packet packet = Mail{mail.from, mail.mesh, {{{}, {{}}}}, mail.message};
  for (const actor::Target& target : leg.targets) {
    const ProcId id{mail.mesh, target.rank};
    const bool is_first = target.position.sequence == 0;
    if (Proc* proc = slot_of(id)) {
      if (is_first) proc->watchers.insert(mail.from);
      std::get<Mail>(packet).legs.front().targets.front() = target;
      proc->link->send(actor::frame_of(packet, body));

      continue;
    }
    all_live = false;
    const actor::ProcDown down = *ended_.find(id);
    if (is_first) route({mail.from, down});
    if (letter != nullptr && letter->call == 0 && letter->sender != 0) {
      route({mail.from, actor::Bounce{letter->sender, letter->name, down.cause}});
    }
  }
  if (letter != nullptr && letter->merge && all_live && leg.targets.size() > 1) {
    replies_.expect(mail.from, letter->call, mail.mesh, leg.targets.size());
  }
}

void Agent::route(Notice notice, Bytes body) {
  if (!peers_.is_own(notice.to.host)) {
    const net::Address host = notice.to.host;
    peers_.send(host, actor::frame_of(std::move(notice), std::move(body)));
    return;
  }
  const auto* down = std::get_if<actor::ProcDown>(&notice.news);
  if (down != nullptr && notice.to.id.mesh == actor::agent_mesh) {
    on_gone([&](const ProcRef& proc) { return proc.id == down->proc; });
  }
  const auto found = procs_.find(notice.to.id);
  if (found == procs_.end()) return;
  if (down != nullptr) {
    auto& known = found->second.watchers;
    const auto entry = known.lower_bound({down->proc, {}});
    if (entry != known.end() && entry->id == down->proc) known.erase(entry);
  }
  found->second.link->send(actor::frame_of(std::move(notice), std::move(body)));
}

void Agent::route(std::vector<ReplyMerger::Merged> merged) {
  for (ReplyMerger::Merged& each : merged) route(std::move(each.notice), std::move(each.body));
}

void Agent::route(actor::Order order) {
  if (!peers_.is_own(order.host)) {
    const net::Address host = order.host;
    peers_.send(host, actor::frame_of(std::move(order)));
    return;
  }
  std::visit(Overloaded{[&](const actor::SpawnProcs& request) { spawn(order, request); },
                        [&](const actor::StopProcs& request) { stop(request); },
                        [&](const actor::EndProc& request) { end(request.proc, request.ending); },
                        [&](const actor::Connect& request) { connect(order.from, request.peer); },
                        [&](const actor::Ping& ping) {
                          const Bytes edition = Bytes::copy_of(worker_ ? worker_->edition : "");
                          route({order.from,
                                 actor::Replies{ping.call,
                                                {{.index = ping.index, .size = edition.size()}}}},
                                edition);
                        },
                        [&](const actor::Attach& request) { peers_.attach(request); },
                        [&](const actor::ShutDown&) { on_shut_down_(); }},
             order.request);
}

// Each gets its end in order with the agent's other news, so neither can take a successor's link
// for a dead proc's.
void Agent::connect(const ProcRef& first, const ProcId& second) {
  const auto one = procs_.find(first.id);
  const auto other = procs_.find(second);
  const auto is_free = [&](const auto& proc) {
    return proc != procs_.end() && proc->second.partners.size() < max_direct_links;
  };
  if (!is_free(one) || !is_free(other) || one->second.partners.contains(second)) return;
  std::pair<Fd, Fd> ends;
  try {
    ends = net::socket_pair();
  } catch (const Error&) {
    return;  // They can do without.
  }
  const auto hand = [](Proc& to, const ProcRef& peer, Fd end) {
    to.partners.insert(peer.id);
    to.watchers.insert(peer);
    net::Frame frame = actor::frame_of(actor::Connected{peer});
    frame.descriptor = std::make_shared<Fd>(std::move(end));
    to.link->send(std::move(frame));
  };
  hand(one->second, {second, first.host}, std::move(ends.first));
  hand(other->second, first, std::move(ends.second));
}

}  // namespace roost::host
