#pragma once

#include <functional>

#include <map>
#include <optional>
#include <string>

#include "actor/packets.hpp"
#include "net/event_loop.hpp"

namespace roost::host {

// Reads what procs print, and sends it to their controllers in whole lines. Without credit it stops
// reading, so a proc that prints too fast blocks as it would on any pipe. Only the loop's thread
// may use it.
class OutputRelay {
 public:
  // It has to fill in the sender's host.
  using Send = std::function<void(actor::Mail, Bytes)>;

  OutputRelay(net::EventLoop& loop, Send send) : loop_(loop), send_(std::move(send)) {}

  // Returns the writing end of a new pipe. `label` names the source, and has no lines.
  Fd open(const actor::ProcRef& controller, actor::Output label);
  // Sends all that the proc has printed. Call it when the proc has ended.
  void flush(const actor::ProcId& proc);
  void refund(const actor::ProcId& controller, const actor::Credit& credit);
  void forget_controllers(const std::function<bool(const actor::ProcRef&)>& is_gone);

 private:
  struct Sink {
    actor::ProcRef controller;
    // The rank in `agent_mesh` under which this agent sends to the controller.
    std::uint32_t sender = 0;
    net::Position next;
    net::SendCredit spending;
  };

  struct Pipe {
    actor::ProcId controller;
    actor::Output label;
    Fd end;
    std::optional<net::Watch> watch;
    std::string unfinished;
    std::uint64_t lines_sent = 0;
    bool awaited = false;
    bool timed = false;
  };

  using Id = std::uint64_t;

  void await(Id id);
  // Returns false once there is nothing more to read. At the end of the file it closes the pipe.
  bool read_some(Id id);
  void send_lines(Pipe& pipe, bool also_unfinished);

  net::EventLoop& loop_;
  Send send_;
  std::map<actor::ProcId, Sink> sinks_;
  std::map<Id, Pipe> pipes_;
  Id last_id_ = 0;
};

}  // namespace roost::host
