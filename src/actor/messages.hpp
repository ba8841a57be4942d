#pragma once

// The messages between procs. Each proc receives another's messages in the order in which they were
// sent, whichever way they came. Only an Envelope takes credit.

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "actor/refs.hpp"

namespace roost::actor {

enum class MessageKind : std::uint8_t {
  endpoint,  // For an actor, which need not have started yet.
  port,      // For a port.
  boot,      // For a proc: what to run before any actor.
  spawn,     // For a proc: start an actor on the mailbox `subject`, owned by the sender.
  task,      // For a proc: something to run outside any actor.
  stop,
};
constexpr MessageKind last_value(MessageKind /*unused*/) { return MessageKind::stop; }

// The header of a message to a mailbox. The message's body travels beside it.
struct Envelope {
  MessageKind kind = MessageKind::endpoint;
  std::string name;    // Of the endpoint, or of the actor to spawn.
  std::string extent;  // Of the slice that is addressed, as an encoded mesh::Region.
  ActorId sender = 0;  // Is alerted if a message that wants no reply is lost. 0 for nobody.
  MailboxId mailbox = 0;
  MailboxId subject = 0;
  bool restartable = false;       // The spawned actor's mailbox outlives its failures.
  std::uint32_t first_index = 0;  // In `extent`, for a message to just one of its ranks.
  std::uint64_t call = 0;         // 0 if no reply is wanted.
  bool merge = false;             // The replies of one host's ranks travel together.
  bool detached = false;          // The spawned actor outlives its owner.
};

// Where one rank's answer to a call goes. Any proc can answer to it.
struct ReplyAddress {
  ProcRef caller;
  std::uint64_t call = 0;  // 0 if no reply is wanted.
  std::uint32_t index = 0;
  bool merge = false;
  ActorId responder = 0;  // The actor whose end fails the call if it has not been answered.
};

struct Credit {
  MailboxId mailbox = 0;
  std::uint64_t amount = 0;
  bool closed = false;  // The sender can forget what it has spent there.
};

enum class ExitKind : std::uint8_t {
  stopped,
  failed,
  restarting,  // It is to start again with the rest of its mesh.
};
constexpr ExitKind last_value(ExitKind /*unused*/) { return ExitKind::restarting; }

// Why an actor or a proc ends.
struct Exit {
  ExitKind kind = ExitKind::stopped;
  std::string cause;
};

// From an actor's owner. It overtakes the messages in the mailbox. Unless the actor is only
// restarting, the mailbox closes.
struct EndActor {
  MailboxId actor = 0;
  Exit exit;
};

// To an actor's owner, once for each time that it was spawned.
struct ActorEnded {
  MailboxId actor = 0;
  Exit exit;
  bool is_final = false;  // Its mailbox has closed.
};

// From a proc that has received a call's reply address. It goes to the caller, which must know
// whose death fails the call, and to the proc that owed the reply before.
struct Handover {
  ProcId caller;
  std::uint64_t call = 0;
  std::uint32_t index = 0;
  ActorId responder = 0;
};

// Goes from a waiting actor to the one that it waits for. If it comes back, they wait in a cycle.
struct Probe {
  std::uint64_t id = 0;
  ActorId origin = 0;
  bool from_credit_wait = false;
  std::vector<std::string> path;
  MailboxId mailbox = 0;
  std::uint64_t call = 0;  // 0 if the sender waits for credit.
};

using PeerMessage = std::variant<Envelope, Credit, EndActor, ActorEnded, Handover, Probe>;

}  // namespace roost::actor
