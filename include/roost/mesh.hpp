#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "roost/codec.hpp"
#include "roost/detail/registry.hpp"
#include "roost/future.hpp"
#include "roost/region.hpp"
#include "roost/restart.hpp"

namespace roost {

namespace detail {

struct Reference {
  std::string name;
  std::uint64_t procs = 0;
  std::vector<std::string> hosts;
  std::uint32_t per_host = 1;
  mesh::Region region;
  std::uint64_t mailbox = 0;
  std::optional<RestartPolicy> restart;

  auto fields() { return std::tie(name, procs, hosts, per_host, region, mailbox, restart); }
};

Reference spawn_actors(const Reference& procs, std::string name, const std::string& constructor,
                       std::string_view arguments);
PendingPtr call(const Reference& actors, const std::string& method, std::string_view arguments);
void broadcast(const Reference& actors, const std::string& method, std::string_view arguments);
Future<void> stop(const Reference& mesh, const std::string& reason);

// What all kinds of mesh have in common. Each is a reference, and can be sent in messages.
template <typename Self>
class Mesh {
 public:
  const mesh::Region& region() const { return reference_.region; }
  std::uint32_t size() const { return region().size(); }

  // See mesh::Region.
  Self slice(std::string_view label, std::uint32_t position) const {
    return over(region().select(label, position));
  }
  Self slice(std::string_view label, std::uint32_t start, std::uint32_t stop,
             std::uint32_t step = 1) const {
    return over(region().narrow(label, start, stop, step));
  }
  Self flatten(std::string label) const { return over(region().flatten(std::move(label))); }
  Self split(std::string_view label, const std::vector<std::string>& labels,
             const std::vector<std::int64_t>& sizes) const {
    return over(region().split(label, labels, sizes));
  }

  auto fields() { return reference_.fields(); }

 private:
  friend Self;

  Mesh() = default;
  explicit Mesh(Reference reference) : reference_(std::move(reference)) {}

  Self over(mesh::Region region) const {
    Reference part = reference_;
    part.region = std::move(region);
    return Self(std::move(part));
  }

  Reference reference_;
};

}  // namespace detail

// Objects of the class `Actor`, one on each proc of a mesh. Each has a thread of its own, and
// handles one message at a time. Every function here sends at once.
template <typename Actor>
class ActorMesh : public detail::Mesh<ActorMesh<Actor>> {
  template <auto method>
  using Method = detail::Method<Actor, method>;

 public:
  ActorMesh() = default;  // Refers to nothing.
  explicit ActorMesh(detail::Reference reference) : detail::Mesh<ActorMesh>(std::move(reference)) {}

  // The results of all ranks, in their order.
  template <auto method, typename... Arguments>
  auto call(const Arguments&... arguments) const {
    using Result = Method<method>::Result;
    detail::PendingPtr pending = send<method>(arguments...);
    if constexpr (std::is_void_v<Result>) {
      return Future<void>(std::move(pending), [](const auto&) {});
    } else {
      return Future<std::vector<Result>>(std::move(pending), [](const auto& bodies) {
        std::vector<Result> results;
        results.reserve(bodies.size());
        for (const auto body : bodies) results.push_back(codec::decode<Result>(body));
        return results;
      });
    }
  }

  template <auto method, typename... Arguments>
  auto call_one(const Arguments&... arguments) const {
    using Result = Method<method>::Result;
    if (this->size() != 1) {
      throw Error(Fault::invalid_argument, "call_one needs exactly 1 actor; slice, or use call");
    }
    return Future<Result>(send<method>(arguments...), []([[maybe_unused]] const auto& bodies) {
      if constexpr (!std::is_void_v<Result>) return codec::decode<Result>(bodies.front());
    });
  }

  // Wants no reply. An exception there fails the actor.
  template <auto method, typename... Arguments>
  void broadcast(const Arguments&... arguments) const {
    detail::broadcast(this->reference_, Method<method>::name, Method<method>::encode(arguments...));
  }

  // Ends the actors after the messages that this process has sent them so far.
  Future<void> stop(const std::string& reason = "stopped by its owner") const {
    return detail::stop(this->reference_, reason);
  }

 private:
  template <auto method, typename... Arguments>
  detail::PendingPtr send(const Arguments&... arguments) const {
    return detail::call(this->reference_, Method<method>::name,
                        Method<method>::encode(arguments...));
  }
};

class ProcMesh : public detail::Mesh<ProcMesh> {
 public:
  ProcMesh() = default;  // Refers to nothing.
  explicit ProcMesh(detail::Reference reference) : Mesh(std::move(reference)) {}

  // Constructs an `Actor` on each proc. The mesh can be used at once, and the caller owns it.
  template <typename Actor, typename... Arguments>
  ActorMesh<Actor> spawn(std::string name, const Arguments&... arguments) const {
    using Constructor = detail::Constructor<Actor, detail::Owned<const Arguments&>...>;
    return ActorMesh<Actor>(detail::spawn_actors(reference_, std::move(name), Constructor::name,
                                                 Constructor::encode(arguments...)));
  }

  // The same procs, with another policy for the actors that are spawned through the result.
  ProcMesh with_restart(std::optional<RestartPolicy> restart) const {
    ProcMesh copy = *this;
    copy.reference_.restart = restart;
    return copy;
  }

  // Ends the procs once their actors are idle, and kills them after 10 s.
  Future<void> stop(const std::string& reason = "stopped by its owner") const {
    return detail::stop(reference_, reason);
  }
};

class HostMesh : public detail::Mesh<HostMesh> {
 public:
  using Sizes = std::vector<std::pair<std::string, std::int64_t>>;

  HostMesh() = default;  // Refers to nothing.
  explicit HostMesh(detail::Reference reference) : Mesh(std::move(reference)) {}

  // Starts procs on each host and returns at once. The caller owns them. With `restart`, procs that
  // die are started again, and so are the actors that are spawned on them.
  ProcMesh spawn_procs(const Sizes& per_host = {}, std::string name = "procs",
                       std::optional<RestartPolicy> restart = {}) const;

  // Ends attached workers, with all their procs.
  Future<void> shutdown() const;
};

// Meshes without dimensions, for the caller's machine and process.
HostMesh this_host();
ProcMesh this_proc();

// The mesh {hosts: n} of the programs that are in run_worker() at these addresses. It blocks until
// all are reached, for up to a minute.
HostMesh attach_to_workers(const std::vector<std::string>& addresses, const std::string& token);

}  // namespace roost
