#pragma once

// What procs say to each other. Each hears another's messages in the order in which they were sent,
// whichever way they came. Only a Letter takes credit.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "actor/refs.hpp"

namespace roost::actor {

enum class LetterKind : std::uint8_t {
  message,  // For an actor, which need not have started yet.
  post,     // For a port.
  boot,     // For a proc: what to run before any actor.
  spawn,    // For a proc: start an actor on the mailbox `subject`, owned by the sender.
  task,     // For a proc: something to run outside any actor.
  stop,
};
constexpr LetterKind last_value(LetterKind /*unused*/) { return LetterKind::stop; }

struct Letter {
  LetterKind kind = LetterKind::message;
  std::string name;    // Of the endpoint, or of the actor to spawn.
  std::string extent;  // Of the slice that is addressed, as an encoded mesh::Region.
  ActorId sender = 0;  // Hears of it if a letter that wants no reply is lost. 0 for nobody.
  MailboxId mailbox = 0;
  MailboxId subject = 0;
  bool restartable = false;       // The spawned actor's mailbox outlives its failures.
  std::uint32_t first_index = 0;  // In `extent`, for a letter to just one of its ranks.
  std::uint64_t call = 0;         // 0 if no reply is wanted.
  bool merge = false;             // The replies of one host's ranks travel together.
  bool detached = false;          // The spawned actor outlives its owner.
};

struct Credit {
  MailboxId mailbox = 0;
  std::uint64_t amount = 0;
  bool closed = false;  // The sender can forget its account there.
};

enum class Fate : std::uint8_t {
  stopped,
  failed,
  recalled,  // To start again with the rest of its mesh.
};
constexpr Fate last_value(Fate /*unused*/) { return Fate::recalled; }

struct Ending {
  Fate fate = Fate::stopped;
  std::string cause;
};

// From an actor's owner. It overtakes the letters in the mailbox. Unless the actor is only
// recalled, the mailbox closes.
struct EndActor {
  MailboxId actor = 0;
  Ending ending;
};

// To an actor's owner, once for each time that it was spawned.
struct ActorEnded {
  MailboxId actor = 0;
  Ending ending;
  bool for_good = false;  // Its mailbox has closed.
};

// From a proc that has been handed the answering of a call: to the caller, who must know whose
// death to mind, and to the proc that owed the answer before.
struct Takeover {
  ProcId caller;
  std::uint64_t call = 0;
  std::uint32_t index = 0;
  ActorId debtor = 0;
};

// Goes from a waiting actor to the one that it waits for. If it comes back, they wait in a circle.
struct Probe {
  std::uint64_t id = 0;
  ActorId origin = 0;
  bool from_credit_wait = false;
  std::vector<std::string> path;
  MailboxId mailbox = 0;
  std::uint64_t call = 0;  // 0 if the sender waits for credit.
};

using PeerMessage = std::variant<Letter, Credit, EndActor, ActorEnded, Takeover, Probe>;

}  // namespace roost::actor
