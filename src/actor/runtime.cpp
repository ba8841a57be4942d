// The runtime's traffic. Its part in the supervision tree is in runtime_owning.cpp.

#include "actor/runtime.hpp"

#include <algorithm>
#include <utility>

#include "base/overloaded.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

// A link mostly breaks because its proc died, and then the host agent soon tells the cause.
constexpr Duration wait_for_cause = std::chrono::seconds(10);

std::uint32_t in_milliseconds(Duration duration) {
  return static_cast<std::uint32_t>(poll_timeout(duration));
}

}  // namespace

Runtime::Runtime(Setup setup)
    : token_(std::move(setup.token)),
      self_(std::move(setup.self)),
      on_orphaned_(std::move(setup.on_orphaned)),
      // A predecessor ran on this host, and began fewer flows than it lived nanoseconds.
      router_(self_, static_cast<std::uint64_t>(Clock::now().time_since_epoch().count())),
      calls_(random_id() / 2),
      residents_(
          router_, !setup.is_controller,
          {std::bind_front(&Runtime::after, this), std::bind_front(&Runtime::on_ended, this)}) {
  const Turn turn(*this);
  if (setup.is_controller) residents_.open_port(output_mailbox);
  router_.start(net::Link::adopt(
      loop_, std::move(setup.agent),
      {[this](const net::LinkPtr&, const net::Frame& frame) { on_frame(nullptr, frame); },
       [this](const net::LinkPtr&, const Error& error) { on_agent_lost(error); }},
      &pump_));
}

Runtime::~Runtime() { loop_.stop(); }

void Runtime::subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell) {
  const Turn turn(*this);
  residents_.subscribe(mailbox, doorbell);
}

void Runtime::note_wait(ActorId actor, const Destination& on, std::uint64_t call) {
  const Turn turn(*this);
  deadlocks_.note_wait(actor, on, call);
}

void Runtime::flush(Duration timeout) {
  const auto all_sent = [this] {
    const Turn turn(*this);
    return router_.all_sent();
  };
  Doorbell never_rung;
  for (const Time deadline = Clock::now() + timeout; !all_sent() && Clock::now() < deadline;) {
    wait(never_rung, std::chrono::milliseconds(1));
  }
}

bool Runtime::has_credit(const Destination& to, const std::shared_ptr<Doorbell>& doorbell) {
  const Turn turn(*this);
  // A letter to a proc that is about to be killed should wait for its successor.
  const bool everywhere = !supervision_.is_recalling(to.procs.id) &&
                          std::ranges::all_of(to.ranks, [&](std::uint32_t rank) {
                            return accounts_.has_credit({to.procs.id, rank}, to.mailbox);
                          });
  if (!everywhere && doorbell) accounts_.subscribers().add(doorbell);
  return everywhere;
}

CallPtr Runtime::call(const Destination& to, Letter letter, const Bytes& body, Gather gather) {
  const Turn turn(*this);
  return send(to, std::move(letter), body, gather);
}

void Runtime::cast(const Destination& to, Letter letter, const Bytes& body) {
  const Turn turn(*this);
  send(to, std::move(letter), body, std::nullopt);
}

CallPtr Runtime::send(const Destination& to, Letter letter, const Bytes& body,
                      std::optional<Gather> gather) {
  net::check_frame_size(0, body.size());
  CallPtr call = gather ? calls_.open(to, *gather) : nullptr;
  letter.mailbox = to.mailbox;
  letter.call = call ? call->id() : 0;
  letter.merge = gather == Gather::merged && to.ranks.size() > 1;
  for (std::uint32_t index = 0; index < to.ranks.size(); ++index) {
    const ProcDown* down = router_.why_unreachable({to.procs.id, to.ranks[index]});
    if (down == nullptr) continue;
    calls_.record(letter.call, index, {Outcome::failed, Bytes::copy_of(down->cause)});
    if (!call) residents_.alert(letter.sender, Bounce{letter.sender, letter.name, down->cause});
  }
  // The living ranks are spared a call that has failed already, in which they might hang. Actors
  // are spawned all the same, for the slices without a dead rank.
  if (call && call->done() && letter.kind == LetterKind::message) return call;
  for (const std::uint32_t rank : to.ranks) {
    const ProcId proc{to.procs.id, rank};
    if (router_.why_unreachable(proc) == nullptr) accounts_.spend(proc, to.mailbox, body.size());
  }
  router_.send(to, std::move(letter), body);
  return call;
}

