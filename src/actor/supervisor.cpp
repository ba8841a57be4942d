#include "actor/supervisor.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/overloaded.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

// How long the procs of an owner that has ended get to finish.
constexpr Duration orphan_grace = std::chrono::seconds(1);
constexpr std::size_t max_name_size = 1024;
constexpr const char* owner_has_ended = "its owner has ended";

Destination only(const Destination& members, std::uint32_t index) {
  return Destination::of(members.procs.at(members.ranks.at(index)), members.mailbox);
}

}  // namespace

CallPtr Supervisor::spawn(MeshSpec mesh) {
  net::check_frame_size(0, mesh.body.size());
  if (mesh.name.size() > max_name_size) {
    throw Error(Fault::invalid_argument, text("a mesh's name has at most {} bytes", max_name_size));
  }
  if (!actors_.lives(mesh.owner)) {
    throw Error(Fault::failed, "an actor that has ended cannot spawn");
  }
  const auto spec = std::make_shared<MeshSpec>(std::move(mesh));
  state_.adopt(spec);
  CallPtr call = start(*spec, std::nullopt);
  spec->body = spec->restart ? spec->body.without_file() : Bytes();
  return call;
}

CallPtr Supervisor::start(const MeshSpec& mesh, std::optional<std::uint32_t> index) {
  const Destination& members = mesh.members;
  Destination procs = index ? only(members, *index) : members;
  procs.mailbox = proc_mailbox;
  for (std::size_t i = 0; mesh.of_procs() && i < procs.ranks.size();) {
    const std::uint32_t first = procs.ranks[i];
    const bool shared = mesh.templates.size() == 1;
    SpawnProcs order{mesh.id(),
                     {},
                     mesh.templates.at(shared ? 0 : first),
                     mesh.name,
                     mesh.restart.has_value(),
                     mesh.output,
                     mesh.detached,
                     mesh.despite_notice};
    const std::size_t count = shared && !index ? members.procs.per_host : 1;
    while (order.ranks.size() < count) order.ranks.push_back(procs.ranks.at(i++));
    router_.request(members.procs.host_of(first), std::move(order));
  }
  // The agents do not announce again the procs that died earlier.
  for (const std::uint32_t rank : procs.ranks) {
    if (const ProcDown* down = router_.why_unreachable({procs.procs.id, rank})) {
      state_.proc_down({{procs.procs.id, rank}, down->cause, down->requested}, Clock::now());
    }
  }
  Envelope envelope{.kind = mesh.of_procs() ? MessageKind::boot : MessageKind::spawn,
                    .name = mesh.name,
                    .extent = mesh.extent,
                    .subject = members.mailbox,
                    .restartable = mesh.restart.has_value(),
                    .first_index = index.value_or(0),
                    .detached = mesh.detached};
  return sender_.send(procs, std::move(envelope), mesh.body,
                      index ? std::nullopt : std::optional(Gather::merged));
}

void Supervisor::replace_boot(std::uint64_t proc_mesh, const Bytes& body) {
  state_.replace_body(proc_mesh, body.without_file());
}

CallPtr Supervisor::stop(const Destination& members, const std::string& reason, Duration grace) {
  if (members.mailbox == proc_mailbox) {
    state_.expect_end_of_procs(members.procs.id);
    const StopProcs order{members.procs.id, static_cast<std::uint32_t>(poll_timeout(grace))};
    for (const net::Address& host : members.procs.hosts) router_.request(host, order);
  } else {
    state_.expect_end_of_actors(members);
  }
  // Nobody replies to this message, so the members' ends are what answers the call.
  return sender_.send(members, {.kind = MessageKind::stop}, Bytes::copy_of(reason), Gather::each);
}

std::vector<CallPtr> Supervisor::stop_children(ActorId owner, ExitKind kind, Duration grace) {
  std::vector<CallPtr> calls;
  for (const MeshSpecPtr& mesh : state_.expect_end_of_owned(owner)) {
    if (mesh->detached) continue;
    calls.push_back(stop(mesh->members, owner_has_ended, grace));
    // After a failure, nobody waits for them to work through their mailboxes.
    if (kind != ExitKind::stopped && !mesh->of_procs()) {
      router_.send(mesh->members, EndActor{mesh->id(), {ExitKind::stopped, owner_has_ended}});
    }
  }
  return calls;
}

void Supervisor::owner_ended(ActorId owner) {
  for (const MeshSpecPtr& mesh : state_.release_owned(owner)) {
    if (mesh->detached) continue;
    if (mesh->of_procs()) {
      stop(mesh->members, owner_has_ended, orphan_grace);
    } else {
      router_.send(mesh->members, EndActor{mesh->id(), {ExitKind::stopped, owner_has_ended}});
    }
  }
}

void Supervisor::proc_down(const ProcDown& down) {
  state_.proc_down(down, Clock::now());
  apply_effects();
}

void Supervisor::actor_ended(const ProcId& proc, const ActorEnded& ended) {
  state_.actor_ended(proc, ended, Clock::now());
}

bool Supervisor::apply_effects() {
  const std::vector<Supervision::Effect> effects = state_.take_effects();
  for (const Supervision::Effect& effect : effects) apply(effect);
  return !effects.empty();
}

void Supervisor::apply(const Supervision::Effect& effect) {
  const auto end = [&](const Supervision::End& order) {
    if (order.mailbox == proc_mailbox) {
      router_.request(order.proc.host, EndProc{order.proc.id, order.exit});
    } else {
      router_.send(order.proc, EndActor{order.mailbox, order.exit});
    }
  };
  const auto schedule = [&](const Supervision::Restarting& restart) {
    const Failure& failure = restart.failure;
    if (restart.should_log) {
      warn(text("restarting rank {} of the mesh '{}' (restart {}): {}", failure.index,
                failure.mesh_name, restart.attempt, failure.cause));
    }
    after_(restart.due - Clock::now(), [this] { state_.tick(Clock::now()); });
  };
  std::visit(Overloaded{[&](const Failure& failure) { actors_.alert(failure.owner, failure); },
                        [&](const Supervision::Start& order) { start(*order.mesh, order.index); },
                        end, schedule},
             effect);
}

}  // namespace roost::actor
