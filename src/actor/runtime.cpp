#include "actor/runtime.hpp"

#include <algorithm>

#include "base/overloaded.hpp"
#include "base/random.hpp"

namespace roost::actor {
namespace {

// How long the procs of an owner that has ended get to finish their letters.
constexpr Duration orphan_grace = std::chrono::seconds(1);

}  // namespace

Runtime::Runtime(net::Token token, ProcRef self, std::function<void()> on_orphaned)
    : token_(std::move(token)),
      self_(std::move(self)),
      router_(loop_, token_, self_,
              {.on_message = std::bind_front(&Runtime::on_message, this),
               .on_down = std::bind_front(&Runtime::on_down, this),
               .on_host_lost = [this, on_orphaned = std::move(on_orphaned)](const auto& host) {
                 if (host != self_.host) return;
                 orphaned_ = true;
                 if (on_orphaned) on_orphaned();
               }}) {
  router_.start();
}

Runtime::~Runtime() { loop_.stop(); }

Runtime::CallPtr Runtime::spawn_procs(MailboxId owner, std::string name, const Destination& procs,
                                      const Recipe& recipe, const Bytes& boot) {
  {
    const std::scoped_lock lock(mutex_);
    supervision_.adopt(owner, std::move(name), procs);
  }
  const ProcMeshRef& mesh = procs.procs;
  for (std::uint32_t host = 0; host < mesh.hosts.size(); ++host) {
    router_.tell_host(mesh.hosts[host],
                      SpawnProcs{mesh.id, host * mesh.per_host, mesh.per_host, recipe});
  }
  return send(procs, {.kind = LetterKind::boot}, boot, true);
}

Runtime::CallPtr Runtime::spawn_actors(MailboxId owner, std::string name, const Destination& actors,
                                       const Bytes& body) {
  {
    const std::scoped_lock lock(mutex_);
    supervision_.adopt(owner, std::move(name), actors);
  }
  return send({actors.procs, actors.ranks, proc_mailbox},
              {.kind = LetterKind::spawn, .subject = actors.mailbox}, body, true);
}

Runtime::CallPtr Runtime::stop_procs(const Destination& procs, const Bytes& reason,
                                     Duration grace) {
  {
    const std::scoped_lock lock(mutex_);
    supervision_.release_procs(procs.procs.id);
  }
  const auto grace_ms =
      std::clamp<std::int64_t>(grace / std::chrono::milliseconds(1), 0, INT32_MAX);
  for (const net::Address& host : procs.procs.hosts) {
    router_.tell_host(host, StopProcs{procs.procs.id, static_cast<std::uint32_t>(grace_ms)});
  }
  // A proc does not reply to this, so its end is what answers the call.
  return send(procs, {.kind = LetterKind::stop}, reason, true);
}

Runtime::CallPtr Runtime::stop_actors(const Destination& actors, const Bytes& reason) {
  return send(actors, {.kind = LetterKind::stop}, reason, true);
}

bool Runtime::wait_for_credit(const Destination& to, Duration timeout) {
  const auto has_credit = [&](std::uint32_t rank) {
    const auto proc = outflows_.find({to.procs.id, rank});
    return proc == outflows_.end() || proc->second[to.mailbox].has_credit();
  };
  std::unique_lock lock(mutex_);
  return credit_changed_.wait_for(lock, timeout,
                                  [&] { return std::ranges::all_of(to.ranks, has_credit); });
}

Runtime::CallPtr Runtime::call(const Destination& to, const Bytes& body) {
  return send(to, {.kind = LetterKind::message}, body, true);
}

void Runtime::cast(const Destination& to, LetterKind kind, const Bytes& body) {
  send(to, {.kind = kind}, body, false);
}

Runtime::CallPtr Runtime::send(const Destination& to, Letter letter, const Bytes& body,
                               bool wants_reply) {
  net::check_frame_size(0, body.size());
  letter.mailbox = to.mailbox;
  CallPtr call;
  std::vector<std::uint64_t> sequences;
  {
    const std::scoped_lock lock(mutex_);
    if (wants_reply) {
      call = std::make_shared<Call>(to.ranks.size(), letter.kind == LetterKind::stop);
      letter.call = ++last_call_;
      calls_[letter.call] = {call, to.procs.id, to.ranks};
    }
    for (const std::uint32_t rank : to.ranks) {
      auto& outflow = outflows_[{to.procs.id, rank}][to.mailbox];
      sequences.push_back(outflow.send(net::credit_cost(body.size())));
    }
  }
  // Written outside the lock. If threads overtake each other, the receiver restores the order.
  for (letter.index = 0; letter.index < to.ranks.size(); ++letter.index) {
    letter.sequence = sequences[letter.index];
    router_.send(to.procs.at(to.ranks[letter.index]), letter, body);
  }
  return call;
}

MailboxId Runtime::open_port() {
  const std::scoped_lock lock(mutex_);
  return mailboxes_.try_emplace(random_id()).first->first;
}

void Runtime::close_port(MailboxId port) {
  const std::scoped_lock lock(mutex_);
  close_locked(port, {});
}

void Runtime::subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell) {
  const std::scoped_lock lock(mutex_);
  if (Mailbox* open = open_mailbox_locked(mailbox)) open->subscribe(doorbell);
}

