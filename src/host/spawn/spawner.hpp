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

#include "actor/packets.hpp"
#include "host/spawn/channel.hpp"
#include "host/spawn/liveness_locks.hpp"
#include "host/spawn/messages.hpp"
#include "net/event_loop.hpp"
#include "net/token.hpp"

namespace roost::host {

// Returns the cause to give for a proc whose process never ran.
std::string could_not_start(std::string_view why);

// Starts procs from warm templates, notices their ends, and reaps them. The process must be a
// subreaper. Everything runs on the loop's thread.
class Spawner {
 public:
  // Identifies one launch, since a proc's successor can start before the proc is reaped. It is
  // never 0.
  using Id = std::uint64_t;
  // It may be called twice for one launch: when the liveness lock shows the death, and when the
  // proc is reaped. It is never called from within launch() or kill().
  using OnEnd =
      std::function<void(const actor::ProcId&, Id, const std::string& cause, bool crashed)>;
  // Returns the descriptors to send with a Launch. It is called just before the proc is forked.
  using MakeDescriptors = std::function<std::vector<Fd>()>;

  Spawner(net::EventLoop& loop, net::Token token, std::string program, OnEnd on_end);

  Id launch(const actor::ProcRef& proc, actor::TemplateSpec spec, MakeDescriptors make_descriptors);
  // Call this once the proc has sent Ready, since it holds its liveness lock by then.
  void watch_liveness(Id id);
  void kill(Id id);
  // Sends SIGTERM to the proc alone, and not to its children.
  void terminate(Id id);
  // Call this at each SIGCHLD.
  void reap();

 private:
  struct Template {
    actor::TemplateSpec spec;
    pid_t pid = 0;
    Channel channel;
    std::unique_ptr<net::Watch> watch;
    std::deque<Id> queue;  // The procs to fork. Only the first has been ordered.
    bool awaited = false;
    bool is_warm = false;  // It has forked before, so its imports are done.
    int checks_unanswered = 0;
    bool gone = false;  // It is dead or killed, and not yet reaped.
  };

  struct Child {
    actor::ProcRef proc;
    MakeDescriptors make_descriptors;
    std::uint32_t lock_index = 0;
    pid_t pid = 0;  // It is 0 until the template reports it.
    bool holds_lock = false;
    bool kill_requested = false;
    std::jthread watcher;
  };

  Template& template_for(const actor::TemplateSpec& spec);
  void order_next(Template& parent);
  void await_report(Template& parent);
  void collect_reports(Template& parent);
  void check_templates();
  void check_soon();
  void start_watcher(Id id, Child& child);
  void on_reaped(pid_t pid, int wait_status);
  void report_later(const actor::ProcId& proc, Id id, std::string cause, bool crashed = false);
  void finish(Id id, const std::string& cause, bool crashed = false);

  net::EventLoop& loop_;
  net::Token token_;
  std::string program_;
  OnEnd on_end_;
  LivenessLocks liveness_locks_;
  std::vector<std::uint32_t> free_locks_;
  std::list<Template> templates_;  // The most recently used one is first.
  std::map<Id, Child> children_;
  std::map<pid_t, Id> by_pid_;
  Id last_id_ = 0;
  bool check_posted_ = false;
};

}  // namespace roost::host
