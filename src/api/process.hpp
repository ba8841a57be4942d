#pragma once

#include <functional>
#include <memory>
#include <string>

#include "actor/runtime.hpp"
#include "roost/detail/registry.hpp"

namespace roost::api {

constexpr Duration stop_grace = std::chrono::seconds(10);

// This process's part in the job. It is never destroyed, since actors' threads may outlive main().
struct Process {
  actor::Runtime& runtime;
  actor::ProcRef controller;  // A proc learns it from its first letter.
};

// In a controller, the first call starts the host agent.
Process& process();
// Runs this program on the caller's host, or that of a worker, as a template.
actor::Recipe template_recipe(bool on_this_host);

// Blocks until `is_ready`, which must subscribe the doorbell to whatever could change its answer.
// An actor attends to its alerts meanwhile. False at the timeout.
struct Wait {
  std::function<bool(const std::shared_ptr<Doorbell>&)> is_ready;
  const actor::Destination* on = nullptr;  // The actors that it waits for,
  std::uint64_t call = 0;                  // and unless that is for credit, in which call.
};
bool block(const Wait& wait, Duration timeout);
bool wait_for_all(const std::vector<actor::CallPtr>& calls, Duration timeout);

actor::ActorId running_actor();
// The whole life of the actor that `order` spawns, on the calling thread.
void live(actor::Delivery order);

MeshFailure failure_from(const actor::Failure& failure);
std::string describe(const actor::Bounce& bounce);
net::Token token_from(const std::string& secret);

detail::Construct constructor_named(const std::string& name);
detail::Invoke method_named(const std::string& name);
// As the program's source has it.
std::string readable(const std::string& method);

}  // namespace roost::api
