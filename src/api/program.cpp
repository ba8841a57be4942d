// A program's three roles: controller, host agent, and template and proc.

#include <cstdio>
#include <exception>
#include <filesystem>
#include <mutex>
#include <thread>

#include "actor/output/output_reader.hpp"
#include "api/process.hpp"
#include "base/log.hpp"
#include "host/local_agent.hpp"
#include "host/serve.hpp"
#include "host/spawn/template.hpp"
#include "net/codec.hpp"

namespace roost {
namespace api {
namespace {

using namespace std::chrono_literals;

constexpr const char* agent_flag = "--roost-agent";
constexpr const char* template_flag = "--roost-template";
constexpr Duration exit_grace = 5s;

struct Globals {
  bool has_run = false;
  std::once_flag started;
  std::optional<Process> process;
  std::optional<host::LocalAgent> agent;
  std::optional<actor::OutputReader> output;
  std::mutex mutex;  // For what follows, and for printing.
  std::function<void(const MeshFailure&)> hook;
};

Globals& globals() {
  static auto* const only = new Globals();
  return *only;
}

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

actor::TemplateSpec own_command(const char* flag) {
  if (!globals().has_run) throw Error(Fault::invalid_argument, "call roost::run() first in main()");
  actor::TemplateSpec spec{{own_program(), flag}, {}, std::filesystem::current_path()};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    spec.environment.emplace_back(*variable);
  }
  return spec;
}

void print_output(bool all) {
  auto& output = globals().output;
  if (!output) return;
  const std::scoped_lock lock(globals().mutex);
  for (const actor::PrintedLine& line : output->take(all)) {
    const std::string whole = line.text + '\n';
    std::fwrite(whole.data(), 1, whole.size(), line.is_error ? stderr : stdout);
  }
  std::fflush(stdout);
}

[[noreturn]] void exit_now(int status) {
  std::fflush(nullptr);
  ::_exit(status);
}

void on_root_alert(const actor::Alert& alert) {
  if (process().runtime.is_shutting_down()) return;
  const auto* failed = std::get_if<actor::Failure>(&alert);
  const MeshFailure failure =
      failed != nullptr ? failure_from(*failed)
                        : MeshFailure{"root", 0, describe(std::get<actor::Undeliverable>(alert))};
  std::unique_lock lock(globals().mutex);
  const auto hook = globals().hook;
  lock.unlock();
  if (hook) {
    hook(failure);
    return;
  }
  print_output(true);
  warn("Unhandled failure. " + failure.report());
  exit_now(1);  // The agent ends all else.
}

void stop_children(Duration grace) {
  wait_for_all(process().runtime.stop_root_children(actor::ExitKind::stopped, grace),
               grace + 500ms);
}

void start_thread(actor::Runtime& runtime, actor::Delivery order) {
  const actor::ActorId actor = order.from.responder;
  try {
    std::thread(run_actor, std::move(order)).detach();
  } catch (const std::system_error& error) {
    runtime.fail_actor(actor, std::string("it got no thread: ") + error.what());
  }
}

// Returns when the proc is told to stop and its actors have.
void serve_proc(Process& here) {
  actor::Runtime& runtime = here.runtime;
  const auto doorbell = std::make_shared<Doorbell>();
  runtime.subscribe(actor::proc_mailbox, doorbell);
  for (;;) {
    if (const auto alert = take_alert(actor::root_actor)) {
      on_root_alert(*alert);
      continue;
    }
    auto order = runtime.take_message(actor::root_actor);
    if (!order) {
      doorbell->wait(24h);  // Not through the runtime: it would keep the sockets from the actors.
    } else if (order->envelope.kind == actor::MessageKind::boot) {
      here.controller = net::decode<actor::ProcRef>(order->body.chars());
      runtime.reply(order->from, actor::Outcome::returned, {});
    } else if (order->envelope.kind == actor::MessageKind::spawn) {
      start_thread(runtime, std::move(*order));
    } else if (!globals().agent) {
      // The host agent kills this process when its time is up.
      wait_for_all(runtime.stop_local_actors(std::string(order->body.chars())), 24h);
      return;
    }
  }
}

[[noreturn]] void be_template() {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A proc may be killed at any moment.
  auto setup = host::serve_as_template({});
  if (!setup) exit_now(0);
  Process& here = globals().process.emplace(Process{*new actor::Runtime(std::move(*setup)), {}});
  std::call_once(globals().started, [] {});
  serve_proc(here);
  stop_children(stop_grace);
  here.runtime.flush(stop_grace);
  exit_now(0);
}

void become_controller() {
  Globals& all = globals();
  auto* runtime = new actor::Runtime(
      all.agent.emplace(own_command(agent_flag), net::Token::generate()).controller_setup());
  actor::OutputReader& output = all.output.emplace(*runtime);
  std::thread(serve_proc, std::ref(all.process.emplace(Process{*runtime, runtime->self()})))
      .detach();
  std::thread([&output] {
    for (;;) {
      output.wait();
      print_output(false);
    }
  }).detach();
}

}  // namespace

Process& process() {
  std::call_once(globals().started, become_controller);
  return globals().process.value();
}

actor::TemplateSpec template_spec(bool on_this_host) {
  return on_this_host ? own_command(template_flag)
                      : actor::TemplateSpec{{"", template_flag}, {}, {}, true};
}

}  // namespace api

int run(int argc, char** argv, const std::function<int()>& controller) {
  api::Globals& all = api::globals();
  all.has_run = true;
  int status = 1;
  try {
    const std::string_view role = argc == 2 ? argv[1] : "";
    if (role == api::agent_flag) host::serve_as_agent();
    if (role == api::template_flag) api::be_template();
    status = controller();
  } catch (const std::exception& error) {
    api::print_output(true);
    warn(error.what());
  }
  if (all.agent) {
    api::stop_children(api::exit_grace);
    all.agent->stop();
    api::print_output(true);
  }
  return status;
}

void on_unhandled_failure(std::function<void(const MeshFailure&)> hook) {
  const std::scoped_lock lock(api::globals().mutex);
  api::globals().hook = std::move(hook);
}

void run_worker(const std::string& address, const std::string& token) {
  host::LocalAgent agent(api::own_command(api::agent_flag), api::token_from(token),
                         host::Worker{address, api::own_program()});
  while (!agent.wait(std::chrono::hours(1))) {
  }
  if (!agent.stop())
    throw Error(Fault::system, "the worker's host agent was killed, or has crashed");
}

}  // namespace roost
