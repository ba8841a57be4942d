#include "host/agent.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/overloaded.hpp"
#include "base/text.hpp"

namespace roost::host {
namespace {

using actor::Exit;
using actor::ExitKind;
using actor::ProcId;
using actor::ProcRef;

// A proc's socket mostly closes because the proc is exiting. If it is not, it is killed after this.
constexpr Duration wait_for_exit = std::chrono::seconds(10);
constexpr Duration wait_for_acks = std::chrono::milliseconds(20);

}  // namespace

Agent::Agent(net::EventLoop& loop, const AgentSetup& setup, std::function<void()> on_shut_down)
    : loop_(loop),
      on_shut_down_(std::move(on_shut_down)),
      worker_(setup.worker),
      procs_(loop, proc_handlers()),
      spawner_(loop, setup.token, setup.worker ? setup.worker->program : "",
               std::bind_front(&Agent::on_exit, this)),
      hosts_(loop, setup.token, setup.name,
             {std::bind_front(&Relay::receive_from_host, &relay_),
              std::bind_front(&Agent::on_host_lost, this)}),
      relay_(loop, procs_, hosts_, relay_handlers()),
      output_(loop, [this](actor::Mail mail, Bytes body) {
        mail.from.host = hosts_.own_name();
        relay_.route(std::move(mail), std::move(body));
      }) {
  if (!worker_ || !worker_->once_ms) return;
  loop_.after(std::chrono::milliseconds(*worker_->once_ms), [this] {
    ends_when_idle_ = true;
    shut_down_if_idle();
  });
}

ProcTable::Handlers Agent::proc_handlers() {
  const auto on_packet = [this](const ProcId& from, actor::Packet packet, Bytes body) {
    if (!std::holds_alternative<actor::Ready>(packet)) {
      relay_.receive_from_proc(from, std::move(packet), std::move(body));
    } else if (const Proc* proc = procs_.find(from)) {
      spawner_.watch_liveness(proc->child);
    }
  };
  const auto on_link_broken = [this](const ProcId& id, const Proc& proc) {
    if (proc.child == 0) {
      announce_end(id, "its process has ended");
    } else {  // The spawner will report the exit, and knows its cause.
      loop_.after(wait_for_exit, [this, child = proc.child] { spawner_.kill(child); });
    }
  };
  const auto on_never_spawned = [this](const ProcId& id) {
    announce_end(id, "its process ended long ago, or was never started");
  };
  return {on_packet, on_link_broken, on_never_spawned};
}

Relay::Handlers Agent::relay_handlers() {
  return {.on_order = std::bind_front(&Agent::on_order, this),
          .on_credit = std::bind_front(&OutputRelay::refund, &output_),
          .on_proc_down = [this](const ProcId& id) {
            end_leases([&](const ProcRef& proc) { return proc.id == id; });
          }};
}

void Agent::on_order(const actor::AgentRequest& order) {
  const auto answer_ping = [&](const actor::Ping& ping) {
    const Bytes versions = Bytes::copy_of(worker_ ? worker_->versions : "");
    const actor::Replies reply{ping.call, {{.index = ping.index, .size = versions.size()}}};
    relay_.route({order.from, reply}, versions);
  };
  std::visit(
      Overloaded{[&](const actor::SpawnProcs& request) { spawn(order, request); },
                 [&](const actor::StopProcs& request) { stop(request); },
                 [&](const actor::EndProc& request) { end(request.proc, request.exit); },
                 [&](const actor::Connect& request) { procs_.connect(order.from, request.peer); },
                 [&](const actor::Attach& request) { hosts_.attach(request); },
                 [&](const actor::ShutDown&) { on_shut_down_(); }, answer_ping},
      order.request);
}

void Agent::spawn(const actor::AgentRequest& order, const actor::SpawnProcs& request) {
  for (const std::uint32_t rank : request.ranks) {
    const ProcId id{request.mesh, rank};
    Proc* proc = procs_.find_or_add(id);
    if (proc == nullptr || proc->child != 0) continue;
    proc->owner = order.from;
    proc->restartable = request.restartable;
    proc->detached = request.detached;
    proc->watchers.insert(order.from);
    if (worker_ && has_notice_ && !request.despite_notice) {
      end(id, {ExitKind::failed, could_not_start("its host is shutting down")});
      continue;
    }
    ends_when_idle_ = worker_ && (worker_->once_ms || has_notice_);
    proc->child = spawner_.launch({id, order.host}, request.spec,
                                  std::bind_front(&Agent::descriptors_for, this, id, request));
  }
}

std::vector<Fd> Agent::descriptors_for(const ProcId& id, const actor::SpawnProcs& request) {
  Proc* proc = procs_.find(id);
  if (proc == nullptr || !proc->far_end) throw Error(Fault::aborted, "it was ended first");
  std::vector<Fd> descriptors;
  descriptors.push_back(std::move(proc->far_end));
  if (!request.output) return descriptors;
  for (const bool is_error : {false, true}) {
    descriptors.push_back(
        output_.open(*request.output, {id.mesh, request.name, id.rank, is_error}));
  }
  return descriptors;
}

void Agent::stop(const actor::StopProcs& request) {
  const Exit stopped{ExitKind::stopped, "its process was stopped"};
  for (auto entry = procs_.all().lower_bound({request.mesh, 0});
       entry != procs_.all().end() && entry->first.mesh == request.mesh; ++entry) {
    entry->second.exit = stopped;
    const auto grace = std::chrono::milliseconds(entry->second.child == 0 ? 0 : request.grace_ms);
    const Exit late{ExitKind::stopped,
                    text("its process was stopped, and killed after {} s", in_seconds(grace))};
    loop_.after(grace, [this, id = entry->first, exit = grace > Duration() ? late : stopped] {
      end(id, exit);
    });
  }
}

void Agent::end(const ProcId& id, const Exit& exit) {
  Proc* proc = procs_.find(id);
  if (proc == nullptr || (exit.kind == ExitKind::restarting && (proc->child == 0 || proc->exit))) {
    return;
  }
  proc->exit = exit;
  if (proc->child == 0) {
    announce_end(id, exit.cause);
  } else {
    proc->killed = true;
    spawner_.kill(proc->child);
  }
}

void Agent::on_exit(const ProcId& id, Spawner::Id child, const std::string& cause, bool crashed) {
  Proc* proc = procs_.find(id);
  if (proc == nullptr || proc->child != child) return;
  // A crash is a failure even if the proc had been asked to stop.
  if (crashed && proc->exit && !proc->killed) proc->exit = {ExitKind::failed, cause};
  announce_end(id, cause);
}

void Agent::announce_end(const ProcId& id, const std::string& cause) {
  // All that the proc sent and printed must arrive before the news of its end.
  const std::optional<Proc> proc = procs_.remove(id);
  if (!proc) return;
  output_.flush(id);
  relay_.flush_replies(id.mesh);

  const auto& exit = proc->exit;
  actor::ProcDown down{id, exit ? exit->cause : cause, exit && exit->kind != ExitKind::failed,
                       proc->restartable && (!exit || exit->kind == ExitKind::restarting)};
  if (!down.may_return) {
    procs_.record_final_end(down);
  } else if (Proc* successor = procs_.find_or_add(id)) {
    successor->owner = proc->owner;
  } else {
    down.may_return = false;
  }
  for (const ProcRef& watcher : proc->watchers) relay_.route({watcher, down});
  end_leases([&](const ProcRef& other) { return other.id == id; });
  shut_down_if_idle();
}

void Agent::on_host_lost(const actor::HostDown& down) {
  const auto is_there = [&](const ProcRef& proc) { return proc.host == down.host; };
  for (auto& [id, proc] : procs_.all()) {
    std::erase_if(proc.watchers, is_there);
    proc.link->send(actor::frame_of(down));
  }
  end_leases(is_there);
}

// Kills the procs whose owners are gone, and stops sending output to controllers that are.
void Agent::end_leases(const IsGone& is_gone) {
  output_.forget_controllers(is_gone);
  for (const auto& [id, proc] : procs_.all()) {
    if (!proc.owner || proc.detached || !is_gone(*proc.owner)) continue;
    // This is posted, so that a long chain of owners does not become a deep recursion.
    loop_.post([this, orphan = id] {
      end(orphan, {ExitKind::failed, "its process was killed, because its owner's has ended"});
    });
  }
}

void Agent::on_notice() {
  if (std::exchange(has_notice_, true)) return;
  for (const auto& [id, proc] : procs_.all()) spawner_.terminate(proc.child);
  if (!worker_) return;
  loop_.after(std::chrono::milliseconds(worker_->grace_ms), on_shut_down_);
  ends_when_idle_ = true;
  shut_down_if_idle();
}

void Agent::shut_down_if_idle() {
  const auto is_wanted = [](const auto& entry) { return entry.second.owner.has_value(); };
  if (!ends_when_idle_ || std::ranges::any_of(procs_.all(), is_wanted)) return;
  if (hosts_.confirm_delivery()) {
    on_shut_down_();
  } else {  // This wait is bounded, since a host that never confirms is soon lost.
    loop_.after(wait_for_acks, [this] { shut_down_if_idle(); });
  }
}

}  // namespace roost::host
