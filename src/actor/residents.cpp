#include "actor/residents.hpp"

#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

// A third party's letter can overtake the order to spawn, and an owner may be backing off.
constexpr Duration wait_for_spawn = std::chrono::minutes(2);
// For an actor to notice that its owner wants it gone.
constexpr Duration wait_for_notice = std::chrono::seconds(1);
// Failures are bounded by the ranks that an actor owns, but bounces are not.
constexpr std::size_t max_bounces = 1024;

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

Residents::CallKey key_of(const ReplyAddress& address) {
  return {address.caller.id, address.call, address.index};
}

std::string describe(const Ending& ending) {
  return ending.fate == Fate::stopped ? "it was stopped: " + ending.cause : ending.cause;
}

}  // namespace

Residents::Residents(Router& router, bool awaits_boot, Hooks hooks)
    : router_(router), awaits_boot_(awaits_boot), hooks_(std::move(hooks)) {
  addresses_[proc_mailbox] = {.claimed = true, .actor = root_actor};
  actors_[root_actor] = {.mailbox = proc_mailbox, .name = "root"};
}

void Residents::receive(Delivery delivery) {
  const MailboxId mailbox = delivery.letter.mailbox;
  const bool port_is_closed =
      delivery.letter.kind == LetterKind::post && !addresses_.contains(mailbox);
  Address* address = port_is_closed ? nullptr : find_or_open(mailbox);
  if (address == nullptr) {
    refuse(delivery, port_is_closed ? "the port's receiver is gone" : *closed_.find(mailbox));
    router_.send(delivery.from.caller, Credit{.mailbox = mailbox, .closed = true});
    return;
  }
  if (delivery.letter.kind == LetterKind::boot) awaits_boot_ = false;
  if (delivery.letter.kind == LetterKind::spawn) admit(delivery);
  address->mailbox.put(std::move(delivery));
}

Residents::Address* Residents::find_or_open(MailboxId mailbox) {
  if (const auto open = addresses_.find(mailbox); open != addresses_.end()) return &open->second;
  if (closed_.find(mailbox) != nullptr) return nullptr;
  hooks_.after(wait_for_spawn, [this, mailbox] {
    const auto open = addresses_.find(mailbox);
    if (open == addresses_.end() || open->second.claimed) return;
    // Not for good, in case the owner is only slow.
    close(mailbox, "it ended long ago or with an earlier process, or was never started");
  });
  return &addresses_[mailbox];
}

// The actor exists from here on, so that no later message can miss it.
void Residents::admit(Delivery& order) {
  const ActorId id = random_id();
  const Letter& letter = order.letter;
  Address* address = find_or_open(letter.subject);
  if (address == nullptr || address->actor != 0) {
    refuse(order, address == nullptr ? *closed_.find(letter.subject) : "it was started twice");
    order.from = {.caller = order.from.caller, .debtor = id};  // An id that has ended.
    return;
  }
  address->claimed = true;
  address->actor = id;
  address->owner = order.from.caller;
  address->restartable = letter.restartable;
  address->detached = letter.detached;
  Actor& actor = actors_[id];
  actor.mailbox = letter.subject;
  actor.name = text("{}[{}]", letter.name, order.index());
  owe(id, order.from);
  actor.current = key_of(order.from);
}

void Residents::receive(const EndActor& order) {
  Address* address = find_or_open(order.actor);
  if (address == nullptr) return;
  const bool for_good = order.ending.fate != Fate::recalled;
  if (for_good) address->restartable = false;
  if (address->actor != 0) {
    request_end(address->actor, order.ending, wait_for_notice);
  } else if (for_good) {
    closed_.insert(order.actor, describe(order.ending));
    close(order.actor, describe(order.ending));
  }
}

void Residents::alert(ActorId actor, Alert alert) {
  const auto found = actors_.find(actor);
  if (found == actors_.end()) return;
  std::deque<Alert>& alerts = found->second.alerts;
  if (std::holds_alternative<Bounce>(alert) && alerts.size() >= max_bounces) return;
  alerts.push_back(std::move(alert));
  addresses_.at(found->second.mailbox).mailbox.subscribers().ring();
}

void Residents::proc_down(const ProcId& proc) {
  std::vector<MailboxId> orphans;
  for (auto& [id, address] : addresses_) {
    address.mailbox.forget_sender(proc);
    if (address.owner && address.owner->id == proc) {
      address.owner.reset();
      if (!address.detached) orphans.push_back(id);
    }
  }
  for (const MailboxId orphan : orphans) {
    receive(EndActor{orphan, {Fate::stopped, "its owner has ended"}});
  }
}

MailboxId Residents::open_port() {
  const MailboxId port = random_id();
  open_port(port);
  return port;
}

void Residents::close(MailboxId mailbox, const std::string& reason) {
  auto address = addresses_.extract(mailbox);
  if (!address) return;
  const auto [senders, letters] = address.mapped().mailbox.close();
  for (const Delivery& delivery : letters) {
    // A port that was open has accepted its letters, and its receiver chose to drop them.
    if (delivery.letter.kind != LetterKind::post) refuse(delivery, reason);
  }
  for (const ProcRef& sender : senders) {
    router_.send(sender, Credit{.mailbox = mailbox, .closed = true});
  }
}

void Residents::subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell) {
  const auto address = addresses_.find(mailbox);
  if (address != addresses_.end()) address->second.mailbox.subscribers().add(doorbell);
}

