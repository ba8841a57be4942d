#include "roost/mesh.hpp"

#include <algorithm>
#include <array>

#include "api/process.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost {

using namespace std::chrono_literals;
using actor::Destination;
using api::process;
using detail::Reference;

struct detail::Pending {
  actor::CallPtr call;
  Destination to;
  std::string mesh_name;
  std::string method;  // Empty if any answer will do.
};

namespace {

constexpr Duration mailbox_timeout = 10min;

Destination destination_of(const Reference& mesh) {
  if (mesh.hosts.empty()) throw Error(Fault::invalid_argument, "the mesh refers to nothing");
  return {{mesh.procs, mesh.hosts, mesh.per_host}, mesh.region.ranks(), mesh.mailbox};
}

actor::MeshSpec spec_of(const Reference& mesh, Bytes body) {
  return {api::running_actor(), mesh.name,
          destination_of(mesh), net::encode(mesh.region.extent()),
          std::move(body),      mesh.restart};
}

void wait_for_credit(const Destination& to, const std::string& name) {
  const auto has_credit = [&](const auto& doorbell) {
    return process().runtime.has_credit(to, doorbell);
  };
  if (!has_credit(nullptr) && !api::block({has_credit, &to}, mailbox_timeout)) {
    throw Error(Fault::timeout, text("{} has had a full mailbox for 10 minutes", name));
  }
}

actor::Envelope envelope_for(const Reference& actors, const std::string& method) {
  return {.name = method,
          .extent = net::encode(actors.region.extent()),
          .sender = api::running_actor()};
}

Future<void> end_of(actor::CallPtr call) {
  return {std::make_shared<detail::Pending>(detail::Pending{std::move(call)}), [](const auto&) {}};
}

std::vector<std::string> hosts_of(const Reference& hosts) {
  std::vector<std::string> chosen;
  for (const std::uint32_t rank : destination_of(hosts).ranks)
    chosen.push_back(hosts.hosts.at(rank));
  return chosen;
}

}  // namespace

std::vector<std::string_view> detail::results_of(const Pending& pending,
                                                 std::optional<std::chrono::nanoseconds> timeout) {
  actor::Call& call = *pending.call;
  const auto is_done = [&](const auto& doorbell) {
    call.subscribe(doorbell);
    return call.done();
  };
  const Destination* on = pending.method.empty() ? nullptr : &pending.to;
  if (!call.done() && !api::block({is_done, on, call.id()}, timeout.value_or(Duration::max()))) {
    throw Error(Fault::timeout, "no result within the timeout");
  }
  std::vector<std::string_view> results;
  for (std::size_t rank = 0; on != nullptr && rank < call.answers().size(); ++rank) {
    const auto& answer = call.answers()[rank];
    if (!answer) continue;
    if (answer->outcome == actor::Outcome::raised) {
      throw Error(Fault::raised,
                  text("Actor call {} of {} failed at rank {}: {}", api::readable(pending.method),
                       pending.mesh_name, rank, answer->body.chars()));
    }
    if (answer->outcome != actor::Outcome::returned) {
      throw Error(Fault::failed,
                  text("The actor {} and all its descendants have failed. Rank {} of the call: {}",
                       pending.mesh_name, rank, answer->body.chars()));
    }
    results.push_back(answer->body.chars());
  }
  return results;
}

Reference detail::spawn_actors(const Reference& procs, std::string name,
                               const std::string& constructor, std::string_view arguments) {
  wait_for_credit(destination_of(procs), procs.name);
  Reference actors = procs;
  actors.name = std::move(name);
  actors.mailbox = random_id();
  actor::Runtime& runtime = process().runtime;
  const std::string_view terminated(constructor.c_str(), constructor.size() + 1);
  runtime.spawn(spec_of(actors, runtime.join(std::array{terminated, arguments})));
  return actors;
}

