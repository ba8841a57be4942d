// One actor on its own thread: its constructor, its letters, its alerts and its end.

#include <deque>
#include <exception>
#include <utility>

#include "api/process.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost {
namespace api {
namespace {

using namespace std::chrono_literals;
using actor::Ending;
using actor::Fate;

constexpr Duration cleanup_limit = 3s;
// An actor that has waited this long asks whether it waits in a circle.
constexpr Duration suspicion = 1s;

// Unwinds an actor that must end. It is no std::exception, so that its own code lets it pass.
struct Ended {
  Ending ending;
};

[[noreturn]] void unwind(const Ending& ending) {
  throw Ended{ending};  // NOLINT(*-exception-baseclass)
}

const std::shared_ptr<Doorbell>& own_doorbell() {
  thread_local const auto doorbell = std::make_shared<Doorbell>();
  return doorbell;
}

class Life {
 public:
  explicit Life(actor::Delivery order) : id_(order.from.debtor), letter_(std::move(order)) {}

  void live();
  // True if there were alerts.
  bool attend();
  actor::ActorId id() const { return id_; }
  const actor::Delivery& letter() const { return letter_; }

 private:
  [[noreturn]] void serve();
  void handle();
  void attend_to(const actor::Alert& alert) const;
  void end(Ending ending);

  actor::Runtime& runtime_ = process().runtime;
  actor::ActorId id_;
  actor::Delivery letter_;
  detail::Behaviour behaviour_;
  std::deque<actor::Alert> alerts_;
  bool attending_ = false;
  bool ending_ = false;
};

thread_local Life* running = nullptr;

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

void Life::live() {
  runtime_.subscribe(letter_.letter.subject, own_doorbell());
  try {
    serve();
  } catch (const Ended& ended) {
    end(ended.ending);
  } catch (...) {
    const std::string where = behaviour_.object ? readable(letter_.letter.name) : "its constructor";
    end({Fate::failed, text("{} threw: {}", where, describe_current_exception())});
  }
}

void Life::serve() {
  const std::string_view body = letter_.body.chars();
  const std::size_t name_end = body.find('\0');
  behaviour_ = constructor_named(std::string(body.substr(0, name_end)))(body.substr(name_end + 1));
  runtime_.reply(letter_.from, actor::Outcome::returned, {});
  for (;;) {
    letter_.body = {};
    if (!alerts_.empty()) attend();
    if (auto next = runtime_.take_letter(id_)) {
      letter_ = std::move(*next);
      handle();
    } else if (!attend()) {
      runtime_.wait(*own_doorbell(), 24h);
    }
  }
}

void Life::handle() {
  try {
    const std::string result =
        method_named(letter_.letter.name)(behaviour_.object.get(), letter_.body.chars());
    if (letter_.from.call == 0) return;
    runtime_.reply(letter_.from, actor::Outcome::returned,
                   runtime_.join(std::array<std::string_view, 1>{result}));
  } catch (const std::exception& error) {
    if (letter_.from.call == 0) throw;
    runtime_.reply(letter_.from, actor::Outcome::raised, Bytes::copy_of(error.what()));
  }
}

bool Life::attend() {
  if (ending_) return false;
  bool found = false;
  for (; auto alert = runtime_.take_alert(id_); found = true) {
    if (auto* ending = std::get_if<Ending>(&*alert)) unwind(*ending);
    alerts_.push_back(std::move(*alert));
  }
  if (attending_ || !behaviour_.object) return found;
  attending_ = true;
  for (; !alerts_.empty(); alerts_.pop_front()) {
    attend_to(alerts_.front());
    found = true;
  }
  attending_ = false;
  return found;
}

void Life::attend_to(const actor::Alert& alert) const {
  std::string cause;
  try {
    if (const auto* failed = std::get_if<actor::Failure>(&alert)) {
      const MeshFailure failure = failure_from(*failed);
      cause = "it did not handle the failure of a mesh that it owns.\n" + failure.report();
      if (behaviour_.supervise && behaviour_.supervise(failure)) return;
    } else {
      cause = describe(std::get<actor::Bounce>(alert));
      if (behaviour_.handle_undeliverable && behaviour_.handle_undeliverable(cause)) return;
    }
  } catch (const std::exception& error) {
    cause += text("\nIts handler threw: {}", error.what());
  }
  const Ending ending{Fate::failed, cause};
  runtime_.request_end(id_, ending);
  unwind(ending);
}

void Life::end(Ending ending) {
  ending_ = true;
  wait_for_all(runtime_.stop_owned(id_, ending, stop_grace), stop_grace + 1s);
  runtime_.begin_cleanup(id_, ending, cleanup_limit);
  try {
    if (behaviour_.cleanup && runtime_.lives(id_)) behaviour_.cleanup();
  } catch (...) {
    const std::string before = ending.fate == Fate::failed ? ending.cause + "\nAfter that, " : "";
    ending = {Fate::failed, text("{}its cleanup threw: {}", before, describe_current_exception())};
  }
  behaviour_ = {};
  runtime_.end_actor(id_, ending);
}

}  // namespace

void live(actor::Delivery order) {
  Life life(std::move(order));
  running = &life;
  life.live();
  running = nullptr;
}

actor::ActorId running_actor() { return running != nullptr ? running->id() : actor::root_actor; }

bool block(const Wait& wait, Duration timeout) {
  actor::Runtime& runtime = process().runtime;
  const Time start = Clock::now();
  for (Time suspicious = start + suspicion;;) {
    if (running != nullptr) running->attend();
    if (wait.is_ready(own_doorbell())) return true;
    const Time now = Clock::now();
    if (now - start > timeout) return false;
    if (now >= suspicious) {
      suspicious = now + suspicion;
      if (wait.on != nullptr) runtime.note_wait(running_actor(), *wait.on, wait.call);
    }
    runtime.wait(*own_doorbell(), std::min(timeout - (now - start), suspicion));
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

std::string describe(const actor::Bounce& bounce) {
  return text("it sent an undeliverable message to {}: {}", readable(bounce.name), bounce.cause);
}

}  // namespace api

Point current_rank() {
  if (api::running == nullptr) return {};
  const actor::Delivery& letter = api::running->letter();
  return {letter.index(), net::decode<mesh::Region>(letter.letter.extent)};
}

std::string MeshFailure::report() const {
  return text("Rank {} of the mesh '{}' has failed: {}", rank, mesh_name, cause);
}

}  // namespace roost
