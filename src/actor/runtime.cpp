#include "actor/runtime.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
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
      on_orphaned_(std::move(setup.on_orphaned)),
      // A predecessor ran on this host, and began fewer flows than it lived nanoseconds.
      router_(std::move(setup.self),
              static_cast<std::uint64_t>(Clock::now().time_since_epoch().count())),
      calls_(random_id() / 2),
      actors_(router_, mailboxes_, !setup.is_controller, timer(),
              [this](ActorId actor) {
                deadlocks_.forget(actor);
                supervisor_.owner_ended(actor);
              }),
      deadlocks_({[this](std::uint64_t call) { return calls_.contains(call); },
                  [this](const ProcId& proc, MailboxId mailbox) {
                    return credits_.has_credit(proc, mailbox);
                  }},
                 random_id()) {
  const Lock lock(*this);
  if (setup.is_controller) mailboxes_.claim(output_mailbox);
  router_.start(net::Link::adopt(
      loop_, std::move(setup.agent),
      {[this](const net::LinkPtr&, const net::Frame& frame) { on_frame(nullptr, frame); },
       [this](const net::LinkPtr&, const Error& error) { on_agent_lost(error); }},
      &pump_));
}

Runtime::~Runtime() { loop_.stop(); }

void Runtime::subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell) {
  const Lock lock(*this);
  mailboxes_.subscribe(mailbox, doorbell);
}

void Runtime::note_wait(ActorId actor, const Destination& on, std::uint64_t call) {
  const Lock lock(*this);
  if (actor == root_actor || !actors_.lives(actor)) return;
  deadlocks_.note_wait(actor, actors_.name_of(actor), on, call);
  send_probes();
}

void Runtime::flush(Duration timeout) {
  const auto all_sent = [this] {
    const Lock lock(*this);
    return router_.all_sent();
  };
  Doorbell never_rung;
  for (const Time deadline = Clock::now() + timeout; !all_sent() && Clock::now() < deadline;) {
    wait(never_rung, std::chrono::milliseconds(1));
  }
}

bool Runtime::has_credit(const Destination& to, const std::shared_ptr<Doorbell>& doorbell) {
  const Lock lock(*this);
  // A message to a proc that is about to be killed should wait for its successor.
  const bool everywhere = !supervisor_.is_restarting(to.procs.id) && credits_.has_credit(to);
  if (!everywhere && doorbell) credits_.subscribers().add(doorbell);
  return everywhere;
}

CallPtr Runtime::call(const Destination& to, Envelope envelope, const Bytes& body, Gather gather) {
  const Lock lock(*this);
  return sender_.send(to, std::move(envelope), body, gather);
}

void Runtime::cast(const Destination& to, Envelope envelope, const Bytes& body) {
  const Lock lock(*this);
  sender_.send(to, std::move(envelope), body, std::nullopt);
}

MailboxId Runtime::open_port() {
  const Lock lock(*this);
  const MailboxId port = random_id();
  mailboxes_.claim(port);
  return port;
}

void Runtime::close_port(MailboxId port) {
  const Lock lock(*this);
  mailboxes_.close(port, {});
}

std::optional<Delivery> Runtime::take(MailboxId port) {
  const Lock lock(*this);
  return mailboxes_.take(port);
}

NextPhase Runtime::advance(ActorId actor, const std::optional<std::string>& error,
                           const ExitTimeouts& timeouts) {
  const Lock lock(*this);
  NextPhase next = actors_.advance(actor, error, timeouts);
  if (next.phase == Phase::stopping_children) {
    next.children = supervisor_.stop_children(actor, next.exit.kind, timeouts.children);
    next.timeout = timeouts.children + std::chrono::seconds(1);  // Killing procs takes a moment.
  }
  return next;
}

std::optional<Delivery> Runtime::take_message(ActorId actor) {
  const Lock lock(*this);
  deadlocks_.forget(actor);
  return actors_.take_message(actor);
}

std::optional<Alert> Runtime::take_alert(ActorId actor) {
  const Lock lock(*this);
  return actors_.take_alert(actor);
}

bool Runtime::has_alert(ActorId actor) {
  const Lock lock(*this);
  return actors_.has_alert(actor);
}

void Runtime::finish_alert(ActorId actor, const Alert& alert, bool is_handled,
                           const std::string& error) {
  const Lock lock(*this);
  actors_.finish_alert(actor, alert, is_handled, error);
}