detail::PendingPtr detail::call(const Reference& actors, const std::string& method,
                                std::string_view arguments) {
  Destination to = destination_of(actors);
  wait_for_credit(to, actors.name);
  actor::Runtime& runtime = process().runtime;
  auto call = runtime.call(to, envelope_for(actors, method), runtime.join({&arguments, 1}));
  return std::make_shared<Pending>(Pending{std::move(call), std::move(to), actors.name, method});
}

void detail::broadcast(const Reference& actors, const std::string& method,
                       std::string_view arguments) {
  const Destination to = destination_of(actors);
  wait_for_credit(to, actors.name);
  actor::Runtime& runtime = process().runtime;
  runtime.cast(to, envelope_for(actors, method), runtime.join({&arguments, 1}));
}

Future<void> detail::stop(const Reference& mesh, const std::string& reason) {
  const Destination members = destination_of(mesh);
  actor::Runtime& runtime = process().runtime;
  if (mesh.mailbox != actor::proc_mailbox) return end_of(runtime.stop_actors(members, reason));
  if (mesh.procs == runtime.self().id.mesh || mesh.procs == process().controller.id.mesh ||
      members.ranks.size() != mesh.hosts.size() * mesh.per_host) {
    throw Error(Fault::invalid_argument,
                "only a whole mesh of procs can be stopped, from outside it");
  }
  return end_of(runtime.stop_procs(members, reason, api::stop_grace));
}

ProcMesh HostMesh::spawn_procs(const Sizes& per_host, std::string name,
                               std::optional<RestartPolicy> restart) const {
  std::vector<std::string> labels;
  std::vector<std::int64_t> sizes;
  for (const mesh::Region::Dimension& dimension : region().dimensions()) {
    labels.push_back(dimension.label);
    sizes.push_back(dimension.size);
  }
  for (const auto& [label, size] : per_host) {
    labels.push_back(label);
    sizes.push_back(size);
  }
  const mesh::Region whole = mesh::Region::whole(labels, sizes);
  Reference procs{
      std::move(name),     random_id(), hosts_of(reference_), whole.size() / size(), whole,
      actor::proc_mailbox, restart};
  api::Process& here = process();
  actor::MeshSpec mesh = spec_of(procs, Bytes::copy_of(net::encode(here.controller)));
  const auto is_own = [&](const std::string& host) { return host == here.runtime.self().host; };
  mesh.templates = {api::template_spec(std::ranges::all_of(procs.hosts, is_own))};
  mesh.output = here.controller;
  here.runtime.spawn(std::move(mesh));
  return ProcMesh(std::move(procs));
}

Future<void> HostMesh::shutdown() const {
  if (reference_.name.empty()) {
    throw Error(Fault::invalid_argument, "only workers that were attached can be shut down");
  }
  return end_of(process().runtime.shut_down(hosts_of(reference_)));
}

HostMesh this_host() { return HostMesh({.hosts = {process().runtime.self().host}}); }

ProcMesh this_proc() {
  const actor::ProcRef& self = process().runtime.self();
  const std::uint32_t ranks = self.id.rank + 1;  // As in Destination::of.
  return ProcMesh({"this_proc", self.id.mesh, {self.host}, ranks, mesh::Region(self.id.rank, {})});
}

HostMesh attach_to_workers(const std::vector<std::string>& addresses, const std::string& token) {
  const auto region = mesh::Region::whole({"hosts"}, {std::ssize(addresses)});
  const auto call = process().runtime.attach(addresses, api::token_from(token), 1min, 30s);
  api::wait_for_all({call}, Duration::max());
  for (const auto& answer : call->answers()) {
    if (answer.value().outcome == actor::Outcome::returned) continue;
    throw Error(Fault::disconnected, std::string(answer.value().body.chars()));
  }
  return HostMesh({.name = "workers", .hosts = addresses, .region = region});
}

net::Token api::token_from(const std::string& secret) {
  if (secret.size() < 16) throw Error(Fault::invalid_argument, "a token needs at least 16 bytes");
  return {secret};
}

}  // namespace roost
