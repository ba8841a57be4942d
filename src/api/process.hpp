#pragma once

#include <functional>
#include <memory>
#include <string>

#include "actor/runtime.hpp"
#include "roost/detail/registry.hpp"

namespace roost::api {

constexpr Duration stop_grace = actor::ExitTimeouts{}.children;

// This process's part in the job. It is never destroyed, since actors' threads may outlive main().
struct Process {
  actor::Runtime& runtime;
  actor::ProcRef controller;  // A proc learns it from its first message.
};

// In a controller, the first call starts the host agent.
Process& process();
// Says how to run this program as a template, on the caller's host or on a worker's.
actor::TemplateSpec template_spec(bool on_this_host);

// Blocks until `is_ready`, which must subscribe the doorbell to whatever could change its answer.
// An actor handles its alerts meanwhile. Returns false at the timeout.
struct Wait {
  std::function<bool(const std::shared_ptr<Doorbell>&)> is_ready;
  const actor::Destination* on = nullptr;  // The actors that it waits for,
  std::uint64_t call = 0;                  // and unless that is for credit, in which call.
};
bool block(const Wait& wait, Duration timeout);
bool wait_for_all(const std::vector<actor::CallPtr>& calls, Duration timeout);

actor::ActorId running_actor();
// As Runtime::take_alert(), with the name of an undeliverable message's method made readable.
std::optional<actor::Alert> take_alert(actor::ActorId actor);
// Runs the actor that `order` spawns on the calling thread, until it has ended.
void run_actor(actor::Delivery order);

MeshFailure failure_from(const actor::Failure& failure);
net::Token token_from(const std::string& secret);

detail::Construct constructor_named(const std::string& name);
detail::Invoke method_named(const std::string& name);
// The method's name as it is written in the program's source.
std::string readable(const std::string& method);

}  // namespace roost::api