bool Runtime::must_exit(ActorId actor) {
  const Lock lock(*this);
  return actors_.must_exit(actor);
}

void Runtime::abort(ActorId actor, const std::string& cause) {
  const Lock lock(*this);
  actors_.request_exit(actor, {ExitKind::failed, cause}, Lifecycle::slack);
}

void Runtime::fail_actor(ActorId actor, const std::string& cause) {
  const Lock lock(*this);
  actors_.end(actor, {ExitKind::failed, cause});
}

void Runtime::reply(const ReplyAddress& to, Outcome outcome, Bytes body) {
  net::check_frame_size(0, body.size());
  const Lock lock(*this);
  actors_.reply(to, outcome, std::move(body));
}

void Runtime::lend(const ReplyAddress& address) {
  const Lock lock(*this);
  actors_.lend(address);
}

void Runtime::take_over(ReplyAddress& address, const ProcRef& lender, ActorId actor) {
  const Lock lock(*this);
  Handover handover{address.caller.id, address.call, address.index, address.responder};
  if (lender.id != self().id || address.responder != actor) router_.send(lender, handover);
  handover.responder = 0;
  router_.send(address.caller, handover);
  actors_.add_unanswered(actor, address);
}

void Runtime::fail_boot(const std::string& cause) {
  const Lock lock(*this);
  actors_.fail_boot(cause);
}

void Runtime::begin_shutdown() {
  const Lock lock(*this);
  actors_.begin_shutdown();
}

std::vector<CallPtr> Runtime::stop_local_actors(const std::string& reason) {
  const Lock lock(*this);
  actors_.begin_shutdown();
  std::vector<CallPtr> calls;
  for (const MailboxId mailbox : actors_.driven()) {
    calls.push_back(supervisor_.stop(Destination::of(self(), mailbox), reason, {}));
  }
  return calls;
}

std::vector<CallPtr> Runtime::stop_root_children(ExitKind kind, Duration grace) {
  const Lock lock(*this);
  actors_.begin_shutdown();
  return supervisor_.stop_children(root_actor, kind, grace);
}

bool Runtime::is_shutting_down() {
  const Lock lock(*this);
  return actors_.is_shutting_down();
}

CallPtr Runtime::spawn(MeshSpec mesh) {
  const Lock lock(*this);
  return supervisor_.spawn(std::move(mesh));
}

void Runtime::replace_boot(std::uint64_t proc_mesh, const Bytes& body) {
  const Lock lock(*this);
  supervisor_.replace_boot(proc_mesh, body);
}

CallPtr Runtime::stop_procs(const Destination& procs, const std::string& reason, Duration grace) {
  const Lock lock(*this);
  return supervisor_.stop(procs, reason, grace);
}

CallPtr Runtime::stop_actors(const Destination& actors, const std::string& reason) {
  const Lock lock(*this);
  return supervisor_.stop(actors, reason, {});
}

CallPtr Runtime::attach(const std::vector<net::Address>& hosts, const net::Token& token,
                        Duration timeout, Duration silence,
                        const std::vector<net::Address>& tunnels) {
  for (const net::Address& host : hosts) net::check_address(host);
  const Lock lock(*this);
  CallPtr call = calls_.open(hosts);
  for (std::uint32_t index = 0; index < hosts.size(); ++index) {
    router_.request(self().host,
                    Attach{hosts[index], token, in_milliseconds(timeout), in_milliseconds(silence),
                           index < tunnels.size() ? tunnels[index] : ""});
    router_.request(hosts[index], Ping{call->id(), index});
  }
  return call;
}

CallPtr Runtime::shut_down(const std::vector<net::Address>& hosts) {
  const Lock lock(*this);
  CallPtr call = calls_.open(hosts);
  for (const net::Address& host : hosts) router_.request(host, ShutDown{});
  return call;
}

void Runtime::on_frame(const ProcId* peer, const net::Frame& frame) {
  Packet packet = packet_of(frame);
  if (const auto* connected = std::get_if<Connected>(&packet)) {
    if (frame.descriptor) on_connected(connected->peer, std::move(*frame.descriptor));
    return;
  }
  const auto* notification = std::get_if<Notification>(&packet);
  if (const auto* down =
          notification != nullptr ? std::get_if<ProcDown>(&notification->event) : nullptr) {
    std::unique_lock held(mutex_);
    const net::LinkPtr link = router_.direct_link(down->proc);
    held.unlock();
    if (link) link->drain();  // What the proc sent before it died still counts.
  }
  const Lock lock(*this);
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
    timer()(wait_for_cause, [this, down, broken = std::weak_ptr(link)] {
      if (router_.is_confirmed(down.proc) && router_.direct_link(down.proc) == broken.lock())
        on_down(down);
    });
  };
  const Lock lock(*this);
  router_.attach(peer,
                 net::Link::adopt(loop_, std::move(socket), {on_its_frame, on_broken}, &pump_));
}