MailboxId Runtime::open_port() {
  const Turn turn(*this);
  return residents_.open_port();
}

void Runtime::close_port(MailboxId port) {
  const Turn turn(*this);
  residents_.close(port, {});
}

std::optional<Delivery> Runtime::take(MailboxId port) {
  const Turn turn(*this);
  return residents_.take(port);
}

std::optional<Delivery> Runtime::take_letter(ActorId actor) {
  const Turn turn(*this);
  deadlocks_.forget(actor);
  return residents_.take_letter(actor);
}

std::optional<Alert> Runtime::take_alert(ActorId actor) {
  const Turn turn(*this);
  return residents_.take_alert(actor);
}

bool Runtime::has_alert(ActorId actor) {
  const Turn turn(*this);
  return residents_.has_alert(actor);
}

void Runtime::reply(const ReplyAddress& to, Outcome outcome, Bytes body) {
  net::check_frame_size(0, body.size());
  const Turn turn(*this);
  residents_.reply(to, outcome, std::move(body));
}

void Runtime::lend(const ReplyAddress& address) {
  const Turn turn(*this);
  residents_.lend(address);
}

void Runtime::take_over(ReplyAddress& address, const ProcRef& lender, ActorId actor) {
  const Turn turn(*this);
  Takeover takeover{address.caller.id, address.call, address.index, address.debtor};
  if (lender.id != self_.id || address.debtor != actor) router_.send(lender, takeover);
  takeover.debtor = 0;
  router_.send(address.caller, takeover);
  residents_.owe(actor, address);
}

CallPtr Runtime::attach(const std::vector<net::Address>& hosts, const net::Token& token,
                        Duration patience, Duration silence,
                        const std::vector<net::Address>& tunnels) {
  for (const net::Address& host : hosts) net::check_address(host);
  const Turn turn(*this);
  CallPtr call = calls_.open(hosts);
  for (std::uint32_t index = 0; index < hosts.size(); ++index) {
    router_.order(self_.host,
                  Attach{hosts[index], token, in_milliseconds(patience), in_milliseconds(silence),
                         index < tunnels.size() ? tunnels[index] : ""});
    router_.order(hosts[index], Ping{call->id(), index});
  }
  return call;
}

CallPtr Runtime::shut_down(const std::vector<net::Address>& hosts) {
  const Turn turn(*this);
  CallPtr call = calls_.open(hosts);
  for (const net::Address& host : hosts) router_.order(host, ShutDown{});
  return call;
}

void Runtime::on_frame(const ProcId* peer, const net::Frame& frame) {
  Packet packet = packet_of(frame);
  if (const auto* connected = std::get_if<Connected>(&packet)) {
    if (frame.descriptor) on_connected(connected->peer, std::move(*frame.descriptor));
    return;
  }
  const auto* notice = std::get_if<Notice>(&packet);
  if (const auto* down = notice != nullptr ? std::get_if<ProcDown>(&notice->news) : nullptr) {
    std::unique_lock lock(mutex_);
    const net::LinkPtr link = router_.direct_link(down->proc);
    lock.unlock();
    if (link) link->drain();  // What the proc sent before it died still counts.
  }
  const Turn turn(*this);
  if (peer != nullptr && std::holds_alternative<Ready>(packet)) {
    router_.confirm(*peer);
  } else {
    receive(std::move(packet), frame.body.without_file());
  }
}

