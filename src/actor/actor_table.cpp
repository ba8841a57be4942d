#include "actor/actor_table.hpp"

#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

// The time that an actor gets to notice that its owner wants it gone.
constexpr Duration notice_timeout = std::chrono::seconds(1);
// Causes travel in the heads of frames, and grow as they climb the tree.
constexpr std::size_t max_cause_size = std::size_t{64} << 10;

// Drops the middle, at the boundaries of UTF-8 characters.
void shorten(std::string& cause) {
  if (cause.size() <= max_cause_size) return;
  const auto boundary = [&](std::size_t place) {
    while (place > 0 && (static_cast<unsigned char>(cause[place]) & 0xC0U) == 0x80U) --place;
    return place;
  };
  cause = cause.substr(0, boundary(max_cause_size / 2)) + " [...] " +
          cause.substr(boundary(cause.size() - (max_cause_size / 2)));
}

ActorTable::CallKey key_of(const ReplyAddress& address) {
  return {address.caller.id, address.call, address.index};
}

std::string reason_for_callers(const Exit& exit) {
  return exit.kind == ExitKind::stopped ? "it was stopped: " + exit.cause : exit.cause;
}

}  // namespace

ActorTable::ActorTable(Router& router, Mailboxes& mailboxes, bool awaits_boot, Timer after,
                       std::function<void(ActorId)> on_ended)
    : router_(router),
      mailboxes_(mailboxes),
      awaits_boot_(awaits_boot),
      after_(std::move(after)),
      on_ended_(std::move(on_ended)) {
  mailboxes_.claim(proc_mailbox);
  slots_[proc_mailbox].actor = root_actor;
  actors_.emplace(root_actor, Actor{proc_mailbox, "root", Lifecycle(Phase::running)});
}

ActorTable::Actor* ActorTable::find(ActorId actor) {
  const auto found = actors_.find(actor);
  return found == actors_.end() ? nullptr : &found->second;
}

void ActorTable::receive(Delivery delivery) {
  if (delivery.envelope.kind == MessageKind::boot) awaits_boot_ = false;
  if (delivery.envelope.kind == MessageKind::spawn) admit(delivery);
  mailboxes_.put(std::move(delivery));
}

// The actor exists from here on, so that no later message can miss it.
void ActorTable::admit(Delivery& order) {
  const ActorId id = random_id();
  const Envelope& envelope = order.envelope;
  const std::string* why_closed = mailboxes_.why_closed(envelope.subject);
  if (why_closed != nullptr || slots_[envelope.subject].actor != 0) {
    mailboxes_.reject(order, why_closed != nullptr ? *why_closed : "it was started twice");
    order.from = {.caller = order.from.caller, .responder = id};  // No actor has that id.
    return;
  }
  mailboxes_.claim(envelope.subject);
  slots_[envelope.subject] = {id, order.from.caller, envelope.restartable, envelope.detached};
  Actor& actor = actors_[id];
  actor.mailbox = envelope.subject;
  actor.name = text("{}[{}]", envelope.name, order.index());
  add_unanswered(id, order.from);
  actor.spawner = order.from;
  actor.current = key_of(order.from);
}

void ActorTable::receive(const EndActor& order) {
  const bool is_final = order.exit.kind != ExitKind::restarting;
  const auto slot = slots_.find(order.actor);
  if (slot != slots_.end() && slot->second.actor != 0) {
    if (is_final) slot->second.restartable = false;
    request_exit(slot->second.actor, order.exit, notice_timeout);
  } else if (is_final) {
    slots_.erase(order.actor);
    mailboxes_.close_for_good(order.actor, reason_for_callers(order.exit));
  }
}

void ActorTable::alert(ActorId actor, Alert alert) {
  Actor* const alerted = find(actor);
  if (alerted == nullptr || (is_shutting_down_ && actor != root_actor)) return;
  alerted->lifecycle.add_alert(std::move(alert));
  mailboxes_.wake(alerted->mailbox);
}

void ActorTable::proc_down(const ProcId& proc) {
  std::vector<MailboxId> orphans;
  for (auto& [mailbox, slot] : slots_) {
    if (!slot.owner || slot.owner->id != proc) continue;
    slot.owner.reset();
    if (!slot.detached) orphans.push_back(mailbox);
  }
  for (const MailboxId orphan : orphans) {
    receive(EndActor{orphan, {ExitKind::stopped, "its owner has ended"}});
  }
}

NextPhase ActorTable::advance(ActorId actor, const std::optional<std::string>& error,
                              const ExitTimeouts& timeouts) {
  Actor* const driven = find(actor);
  if (driven == nullptr) return {};  // It was given up as stuck.
  Lifecycle& lifecycle = driven->lifecycle;
  lifecycle.advance(error, timeouts, Clock::now());
  NextPhase next{lifecycle.phase(), lifecycle.exit().value_or(Exit())};
  if (next.phase == Phase::running && next.exit.kind != ExitKind::failed) {
    reply(driven->spawner, Outcome::returned, {});
  }
  if (next.phase == Phase::ended) {
    end(actor, next.exit);
  } else {
    refresh(actor, *driven);
  }
  return next;
}

std::optional<Delivery> ActorTable::take_message(ActorId actor) {
  Actor* const taker = find(actor);
  if (taker == nullptr) return std::nullopt;
  taker->current = {};
  if (taker->lifecycle.phase() != Phase::running || taker->lifecycle.has_alert()) {
    return std::nullopt;
  }
  if (actor == root_actor) return take_proc_message();
  auto delivery = mailboxes_.take(taker->mailbox);
  if (!delivery) return delivery;
  add_unanswered(actor, delivery->from);
  taker->current = key_of(delivery->from);
  if (delivery->envelope.kind != MessageKind::stop) return delivery;
  // Its end answers the message, and is final even if its cleanup fails.
  slots_.at(taker->mailbox).restartable = false;
  taker->lifecycle.request_exit({ExitKind::stopped, std::string(delivery->body.chars())}, {});
  return std::nullopt;
}

