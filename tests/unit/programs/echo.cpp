// A template for the runtime's own tests. Each of its procs answers every call with the call's own
// body, ends at "exit", and starts a child that leaves its process group at "daemon".

#include <exception>
#include <memory>
#include <set>

#include "actor/runtime.hpp"
#include "base/log.hpp"
#include "host/spawn/template.hpp"

namespace {

using namespace roost;
using actor::MessageKind;

std::string start_daemon() {
  const pid_t child = ::fork();
  if (child != 0) return std::to_string(child);
  ::setsid();
  ::pause();
  ::_exit(0);
}

std::string answer_to(std::string_view question) {
  if (question == "exit") ::_exit(3);
  if (question == "daemon") return start_daemon();
  return question == "pid" ? std::to_string(::getpid()) : std::string(question);
}

[[noreturn]] void serve(actor::Runtime& runtime) {
  const auto doorbell = std::make_shared<Doorbell>();
  runtime.subscribe(actor::proc_mailbox, doorbell);
  std::set<actor::ActorId> actors{actor::root_actor};
  for (;;) {
    bool idle = true;
    for (const actor::ActorId actor : actors) {
      const auto delivery = runtime.take_message(actor);
      if (!delivery) continue;
      idle = false;
      if (delivery->envelope.kind == MessageKind::stop) ::_exit(0);
      if (delivery->envelope.kind == MessageKind::spawn) {
        actors.insert(delivery->from.responder);
        runtime.subscribe(delivery->envelope.subject, doorbell);
        runtime.advance(delivery->from.responder, std::nullopt, {});
        continue;
      }
      runtime.reply(delivery->from, actor::Outcome::returned,
                    Bytes::copy_of(answer_to(delivery->body.chars())));
    }
    if (idle) runtime.wait(*doorbell, std::chrono::minutes(1));
  }
}

}  // namespace

int main() {
  try {
    auto setup = host::serve_as_template({});
    if (!setup) return 0;
    actor::Runtime runtime(std::move(*setup));
    serve(runtime);
  } catch (const std::exception& error) {
    warn(error.what());
    return 1;
  }
}