void Runtime::on_connected(const ProcRef& peer, Fd socket) {
  const auto on_its_frame = [this, id = peer.id](const net::LinkPtr&, const net::Frame& frame) {
    on_frame(&id, frame);
  };
  const auto on_broken = [this, peer](const net::LinkPtr& link, const Error& error) {
    const ProcDown down{peer.id, text("the link to its process broke: {}", error.what())};
    after(wait_for_cause, [this, down, broken = std::weak_ptr(link)] {
      if (router_.is_confirmed(down.proc) && router_.direct_link(down.proc) == broken.lock())
        on_down(down);
    });
  };
  const Turn turn(*this);
  router_.attach(peer,
                 net::Link::adopt(loop_, std::move(socket), {on_its_frame, on_broken}, &pump_));
}

void Runtime::on_agent_lost(const Error& error) {
  orphaned_ = true;
  if (on_orphaned_) on_orphaned_();
  const std::string cause = text("its host agent was lost: {}", error.what());
  const Turn turn(*this);
  router_.lose_agent(cause);
  calls_.host_down(std::nullopt, cause);
  for (const ProcId& proc : router_.procs_on(std::nullopt)) on_down({proc, cause});
}

void Runtime::settle() {
  for (bool quiet = false; !quiet;) {
    quiet = true;
    for (const Supervision::Effect& effect : supervision_.take_effects()) {
      carry_out(effect);
      quiet = false;
    }
    while (auto own = router_.take_own()) {
      receive(std::move(own->first), own->second.without_file());
      quiet = false;
    }
  }
}

void Runtime::after(Duration delay, std::function<void()> task) {
  loop_.after(delay, [this, task = std::move(task)] {
    const Turn turn(*this);
    task();
  });
}

void Runtime::receive(Packet packet, Bytes body) {
  if (auto* mail = std::get_if<Mail>(&packet)) {
    router_.receive(std::move(*mail), std::move(body),
                    [this](Router::Arrival arrival) { on_arrival(std::move(arrival)); });
  } else if (const auto* notice = std::get_if<Notice>(&packet)) {
    on_notice(*notice, body);
  } else if (const auto* lost = std::get_if<HostDown>(&packet)) {
    for (const ProcId& proc : router_.procs_on(lost->host)) on_down({proc, lost->cause});
    calls_.host_down(lost->host, lost->cause);
  } else {
    throw Error(Fault::protocol, "a proc received a message that is meant for a host agent");
  }
}

void Runtime::on_arrival(Router::Arrival arrival) {
  const ProcId from = arrival.from.id;
  std::visit(
      Overloaded{
          [&](Letter& letter) {
            ReplyAddress address{std::move(arrival.from), letter.call, arrival.index, letter.merge};
            residents_.receive({std::move(letter), std::move(address), std::move(arrival.body)});
          },
          [&](Credit& credit) { accounts_.receive(from, credit); },
          [&](EndActor& order) { residents_.receive(order); },
          [&](ActorEnded& ended) { supervision_.actor_ended(from, ended, Clock::now()); },
          [&](Takeover& it) {
            residents_.forgive(it.debtor, {it.caller, it.call, it.index});
            if (it.debtor == 0) calls_.delegate(it.call, it.index, from);
          },
          [&](Probe& probe) { deadlocks_.receive(from, std::move(probe)); }},
      arrival.message);
}

void Runtime::on_notice(const Notice& notice, const Bytes& body) {
  std::visit(Overloaded{[&](const Replies& replies) {
                          std::vector<Bytes> bodies = split_body(replies, body);
                          for (std::size_t i = 0; i < bodies.size(); ++i) {
                            calls_.record(replies.call, replies.parts[i].index,
                                          {replies.parts[i].outcome, std::move(bodies[i])});
                          }
                        },
                        [&](const ProcDown& down) { on_down(down); },
                        [&](const Bounce& bounce) { residents_.alert(bounce.sender, bounce); }},
             notice.news);
}

void Runtime::on_down(const ProcDown& down) {
  router_.forget(down);
  // Owners first, so that one who wakes from a failed call finds the failure waiting.
  supervision_.proc_down(down, Clock::now());
  for (const Supervision::Effect& effect : supervision_.take_effects()) carry_out(effect);
  calls_.proc_down(down);
  accounts_.forget(down.proc);
  residents_.proc_down(down.proc);
}

}  // namespace roost::actor
