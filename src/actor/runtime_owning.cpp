// The runtime's part in the supervision tree: it drives Supervision, and ends actors.

#include <utility>

#include "actor/runtime.hpp"
#include "base/log.hpp"
#include "base/overloaded.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

using namespace std::chrono_literals;

// How long the procs of an owner that has ended get to finish.
constexpr Duration orphan_grace = 1s;
// For an actor that has been told to end: to notice it, or to get from one stage to the next.
constexpr Duration slack = 5s;
constexpr std::size_t max_name_size = 1024;

Destination only(const Destination& members, std::uint32_t index) {
  return Destination::of(members.procs.at(members.ranks.at(index)), members.mailbox);
}

}  // namespace

CallPtr Runtime::spawn(Blueprint mesh) {
  net::check_frame_size(0, mesh.body.size());
  if (mesh.name.size() > max_name_size) {
    throw Error(Fault::invalid_argument, text("a mesh's name has at most {} bytes", max_name_size));
  }
  const auto blueprint = std::make_shared<Blueprint>(std::move(mesh));
  const Turn turn(*this);
  if (!residents_.lives(blueprint->owner)) {
    throw Error(Fault::failed, "an actor that has ended cannot spawn");
  }
  supervision_.adopt(blueprint);
  CallPtr call = start(*blueprint, std::nullopt);
  blueprint->body = blueprint->restart ? blueprint->body.without_file() : Bytes();
  return call;
}

CallPtr Runtime::start(const Blueprint& mesh, std::optional<std::uint32_t> index) {
  const Destination& members = mesh.members;
  Destination procs = index ? only(members, *index) : members;
  procs.mailbox = proc_mailbox;
  for (std::size_t i = 0; mesh.of_procs() && i < procs.ranks.size();) {
    const std::uint32_t first = procs.ranks[i];
    const bool shared = mesh.recipes.size() == 1;
    SpawnProcs order{mesh.id(),
                     {},
                     mesh.recipes.at(shared ? 0 : first),
                     mesh.name,
                     mesh.restart.has_value(),
                     mesh.output,
                     mesh.detached,
                     mesh.despite_notice};
    const std::size_t count = shared && !index ? members.procs.per_host : 1;
    while (order.ranks.size() < count) order.ranks.push_back(procs.ranks.at(i++));
    router_.order(members.procs.host_of(first), std::move(order));
  }
  // Those that died earlier are not announced again.
  for (const std::uint32_t rank : procs.ranks) {
    if (const ProcDown* down = router_.why_unreachable({procs.procs.id, rank})) {
      supervision_.proc_down({{procs.procs.id, rank}, down->cause, down->requested}, Clock::now());
    }
  }
  Letter letter{.kind = mesh.of_procs() ? LetterKind::boot : LetterKind::spawn,
                .name = mesh.name,
                .extent = mesh.extent,
                .subject = members.mailbox,
                .restartable = mesh.restart.has_value(),
                .first_index = index.value_or(0),
                .detached = mesh.detached};
  return send(procs, std::move(letter), mesh.body,
              index ? std::nullopt : std::optional(Gather::merged));
}

void Runtime::replace_boot(std::uint64_t proc_mesh, const Bytes& body) {
  const Turn turn(*this);
  supervision_.replace_body(proc_mesh, body.without_file());
}

CallPtr Runtime::stop_procs(const Destination& procs, const std::string& reason, Duration grace) {
  const Turn turn(*this);
  return stop(procs, reason, grace);
}

CallPtr Runtime::stop_actors(const Destination& actors, const std::string& reason) {
  const Turn turn(*this);
  return stop(actors, reason, {});
}

// Nobody replies to this letter, so their ends are what answers the call.
CallPtr Runtime::stop(const Destination& members, const std::string& reason, Duration grace) {
  if (members.mailbox == proc_mailbox) {
    supervision_.expect_end_of_procs(members.procs.id);
    for (const net::Address& host : members.procs.hosts) {
      router_.order(host,
                    StopProcs{members.procs.id, static_cast<std::uint32_t>(poll_timeout(grace))});
    }
  } else {
    supervision_.expect_end_of_actors(members);
  }
  return send(members, {.kind = LetterKind::stop}, Bytes::copy_of(reason), Gather::each);
}

void Runtime::request_end(ActorId actor, Ending ending) {
  const Turn turn(*this);
  residents_.request_end(actor, std::move(ending), slack);
}

std::vector<CallPtr> Runtime::stop_owned(ActorId actor, const Ending& ending, Duration grace) {
  const Turn turn(*this);
  residents_.request_end(actor, {Fate::failed, ending.cause}, grace + slack);
  const std::string reason = "its owner has ended";
  std::vector<CallPtr> calls;
  for (const BlueprintPtr& mesh : supervision_.expect_end_of_owned(actor)) {
    if (mesh->detached) continue;
    calls.push_back(stop(mesh->members, reason, grace));
    // After a failure, nobody waits for them to work through their mailboxes.
    if (ending.fate != Fate::stopped && !mesh->of_procs()) {
      router_.send(mesh->members, EndActor{mesh->id(), {Fate::stopped, reason}});
    }
  }
  return calls;
}

void Runtime::begin_cleanup(ActorId actor, const Ending& ending, Duration limit) {
  std::string cause = text("its cleanup took longer than the limit of {} s", in_seconds(limit));
  if (ending.fate == Fate::failed) cause = text("{}\nAfter that, {}", ending.cause, cause);
  const Turn turn(*this);
  residents_.request_end(actor, {Fate::failed, cause}, limit);
}

void Runtime::end_actor(ActorId actor, const Ending& ending) {
  const Turn turn(*this);
  residents_.end(actor, ending);
}

bool Runtime::lives(ActorId actor) {
  const Turn turn(*this);
  return residents_.lives(actor);
}

void Runtime::on_ended(ActorId actor) {
  deadlocks_.forget(actor);
  const std::string reason = "its owner has ended";
  for (const BlueprintPtr& mesh : supervision_.release_owned(actor)) {
    if (mesh->detached) continue;
    if (mesh->of_procs()) {
      stop(mesh->members, reason, orphan_grace);
    } else {
      router_.send(mesh->members, EndActor{mesh->id(), {Fate::stopped, reason}});
    }
  }
}

void Runtime::carry_out(const Supervision::Effect& effect) {
  std::visit(
      Overloaded{[&](const Failure& failure) { residents_.alert(failure.owner, failure); },
                 [&](const Supervision::Start& order) { start(*order.mesh, order.index); },
                 [&](const Supervision::End& order) {
                   if (order.mailbox == proc_mailbox) {
                     router_.order(order.proc.host, EndProc{order.proc.id, order.ending});
                   } else {
                     router_.send(order.proc, EndActor{order.mailbox, order.ending});
                   }
                 },
                 [&](const Supervision::Restarting& restart) {
                   const Failure& failure = restart.failure;
                   if (restart.is_news)
                     warn(text("restarting rank {} of the mesh '{}' (restart {}): {}",
                               failure.index, failure.mesh_name, restart.attempt, failure.cause));
                   after(restart.due - Clock::now(), [this] { supervision_.tick(Clock::now()); });
                 }},
      effect);
}

}  // namespace roost::actor
