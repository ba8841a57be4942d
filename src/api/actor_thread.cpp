// Runs an actor's C++ code on a thread of its own, in the phases that actor::Lifecycle decides.

#include <exception>
#include <utility>

#include "api/process.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost {
namespace api {
namespace {

using namespace std::chrono_literals;
using actor::Phase;

// An actor that has waited this long sends a probe for a deadlock.
constexpr Duration probe_interval = 1s;

// Unwinds an actor that must end. It is no std::exception, so that its own code lets it pass.
struct ExitRequested {};

const std::shared_ptr<Doorbell>& own_doorbell() {
  thread_local const auto doorbell = std::make_shared<Doorbell>();
  return doorbell;
}

class ActorThread {
 public:
  explicit ActorThread(actor::Delivery order)
      : id_(order.from.responder), message_(std::move(order)) {}

  void run();
  // Returns true if there were any. Throws ExitRequested if the actor must end.
  bool handle_alerts();
  actor::ActorId id() const { return id_; }
  const actor::Delivery& message() const { return message_; }

 private:
  void run_phase(const actor::NextPhase& next);
  void construct();
  [[noreturn]] void serve();
  void handle_message();
  bool run_handler(const actor::Alert& alert) const;
  std::string code_of(Phase phase) const;

  actor::Runtime& runtime_ = process().runtime;
  actor::ActorId id_;
  actor::Delivery message_;
  detail::Behaviour behaviour_;
};

thread_local ActorThread* running = nullptr;

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

void ActorThread::run() {
  runtime_.subscribe(message_.envelope.subject, own_doorbell());
  for (actor::NextPhase next{Phase::starting}; next.phase != Phase::ended;) {
    std::optional<std::string> error;
    try {
      run_phase(next);
    } catch (...) {
      error = text("{} threw: {}", code_of(next.phase), describe_current_exception());
    }
    next = runtime_.advance(id_, error, {});
  }
}

void ActorThread::run_phase(const actor::NextPhase& next) {
  switch (next.phase) {
    case Phase::starting:
      construct();
      break;
    case Phase::running:
      serve();
    case Phase::stopping_children:
      wait_for_all(next.children, next.timeout);
      break;
    case Phase::cleaning_up:
      if (behaviour_.cleanup) behaviour_.cleanup();
      break;
    case Phase::releasing:
    case Phase::ended:
      behaviour_ = {};
      break;
  }
}

std::string ActorThread::code_of(Phase phase) const {
  if (phase == Phase::starting) return "its constructor";
  return phase == Phase::running ? readable(message_.envelope.name) : "its cleanup";
}

void ActorThread::construct() {
  const std::string_view body = message_.body.chars();
  const std::size_t name_end = body.find('\0');
  behaviour_ = constructor_named(std::string(body.substr(0, name_end)))(body.substr(name_end + 1));
}

void ActorThread::serve() {
  for (;;) {
    message_.body = {};
    if (auto next = runtime_.take_message(id_)) {
      message_ = std::move(*next);
      handle_message();
    } else if (!handle_alerts()) {
      runtime_.wait(*own_doorbell(), 24h);
    }
  }
}

void ActorThread::handle_message() {
  try {
    const std::string result =
        method_named(message_.envelope.name)(behaviour_.object.get(), message_.body.chars());
    if (message_.from.call == 0) return;
    runtime_.reply(message_.from, actor::Outcome::returned,
                   runtime_.join(std::array<std::string_view, 1>{result}));
  } catch (const std::exception& error) {
    if (message_.from.call == 0) throw;
    runtime_.reply(message_.from, actor::Outcome::raised, Bytes::copy_of(error.what()));
  }
}

bool ActorThread::handle_alerts() {
  bool found = false;
  for (; auto alert = take_alert(id_); found = true) {
    // NOLINTNEXTLINE(*-exception-baseclass)
    if (std::holds_alternative<actor::Exit>(*alert)) throw ExitRequested();
    try {
      runtime_.finish_alert(id_, *alert, run_handler(*alert), {});
    } catch (...) {
      runtime_.finish_alert(id_, *alert, false,
                            "Its handler threw: " + describe_current_exception());
    }
  }
  return found;
}

bool ActorThread::run_handler(const actor::Alert& alert) const {
  if (const auto* failure = std::get_if<actor::Failure>(&alert)) {
    return behaviour_.supervise && behaviour_.supervise(failure_from(*failure));
  }
  return behaviour_.handle_undeliverable &&
         behaviour_.handle_undeliverable(describe(std::get<actor::Undeliverable>(alert)));
}

}  // namespace

void run_actor(actor::Delivery order) {
  ActorThread thread(std::move(order));
  running = &thread;
  thread.run();
  running = nullptr;
}

std::optional<actor::Alert> take_alert(actor::ActorId actor) {
  auto alert = process().runtime.take_alert(actor);
  if (auto* lost = alert ? std::get_if<actor::Undeliverable>(&*alert) : nullptr) {
    lost->name = readable(lost->name);
  }
  return alert;
}

actor::ActorId running_actor() { return running != nullptr ? running->id() : actor::root_actor; }

bool block(const Wait& wait, Duration timeout) {
  actor::Runtime& runtime = process().runtime;
  const Time start = Clock::now();
  for (Time next_probe = start + probe_interval;;) {
    if (running != nullptr) running->handle_alerts();
    if (wait.is_ready(own_doorbell())) return true;
    const Time now = Clock::now();
    if (now - start > timeout) return false;
    if (now >= next_probe) {
      next_probe = now + probe_interval;
      if (wait.on != nullptr) runtime.note_wait(running_actor(), *wait.on, wait.call);
    }
    runtime.wait(*own_doorbell(), std::min(timeout - (now - start), probe_interval));
  }
}

bool wait_for_all(const std::vector<actor::CallPtr>& calls, Duration timeout) {
  const auto all_done = [&](const std::shared_ptr<Doorbell>& doorbell) {
    for (const actor::CallPtr& call : calls) call->subscribe(doorbell);
    return std::ranges::all_of(calls, &actor::Call::done);
  };
  return block({all_done}, timeout);
}

MeshFailure failure_from(const actor::Failure& failure) {
  return {failure.mesh_name, failure.index, failure.cause, failure.proc_died};
}

}  // namespace api

Point current_rank() {
  if (api::running == nullptr) return {};
  const actor::Delivery& message = api::running->message();
  return {message.index(), net::decode<mesh::Region>(message.envelope.extent)};
}

std::string MeshFailure::report() const {
  return describe(actor::Failure{.mesh_name = mesh_name, .index = rank, .cause = cause});
}

}  // namespace roost
