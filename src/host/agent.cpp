#include "host/agent.hpp"

#include <utility>
#include <vector>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::host {
namespace {

// A question about a proc can overtake the order to start it, but not by this much.
constexpr Duration wait_for_unknown = std::chrono::seconds(30);

void tell(const net::LinkPtr& link, const actor::FromHost& message) {
  link->send({net::encode(message), {}});
}

}  // namespace

Agent::Agent(net::EventLoop& loop, const net::Token& token)
    : loop_(loop),
      listener_(
          loop, net::fresh_unix_address(), token,
          {.on_frame =
               [this](const net::LinkPtr& link, const net::Frame& frame) {
                 std::visit(
                     Overloaded{
                         [&](const actor::Register& request) { on_register(link, request); },
                         [&](const actor::SpawnProcs& request) { on_spawn(link, request); },
                         [&](const actor::StopProcs& request) { on_stop(request); },
                         [&](const actor::WatchProc& request) { on_watch(link, request.proc); }},
                     net::decode<actor::ToHost>(frame.head));
               },
           .on_broken =
               [this](const net::LinkPtr& link, const Error&) {
                 if (link->trusted()) on_link_gone(link);
               }}),
      nursery_(loop, token, listener_.address(), std::bind_front(&Agent::on_end, this)) {
  listener_.start();
}

void Agent::reap() {
  // A proc that was told to stop can exit before the order that announces it has been read here.
  std::vector<net::LinkPtr> links;
  for (const auto& [id, proc] : procs_) {
    if (proc.link) links.push_back(proc.link);
  }
  for (const net::LinkPtr& link : links) link->drain();
  nursery_.reap();
}

void Agent::on_register(const net::LinkPtr& link, const actor::Register& request) {
  if (ended_.find(request.proc) != nullptr) {
    throw Error(Fault::disconnected, "the proc was given up");
  }
  Proc& proc = procs_[request.proc];
  proc.address = request.address;
  proc.link = link;
  nursery_.watch_beacon(request.proc);
  for (const auto& watcher : proc.watchers) {
    tell(watcher, actor::ProcUp{request.proc, request.address});
  }
}

void Agent::on_spawn(const net::LinkPtr& link, const actor::SpawnProcs& request) {
  for (std::uint32_t index = 0; index < request.count; ++index) {
    const actor::ProcId id{request.mesh, request.first_rank + index};
    if (ended_.find(id) != nullptr || std::exchange(procs_[id].lease, link)) continue;
    nursery_.launch(id, request.recipe);
  }
}

void Agent::on_stop(const actor::StopProcs& request) {
  for (auto entry = procs_.lower_bound({request.mesh, 0});
       entry != procs_.end() && entry->first.mesh == request.mesh; ++entry) {
    entry->second.stopping = true;
    loop_.after(std::chrono::milliseconds(request.grace_ms),
                [this, id = entry->first] { nursery_.kill(id); });
  }
}

void Agent::on_watch(const net::LinkPtr& link, const actor::ProcId& id) {
  if (const auto* down = ended_.find(id)) {
    tell(link, *down);
    return;
  }
  const auto [entry, unknown] = procs_.try_emplace(id);
  Proc& proc = entry->second;
  proc.watchers.insert(link);
  if (proc.address) tell(link, actor::ProcUp{id, *proc.address});
  if (!unknown) return;
  loop_.after(wait_for_unknown, [this, id] {
    const auto still = procs_.find(id);
    if (still != procs_.end() && !still->second.lease && !still->second.link) {
      on_end(id, "its process ended long ago, or was never started");
    }
  });
}

void Agent::on_link_gone(const net::LinkPtr& link) {
  std::vector<actor::ProcId> ended;
  release(link);
  for (const auto& [id, proc] : procs_) {
    // For a child, the nursery knows more.
    if (proc.link == link && !proc.lease) ended.push_back(id);
  }
  for (const actor::ProcId& id : ended) on_end(id, "its process has ended");
}

void Agent::on_end(const actor::ProcId& id, const std::string& cause) {
  const auto entry = procs_.extract(id);
  if (!entry) return;
  const Proc& proc = entry.mapped();
  const actor::ProcDown down{id, proc.stopping ? "its process was stopped" : cause, proc.stopping};
  ended_.insert(id, down);
  for (const auto& watcher : proc.watchers) tell(watcher, down);
  if (proc.link) {
    // A child of the proc may keep the socket open.
    proc.link->close();
    release(proc.link);
  }
}

void Agent::release(const net::LinkPtr& link) {
  for (auto& [id, proc] : procs_) {
    proc.watchers.erase(link);
    if (proc.lease == link) nursery_.kill(id);
  }
}

}  // namespace roost::host
