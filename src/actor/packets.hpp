#pragma once

// The heads of frames between procs and host agents. Every proc has a link to its own agent, and
// agents have links to each other. Two procs of one host may also have a direct link.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "actor/messages.hpp"
#include "net/frame.hpp"
#include "net/protocol/flow.hpp"
#include "net/token.hpp"

namespace roost::actor {

struct Target {
  std::uint32_t rank = 0;
  std::uint32_t index = 0;  // Its position among those addressed.
  net::Position position;
};

// One message for some ranks of a mesh. Each agent on the way splits it among the next hops. The
// first message of a flow makes the two procs watch each other: each is told of the other's end.
struct Mail {
  struct Leg {
    net::Address host;
    std::vector<Target> targets;
  };

  ProcRef from;
  std::uint64_t mesh = 0;
  std::vector<Leg> legs;
  PeerMessage message;
};

enum class Outcome : std::uint8_t {
  returned,
  raised,  // The actor lives on.
  failed,  // The actor is gone, and the body says why.
  // Two kinds of failure that only a request to a host's agent has.
  host_lost,  // The agent that had been reached there is gone. Another may have its address by now.
  unauthorized,  // It has refused the job's token.
};
constexpr Outcome last_value(Outcome /*unused*/) { return Outcome::unauthorized; }

// The frame's body is the parts' bodies, end to end.
struct Replies {
  struct Part {
    std::uint32_t index = 0;
    Outcome outcome = Outcome::returned;
    std::uint64_t size = 0;
  };

  std::uint64_t call = 0;
  std::vector<Part> parts;
};

// A proc has ended. This arrives after all that the proc sent.
struct ProcDown {
  ProcId proc;
  std::string cause;
  bool requested = false;
  bool may_return = false;  // Mail from now on waits for a successor, or for another ProcDown.
};

// A message that wanted no reply has found nobody to take it.
struct Undeliverable {
  ActorId sender = 0;
  std::string name;
  std::string cause;
};

// For one proc, outside the order of its mail.
struct Notification {
  ProcRef to;
  std::variant<Replies, ProcDown, Undeliverable> event;
};

// How to start the template that forks a proc. Procs with equal specs share a template.
struct TemplateSpec {
  std::vector<std::string> command;      // An empty first word stands for the host's own program.
  std::vector<std::string> environment;  // NAME=VALUE
  std::string directory;                 // Empty for the agent's.
  bool adds_to_host_environment = false;
  bool operator==(const TemplateSpec&) const = default;
};

// The procs are leased to the sender: they are killed when it ends, unless they are detached.
struct SpawnProcs {
  std::uint64_t mesh = 0;
  std::vector<std::uint32_t> ranks;
  TemplateSpec spec;
  std::string name;
  bool restartable = false;
  std::optional<ProcRef> output;  // Who gets what they print. Otherwise they share the agent's.
  bool detached = false;
  bool despite_notice = false;  // For what the host's other procs need in order to leave.
};

// The end of these procs is no fault. Those left after the grace are killed.
struct StopProcs {
  std::uint64_t mesh = 0;
  std::uint32_t grace_ms = 0;
};

// Kills a restartable proc, or gives up on it. Only one that is restarting may return.
struct EndProc {
  ProcId proc;
  Exit exit;
};

// Asks for a direct link to another proc of the sender's host.
struct Connect {
  ProcId peer;
};

// The answer is the agent's version.
struct Ping {
  std::uint64_t call = 0;
  std::uint32_t index = 0;
};

// Tells the sender's own agent how to reach another.
struct Attach {
  net::Address host;
  net::Token token;
  std::uint32_t timeout_ms = 0;
  std::uint32_t silence_ms = 0;
  net::Address via;  // A tunnel to the host, if it takes one.
};

struct ShutDown {};

using Request = std::variant<SpawnProcs, StopProcs, EndProc, Connect, Ping, Attach, ShutDown>;

struct AgentRequest {
  ProcRef from;
  net::Address host;
  Request request;
};

// From a proc: to its agent once the agent can detect its death, and first on a direct link.
struct Ready {};

// From an agent to its procs. The frame's descriptor is the link.
struct Connected {
  ProcRef peer;
};

// From an agent to its procs.
struct HostDown {
  net::Address host;
  std::string cause;
  Outcome outcome = Outcome::failed;  // Of the requests to that host.
};

// Between agents: first from the dialer, and then back. An answer without a session refuses it.
struct Greeting {
  net::Address from;
  net::Address to;
  std::uint32_t silence_ms = 0;
  std::uint64_t session = 0;
  std::uint64_t your_session = 0;  // If it has had a link before.
  std::uint64_t received = 0;
};

// Between agents: the number of the next packet on this link. These four kinds have none.
struct Rewind {
  std::uint64_t next = 0;
};

struct Heartbeat {
  std::uint64_t received = 0;
  bool wants_answer = false;
};

// So that nobody waits for an agent that has ended to come back.
struct Goodbye {
  std::string cause;
};

using Packet = std::variant<Mail, Notification, AgentRequest, Ready, Connected, HostDown, Greeting,
                            Rewind, Heartbeat, Goodbye>;

// The body of a message to `output_mailbox`.
struct Output {
  std::uint64_t mesh = 0;
  std::string mesh_name;
  std::uint32_t rank = 0;
  bool is_error = false;
  std::vector<std::string> lines;
};

// The codec for these is large, so it is compiled once.
net::Frame frame_of(const Packet& packet, Bytes body = {});
Packet packet_of(const net::Frame& frame);
Bytes body_of(const Output& output);
Output output_of(const Bytes& body);

// The bodies of the parts. Throws if they do not fit.
std::vector<Bytes> split_body(const Replies& replies, const Bytes& body);

}  // namespace roost::actor
