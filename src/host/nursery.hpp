#pragma once

#include <sys/types.h>

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "actor/host_protocol.hpp"
#include "host/beacon.hpp"
#include "host/channel.hpp"
#include "net/event_loop.hpp"
#include "net/handshake.hpp"

namespace roost::host {

// Starts procs from warm templates, notices their ends, and reaps them. The process must be a
// subreaper. Everything runs on the loop's thread.
class Nursery {
 public:
  // May be called twice for one proc: when its beacon tells, and when it is reaped.
  using OnEnd = std::function<void(const actor::ProcId&, const std::string& cause)>;

  Nursery(net::EventLoop& loop, net::Token token, net::Address agent, OnEnd on_end);

  void launch(const actor::ProcId& proc, const actor::Recipe& recipe);
  // Call once the proc has spoken, since it holds its beacon by then.
  void watch_beacon(const actor::ProcId& proc);
  void kill(const actor::ProcId& proc);
  // Call at each SIGCHLD.
  void reap();

 private:
  struct Template {
    actor::Recipe recipe;
    pid_t pid = 0;
    Channel channel;
    std::unique_ptr<net::Watch> watch;
    std::deque<actor::ProcId> queue;  // Only the first has been ordered.
    bool awaited = false;
    bool gone = false;  // Dead or killed, and not yet reaped.
  };

  struct Child {
    std::uint32_t beacon = 0;
    pid_t pid = 0;  // 0 until the template reports it.
    bool holds_beacon = false;
    bool doomed = false;
    std::jthread watcher;
  };

  Template& template_for(const actor::Recipe& recipe);
  void order_next(Template& parent);
  void await_report(Template& parent);
  void collect_reports(Template& parent);
  void start_watcher(const actor::ProcId& proc, Child& child);
  void on_reaped(pid_t pid, int wait_status);
  void finish(actor::ProcId proc, const std::string& cause);

  net::EventLoop& loop_;
  net::Token token_;
  net::Address agent_;
  OnEnd on_end_;
  Beacons beacons_;
  std::vector<std::uint32_t> free_beacons_;
  std::list<Template> templates_;  // The most recently used first.
  std::map<actor::ProcId, Child> children_;
  std::map<pid_t, actor::ProcId> by_pid_;
};

}  // namespace roost::host