std::optional<Delivery> ActorTable::take_proc_message() {
  if (awaits_boot_) return std::nullopt;
  while (auto order = mailboxes_.take(proc_mailbox)) {
    if (order->envelope.kind != MessageKind::spawn) return order;
    if (boot_failure_) end(order->from.responder, {ExitKind::failed, *boot_failure_});
    if (Actor* const spawned = find(order->from.responder)) {
      spawned->has_driver = true;
      return order;
    }
  }
  return std::nullopt;
}

std::optional<Alert> ActorTable::take_alert(ActorId actor) {
  Actor* const taker = find(actor);
  if (taker == nullptr) return Exit{ExitKind::stopped, "it has ended"};
  auto alert = taker->lifecycle.take_alert();
  if (!alert || std::holds_alternative<Exit>(*alert)) return alert;
  // The root cannot fail. What becomes of its alerts is up to the program.
  if (actor == root_actor) taker->lifecycle.finish_alert(*alert, true, {}, {});
  mailboxes_.wake(taker->mailbox);  // The alert has held its messages back.
  return alert;
}

bool ActorTable::has_alert(ActorId actor) const {
  const auto found = actors_.find(actor);
  return found == actors_.end() || found->second.lifecycle.has_alert();
}

void ActorTable::finish_alert(ActorId actor, const Alert& alert, bool is_handled,
                              const std::string& error) {
  Actor* const handler = find(actor);
  if (handler == nullptr) return;
  handler->lifecycle.finish_alert(alert, is_handled, error, Clock::now());
  refresh(actor, *handler);
}

bool ActorTable::must_exit(ActorId actor) {
  Actor* const asking = find(actor);
  return asking == nullptr || asking->lifecycle.must_exit();
}

void ActorTable::reply(const ReplyAddress& to, Outcome outcome, Bytes body) {
  if (to.call != 0) remove_unanswered(to.responder, key_of(to));
  router_.reply(to, outcome, std::move(body));
}

void ActorTable::request_exit(ActorId actor, const Exit& exit, Duration timeout) {
  Actor* const asked = find(actor);
  if (asked == nullptr || actor == root_actor) return;
  asked->lifecycle.request_exit(exit, Clock::now() + timeout);
  refresh(actor, *asked);
}

void ActorTable::refresh(ActorId id, const Actor& actor) {
  mailboxes_.wake(actor.mailbox);
  const auto deadline = actor.lifecycle.deadline();
  if (!deadline) return;
  after_(*deadline - Clock::now(), [this, id, time = *deadline] {
    const Actor* const late = find(id);
    if (auto exit = late != nullptr ? late->lifecycle.overdue(time) : std::nullopt) {
      end(id, std::move(*exit));
    }
  });
}

void ActorTable::end(ActorId actor, Exit exit) {
  if (actor == root_actor) return;
  const auto ended = actors_.extract(actor);
  if (!ended) return;
  const MailboxId mailbox = ended.mapped().mailbox;
  Slot& slot = slots_.at(mailbox);
  slot.actor = 0;
  mailboxes_.wake(mailbox);
  shorten(exit.cause);
  const bool is_final = !slot.restartable || exit.kind == ExitKind::stopped;
  if (slot.owner) router_.send(*slot.owner, ActorEnded{mailbox, exit, is_final});
  const std::string reason = reason_for_callers(exit);
  for (const auto& [key, call] : ended.mapped().unanswered) {
    if (call.is_lent && exit.kind == ExitKind::stopped) continue;
    router_.reply(call.address, Outcome::failed, Bytes::copy_of(reason));
  }
  if (is_final) {
    slots_.erase(mailbox);
    mailboxes_.close_for_good(mailbox, reason);
  }
  on_ended_(actor);
}

void ActorTable::begin_shutdown() {
  is_shutting_down_ = true;
  for (auto& [id, actor] : actors_) {
    if (id == root_actor) continue;
    actor.lifecycle.drop_alerts();
    mailboxes_.wake(actor.mailbox);
  }
}

void ActorTable::lend(const ReplyAddress& address) {
  Actor* const responder = find(address.responder);
  if (responder == nullptr) return;
  const auto call = responder->unanswered.find(key_of(address));
  if (call != responder->unanswered.end()) call->second.is_lent = true;
}

void ActorTable::add_unanswered(ActorId actor, ReplyAddress& address) {
  address.responder = actor;
  Actor* const responder = find(actor);
  if (address.call != 0 && responder != nullptr) responder->unanswered[key_of(address)] = {address};
}

void ActorTable::remove_unanswered(ActorId actor, const CallKey& call) {
  if (Actor* const responder = find(actor)) responder->unanswered.erase(call);
}

std::vector<MailboxId> ActorTable::driven() const {
  std::vector<MailboxId> mailboxes;
  for (const auto& [id, actor] : actors_) {
    if (actor.has_driver) mailboxes.push_back(actor.mailbox);
  }
  return mailboxes;
}

ActorId ActorTable::blocker_of(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const {
  const auto slot = slots_.find(mailbox);
  if (slot == slots_.end() || slot->second.actor == 0) return 0;
  const Actor& actor = actors_.at(slot->second.actor);
  const CallKey key{caller, call, std::get<2>(actor.current)};
  const bool blocks = call == 0 || (actor.current == key && actor.unanswered.contains(key)) ||
                      mailboxes_.holds(mailbox, caller, call);
  return blocks ? slot->second.actor : 0;
}

}  // namespace roost::actor
