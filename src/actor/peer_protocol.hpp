#pragma once

// What procs say to each other. Only a Letter takes credit.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "actor/refs.hpp"

namespace roost::actor {

// The first message on a link, from the dialer.
struct Hello {
  ProcRef from;
};

enum class LetterKind : std::uint8_t {
  message,  // For an actor, which need not have started yet.
  post,     // For a port; dropped if that is closed.
  boot,     // For a proc: what to run before any actor.
  spawn,    // For a proc: start the actor `subject`, owned by the sender.
  stop,
};
constexpr LetterKind last_value(LetterKind /*unused*/) { return LetterKind::stop; }

struct Letter {
  MailboxId mailbox = 0;
  std::uint64_t sequence = 0;
  LetterKind kind = LetterKind::message;
  MailboxId subject = 0;
  std::uint64_t call = 0;   // 0 if no reply is wanted.
  std::uint32_t index = 0;  // The receiver's position among those addressed.
};

enum class Outcome : std::uint8_t {
  returned,
  raised,  // The actor lives on.
  failed,  // The actor is gone, and the body says why.
};
constexpr Outcome last_value(Outcome /*unused*/) { return Outcome::failed; }

struct Reply {
  std::uint64_t call = 0;
  std::uint32_t index = 0;
  Outcome outcome = Outcome::returned;
};

struct Credit {
  MailboxId mailbox = 0;
  std::uint64_t amount = 0;
};

// To a sender, who can forget its order and credit there. No Credit follows it.
struct Closed {
  MailboxId mailbox = 0;
};

// To the actor's owner.
struct ActorEnded {
  MailboxId actor = 0;
  std::optional<std::string> failure;
};

using PeerMessage = std::variant<Hello, Letter, Reply, Credit, Closed, ActorEnded>;

}  // namespace roost::actor