std::optional<Delivery> Runtime::take(MailboxId mailbox) {
  const std::scoped_lock lock(mutex_);
  Mailbox* open = open_mailbox_locked(mailbox);
  auto taken = open != nullptr ? open->take() : std::nullopt;
  if (!taken) return std::nullopt;
  if (taken->credit > 0) router_.send(taken->delivery.from, Credit{mailbox, taken->credit});
  return std::move(taken->delivery);
}

std::optional<Failure> Runtime::take_failure(MailboxId mailbox) {
  const std::scoped_lock lock(mutex_);
  Mailbox* open = open_mailbox_locked(mailbox);
  return open != nullptr ? open->take_failure() : std::nullopt;
}

void Runtime::reply(const Delivery& to, Outcome outcome, Bytes body) {
  if (to.letter.call == 0) return;
  net::check_frame_size(0, body.size());
  router_.send(to.from, Reply{to.letter.call, to.letter.index, outcome}, std::move(body));
}

void Runtime::end_actor(MailboxId actor, const std::string& cause, bool failed) {
  std::vector<Destination> orphans;
  {
    const std::scoped_lock lock(mutex_);
    const std::string reason = failed ? cause : "it was stopped: " + cause;
    ended_.insert(actor, reason);
    close_locked(actor, reason);
    if (const auto owner = owners_.extract(actor)) {
      router_.send(owner.mapped(), ActorEnded{actor, failed ? std::optional(cause) : std::nullopt});
    }
    orphans = supervision_.release_owned_by(actor);
  }
  const Bytes reason = Bytes::copy_of("its owner has ended");
  for (const Destination& orphan : orphans) {
    if (orphan.mailbox == proc_mailbox) {
      stop_procs(orphan, reason, orphan_grace);
    } else {
      stop_actors(orphan, reason);
    }
  }
}

bool Runtime::has_ended(MailboxId actor) {
  const std::scoped_lock lock(mutex_);
  return ended_.find(actor) != nullptr;
}

// A third party's message can overtake the order to spawn, so a mailbox starts at its first use.
Mailbox* Runtime::open_mailbox_locked(MailboxId id) {
  return ended_.find(id) != nullptr ? nullptr : &mailboxes_[id];
}

void Runtime::close_locked(MailboxId id, const std::string& reason) {
  const auto mailbox = mailboxes_.extract(id);
  if (!mailbox) return;
  const auto [senders, letters] = mailbox.mapped().close();
  for (const Delivery& letter : letters) reply(letter, Outcome::failed, Bytes::copy_of(reason));
  for (const ProcRef& sender : senders) router_.send(sender, Closed{id});
}

void Runtime::on_message(const ProcRef& from, const PeerMessage& message, Bytes body) {
  const std::scoped_lock lock(mutex_);
  std::visit(
      Overloaded{
          [](const Hello&) {},
          [&](const Letter& letter) { on_letter_locked({from, letter, std::move(body)}); },
          [&](const Reply& answer) {
            const auto pending = calls_.find(answer.call);
            if (pending != calls_.end() &&
                pending->second.call->record(answer.index, {answer.outcome, std::move(body)})) {
              calls_.erase(pending);
            }
          },
          [&](const Credit& credit) {
            outflows_[from.id][credit.mailbox].refund(credit.amount);
            credit_changed_.notify_all();
          },
          [&](const Closed& closed) {
            outflows_[from.id].erase(closed.mailbox);
            credit_changed_.notify_all();
          },
          [&](const ActorEnded& ended) {
            if (auto failure = supervision_.actor_ended(from.id, ended.actor, ended.failure)) {
              mailboxes_[failure->owner].put_failure(*failure);
            }
          }},
      message);
}

void Runtime::on_letter_locked(Delivery delivery) {
  const Letter& letter = delivery.letter;
  const std::string* reason = ended_.find(letter.mailbox);
  if (reason != nullptr ||
      (letter.kind == LetterKind::post && !mailboxes_.contains(letter.mailbox))) {
    if (reason != nullptr) reply(delivery, Outcome::failed, Bytes::copy_of(*reason));
    router_.send(delivery.from, Closed{letter.mailbox});
    return;
  }
  if (letter.kind == LetterKind::spawn) owners_[letter.subject] = delivery.from;
  Mailbox& mailbox = mailboxes_[letter.mailbox];
  mailbox.put(std::move(delivery));
}

void Runtime::on_down(const ProcDown& down) {
  std::vector<MailboxId> orphans;
  {
    const std::scoped_lock lock(mutex_);
    // Owners first, so that one who wakes from a failed call finds the failure waiting.
    for (const Failure& failure : supervision_.proc_down(down)) {
      mailboxes_[failure.owner].put_failure(failure);
    }
    const Answer answer{Outcome::failed, Bytes::copy_of(down.cause)};
    std::erase_if(calls_, [&](const auto& entry) {
      const PendingCall& pending = entry.second;
      if (pending.proc_mesh != down.proc.mesh) return false;
      const auto rank = std::ranges::find(pending.ranks, down.proc.rank);
      return rank != pending.ranks.end() &&
             pending.call->record(static_cast<std::size_t>(rank - pending.ranks.begin()), answer);
    });
    outflows_.erase(down.proc);
    credit_changed_.notify_all();
    for (auto& [id, mailbox] : mailboxes_) mailbox.forget_sender(down.proc);
    for (const auto& [actor, owner] : owners_) {
      if (owner.id == down.proc) orphans.push_back(actor);
    }
  }
  for (const MailboxId actor : orphans) end_actor(actor, "its owner has ended", false);
}

}  // namespace roost::actor