std::optional<Delivery> Residents::take(MailboxId mailbox) {
  const auto address = addresses_.find(mailbox);
  auto taken = address == addresses_.end() ? std::nullopt : address->second.mailbox.take();
  if (!taken) return std::nullopt;
  if (taken->credit > 0) router_.send(taken->delivery.from.caller, Credit{mailbox, taken->credit});
  return std::move(taken->delivery);
}

std::optional<Delivery> Residents::take_letter(ActorId actor) {
  const auto found = actors_.find(actor);
  if (found == actors_.end()) return std::nullopt;
  Actor& taker = found->second;
  taker.current = {};
  if (taker.ending || !taker.alerts.empty() || (actor == root_actor && awaits_boot_)) {
    return std::nullopt;
  }
  auto delivery = take(taker.mailbox);
  if (!delivery || actor == root_actor) return delivery;
  owe(actor, delivery->from);
  taker.current = key_of(delivery->from);
  if (delivery->letter.kind != LetterKind::stop) return delivery;
  // Its end answers the letter, and is for good even if its cleanup fails.
  addresses_.at(taker.mailbox).restartable = false;
  taker.ending = {Fate::stopped, std::string(delivery->body.chars())};
  return std::nullopt;
}

void Residents::owe(ActorId actor, ReplyAddress& debt) {
  debt.debtor = actor;
  const auto found = actors_.find(actor);
  if (debt.call != 0 && found != actors_.end()) found->second.debts[key_of(debt)] = {debt};
}

void Residents::lend(const ReplyAddress& debt) {
  const auto actor = actors_.find(debt.debtor);
  if (actor == actors_.end()) return;
  const auto owed = actor->second.debts.find(key_of(debt));
  if (owed != actor->second.debts.end()) owed->second.lent = true;
}

std::optional<Alert> Residents::take_alert(ActorId actor) {
  const auto found = actors_.find(actor);
  if (found == actors_.end()) return Ending{Fate::stopped, "it has ended"};
  Actor& taker = found->second;
  if (taker.ending) return *taker.ending;
  if (taker.alerts.empty()) return std::nullopt;
  Alert alert = std::move(taker.alerts.front());
  taker.alerts.pop_front();
  return alert;
}

bool Residents::has_alert(ActorId actor) const {
  const auto found = actors_.find(actor);
  return found == actors_.end() || found->second.ending || !found->second.alerts.empty();
}

void Residents::reply(const ReplyAddress& to, Outcome outcome, Bytes body) {
  if (to.call == 0) return;
  forgive(to.debtor, key_of(to));
  Replies replies{to.call, {{to.index, outcome, body.size()}}};
  router_.notify({to.caller, std::move(replies)}, std::move(body), to.merge);
}

void Residents::forgive(ActorId actor, const CallKey& call) {
  const auto found = actors_.find(actor);
  if (found != actors_.end()) found->second.debts.erase(call);
}

void Residents::refuse(const Delivery& delivery, const std::string& reason) {
  const Letter& letter = delivery.letter;
  reply(delivery.from, Outcome::failed, Bytes::copy_of(reason));
  if (letter.call == 0 && letter.sender != 0) {
    router_.notify({delivery.from.caller, Bounce{letter.sender, letter.name, reason}});
  }
}

void Residents::request_end(ActorId actor, Ending ending, Duration patience) {
  const auto found = actors_.find(actor);
  if (found == actors_.end() || actor == root_actor) return;
  Actor& ended = found->second;
  if (ended.ending && ending.fate != Fate::failed) return;
  ended.ending = std::move(ending);
  addresses_.at(ended.mailbox).mailbox.subscribers().ring();
  hooks_.after(patience, [this, actor, deadline = ++ended.deadlines] {
    const auto late = actors_.find(actor);
    if (late != actors_.end() && late->second.deadlines == deadline) {
      end(actor, late->second.ending.value());
    }
  });
}

void Residents::end(ActorId actor, Ending ending) {
  if (actor == root_actor) return;
  const auto ended = actors_.extract(actor);
  if (!ended) return;
  const MailboxId mailbox = ended.mapped().mailbox;
  Address& address = addresses_.at(mailbox);
  address.actor = 0;
  address.mailbox.subscribers().ring();
  shorten(ending.cause);
  const bool for_good = !address.restartable || ending.fate == Fate::stopped;
  if (address.owner) router_.send(*address.owner, ActorEnded{mailbox, ending, for_good});
  const std::string reason = describe(ending);
  for (const auto& [key, debt] : ended.mapped().debts) {
    if (debt.lent && ending.fate == Fate::stopped) continue;
    reply(debt.address, Outcome::failed, Bytes::copy_of(reason));
  }
  if (for_good) {
    closed_.insert(mailbox, reason);
    close(mailbox, reason);
  }
  hooks_.on_ended(actor);
}

ActorId Residents::holder_of(MailboxId mailbox, const ProcId& caller, std::uint64_t call) const {
  const auto address = addresses_.find(mailbox);
  if (address == addresses_.end() || address->second.actor == 0) return 0;
  const Actor& actor = actors_.at(address->second.actor);
  const CallKey key{caller, call, std::get<2>(actor.current)};
  const bool holds = call == 0 || (actor.current == key && actor.debts.contains(key)) ||
                     address->second.mailbox.holds(caller, call);
  return holds ? address->second.actor : 0;
}

}  // namespace roost::actor
