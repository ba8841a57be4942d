// The lives of a host's procs. What the agent does with their mail is in agent_relay.cpp.

#include "host/agent.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.hpp"

namespace roost::host {
namespace {

using actor::Ending;
using actor::Fate;
using actor::ProcId;
using actor::ProcRef;

// Mail for a proc can overtake the order to start it, but not by this much.
constexpr Duration wait_for_unknown = std::chrono::seconds(30);
// A proc's socket mostly closes because the proc is ending.
constexpr Duration wait_for_exit = std::chrono::seconds(10);
constexpr Duration wait_for_receipts = std::chrono::milliseconds(20);

}  // namespace

Agent::Agent(net::EventLoop& loop, const AgentSetup& setup, std::function<void()> on_shut_down)
    : loop_(loop),
      on_shut_down_(std::move(on_shut_down)),
      worker_(setup.worker),
      peers_(loop, setup.token, setup.name,
             {[this](actor::Packet packet, Bytes body) {
                receive(std::move(packet), std::move(body), nullptr);
              },
              std::bind_front(&Agent::on_host_lost, this)}),
      spawner_(loop, setup.token, setup.worker ? setup.worker->program : "",
               [this](const ProcId& id, Spawner::Id child, const std::string& cause, bool crashed) {
                 const auto entry = procs_.find(id);
                 if (entry == procs_.end() || entry->second.child != child) return;
                 Proc& proc = entry->second;
                 if (crashed && proc.ending && !proc.killed) proc.ending = {Fate::failed, cause};
                 on_end(id, cause);
               }),
      output_(loop,
              [this](actor::Mail mail, Bytes body) {
                mail.from.host = peers_.own_name();
                route(std::move(mail), std::move(body));
              }),
      segments_(loop) {
  if (!worker_ || !worker_->once_ms) return;
  loop_.after(std::chrono::milliseconds(*worker_->once_ms), [this] {
    ends_when_idle_ = true;
    end_if_idle();
  });
}

void Agent::on_notice() {
  if (std::exchange(has_notice_, true)) return;
  for (const auto& [id, proc] : procs_) spawner_.terminate(proc.child);
  if (!worker_) return;
  loop_.after(std::chrono::milliseconds(worker_->grace_ms), on_shut_down_);
  ends_when_idle_ = true;
  end_if_idle();
}

void Agent::end_if_idle() {
  const auto is_wanted = [](const auto& entry) { return entry.second.owner.has_value(); };
  if (!ends_when_idle_ || std::ranges::any_of(procs_, is_wanted)) return;
  if (peers_.confirm_delivery()) {
    on_shut_down_();
  } else {
    // A host that never confirms is soon lost.
    loop_.after(wait_for_receipts, [this] { end_if_idle(); });
  }
}

void Agent::add_controller(const ProcId& id, Fd socket) {
  link_up(id, procs_[id], std::move(socket));
}

Agent::Proc* Agent::slot_of(const ProcId& id) {
  if (const auto known = procs_.find(id); known != procs_.end()) return &known->second;
  if (ended_.find(id) != nullptr) return nullptr;
  try {
    if (procs_.size() > LivenessLocks::count) {
      throw Error(Fault::limit, text("a host runs at most {} procs", LivenessLocks::count));
    }
    auto [ours, theirs] = net::socket_pair();
    Proc proc{.far_end = std::move(theirs)};
    link_up(id, proc, std::move(ours));
    loop_.after(wait_for_unknown, [this, id] {
      const auto still = procs_.find(id);
      if (still != procs_.end() && !still->second.owner) {
        on_end(id, "its process ended long ago, or was never started");
      }
    });
    return &procs_.emplace(id, std::move(proc)).first->second;
  } catch (const Error& error) {
    ended_.insert(id, {id, text("its process could not start: {}", error.what())});
    return nullptr;
  }
}

void Agent::link_up(const ProcId& id, Proc& proc, Fd socket) {
  const auto on_frame = [this, id](const net::LinkPtr&, net::Frame frame) {
    receive(actor::packet_of(frame), std::move(frame.body), &id);
  };
  const auto on_broken = [this, id](const net::LinkPtr& link, const Error&) {
    const auto broken = procs_.find(id);
    if (broken == procs_.end() || broken->second.link != link) return;
    if (const Spawner::Id child = broken->second.child; child != 0) {
      // The spawner will know the cause.
      loop_.after(wait_for_exit, [this, child] { spawner_.kill(child); });
    } else {
      on_end(id, "its process has ended");
    }
  };
  proc.link = net::Link::adopt(loop_, std::move(socket), {on_frame, on_broken});
}

void Agent::spawn(const actor::Order& order, const actor::SpawnProcs& request) {
  for (const std::uint32_t rank : request.ranks) {
    const ProcId id{request.mesh, rank};
    Proc* proc = slot_of(id);
    if (proc == nullptr || proc->child != 0) continue;
    proc->owner = order.from;
    proc->restartable = request.restartable;
    proc->detached = request.detached;
    proc->watchers.insert(order.from);
    if (worker_ && has_notice_ && !request.despite_notice) {
      end(id, {Fate::failed, "its process could not start: its host is shutting down"});
      continue;
    }
    ends_when_idle_ = worker_ && (worker_->once_ms || has_notice_);
    proc->child = spawner_.launch({id, order.host}, request.recipe, [this, id, request] {
      std::vector<Fd> descriptors;
      const auto waiting = procs_.find(id);
      if (waiting == procs_.end() || !waiting->second.far_end) {
        throw Error(Fault::aborted, "it was ended first");
      }
      descriptors.push_back(std::move(waiting->second.far_end));
      for (const bool is_error : {false, true}) {
        if (!request.output) break;
        descriptors.push_back(
            output_.open(*request.output, {id.mesh, request.name, id.rank, is_error}));
      }
      return descriptors;
    });
  }
}

void Agent::stop(const actor::StopProcs& request) {
  const Ending stopped{Fate::stopped, "its process was stopped"};
  for (auto entry = procs_.lower_bound({request.mesh, 0});
       entry != procs_.end() && entry->first.mesh == request.mesh; ++entry) {
    entry->second.ending = stopped;
    const auto grace = std::chrono::milliseconds(entry->second.child == 0 ? 0 : request.grace_ms);
    const Ending late{Fate::stopped,
                      text("its process was stopped, and killed after {} s", in_seconds(grace))};
    loop_.after(grace, [this, id = entry->first, ending = grace > Duration() ? late : stopped] {
      end(id, ending);
    });
  }
}

void Agent::end(const ProcId& id, const Ending& ending) {
  const auto found = procs_.find(id);
  if (found == procs_.end()) return;
  Proc& proc = found->second;
  if (ending.fate == Fate::recalled && (proc.child == 0 || proc.ending)) return;
  proc.ending = ending;
  if (proc.child == 0) {
    on_end(id, ending.cause);
  } else {
    proc.killed = true;
    spawner_.kill(proc.child);
  }
}

void Agent::on_end(const ProcId& id, const std::string& cause) {
  // What it sent and printed comes before the news of its end.
  if (const Proc& ended = procs_.at(id); ended.child != 0) net::LinkPtr(ended.link)->drain();
  const auto entry = procs_.extract(id);
  if (!entry) return;
  const Proc& proc = entry.mapped();
  proc.link->close();  // A child of the proc may keep the socket open.
  output_.flush(id);
  route(replies_.release(id.mesh));

  const auto& ending = proc.ending;
  actor::ProcDown down{id, ending ? ending->cause : cause, ending && ending->fate != Fate::failed,
                       proc.restartable && (!ending || ending->fate == Fate::recalled)};
  if (!down.may_return) {
    ended_.insert(id, down);
  } else if (Proc* successor = slot_of(id)) {
    successor->owner = proc.owner;
  } else {
    down.may_return = false;
  }
  for (const ProcId& partner : proc.partners) {
    if (const auto other = procs_.find(partner); other != procs_.end())
      other->second.partners.erase(id);
  }
  for (const ProcRef& watcher : proc.watchers) route({watcher, down});
  on_gone([&](const ProcRef& other) { return other.id == id; });
  end_if_idle();
}

// Ends the leases and output of procs anywhere that have ended.
void Agent::on_gone(const std::function<bool(const ProcRef&)>& is_gone) {
  output_.forget_controllers(is_gone);
  std::vector<ProcId> orphans;
  for (const auto& [id, proc] : procs_) {
    if (proc.owner && !proc.detached && is_gone(*proc.owner)) orphans.push_back(id);
  }
  for (const ProcId& id : orphans) {
    const Ending orphaned{Fate::failed, "its process was killed, because its owner's has ended"};
    // Later, so that a long chain of owners does not become a deep recursion.
    loop_.post([this, id, orphaned] { end(id, orphaned); });
  }
}

void Agent::on_host_lost(const actor::HostDown& down) {
  const auto is_there = [&](const ProcRef& proc) { return proc.host == down.host; };
  for (auto& [id, proc] : procs_) {
    std::erase_if(proc.watchers, is_there);
    proc.link->send(actor::frame_of(down));
  }
  on_gone(is_there);
}

}  // namespace roost::host