void Runtime::on_agent_lost(const Error& error) {
  orphaned_ = true;
  if (on_orphaned_) on_orphaned_();
  const std::string cause = text("its host agent was lost: {}", error.what());
  const Lock lock(*this);
  router_.lose_agent(cause);
  calls_.host_down(std::nullopt, Outcome::failed, cause);
  for (const ProcId& proc : router_.procs_on(std::nullopt)) on_down({proc, cause});
}

void Runtime::apply_effects() {
  for (bool quiet = false; !quiet;) {
    quiet = !supervisor_.apply_effects();
    while (auto own = router_.take_own()) {
      receive(std::move(own->first), own->second.without_file());
      quiet = false;
    }
  }
}

void Runtime::send_probes() {
  for (Deadlocks::Effect& effect : deadlocks_.take_effects()) {
    std::visit(Overloaded{[&](Deadlocks::Send& it) { router_.send(it.to, std::move(it.probe)); },
                          [](const Deadlocks::Warning& warning) { warn(warning.text); }},
               effect);
  }
}

Timer Runtime::timer() {
  return [this](Duration delay, std::function<void()> task) {
    loop_.after(delay, [this, task = std::move(task)] {
      const Lock lock(*this);
      task();
    });
  };
}

void Runtime::receive(Packet packet, Bytes body) {
  if (auto* mail = std::get_if<Mail>(&packet)) {
    router_.receive(std::move(*mail), std::move(body),
                    [this](Router::Arrival arrival) { on_arrival(std::move(arrival)); });
  } else if (const auto* notification = std::get_if<Notification>(&packet)) {
    on_notification(*notification, body);
  } else if (const auto* lost = std::get_if<HostDown>(&packet)) {
    for (const ProcId& proc : router_.procs_on(lost->host)) on_down({proc, lost->cause});
    calls_.host_down(lost->host, lost->outcome, lost->cause);
  } else {
    throw Error(Fault::protocol, "a proc received a message that is meant for a host agent");
  }
}

void Runtime::on_arrival(Router::Arrival arrival) {
  const ProcId from = arrival.from.id;
  std::visit(Overloaded{[&](Envelope& envelope) {
                          ReplyAddress address{std::move(arrival.from), envelope.call,
                                               arrival.index, envelope.merge};
                          actors_.receive(
                              {std::move(envelope), std::move(address), std::move(arrival.body)});
                        },
                        [&](Credit& credit) { credits_.receive(from, credit); },
                        [&](EndActor& order) { actors_.receive(order); },
                        [&](ActorEnded& ended) { supervisor_.actor_ended(from, ended); },
                        [&](Handover& it) {
                          actors_.remove_unanswered(it.responder, {it.caller, it.call, it.index});
                          if (it.responder == 0) calls_.delegate(it.call, it.index, from);
                        },
                        [&](Probe& probe) {
                          const ActorId blocker =
                              actors_.blocker_of(probe.mailbox, from, probe.call);
                          deadlocks_.receive(blocker, std::move(probe));
                          send_probes();
                        }},
             arrival.message);
}

void Runtime::on_notification(const Notification& notification, const Bytes& body) {
  std::visit(Overloaded{[&](const Replies& replies) {
                          std::vector<Bytes> bodies = split_body(replies, body);
                          for (std::size_t i = 0; i < bodies.size(); ++i) {
                            calls_.record(replies.call, replies.parts[i].index,
                                          {replies.parts[i].outcome, std::move(bodies[i])});
                          }
                        },
                        [&](const ProcDown& down) { on_down(down); },
                        [&](const Undeliverable& lost) { actors_.alert(lost.sender, lost); }},
             notification.event);
}

void Runtime::on_down(const ProcDown& down) {
  router_.forget(down);
  // Owners first, so that one who wakes from a failed call finds the failure waiting.
  supervisor_.proc_down(down);
  calls_.proc_down(down);
  credits_.forget(down.proc);
  mailboxes_.forget_sender(down.proc);
  actors_.proc_down(down.proc);
}

}  // namespace roost::actor
