#include "host/local_agent.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <utility>

#include "base/random.hpp"
#include "base/text.hpp"
#include "host/spawn/process.hpp"

namespace roost::host {
namespace {

// Every message carries this name, so it is short enough to fit in a string without an allocation.
net::Address local_name() { return text("local{:010x}", random_id() >> 24U); }

bool wait_until_readable(const Channel& channel) {
  const Time deadline = Clock::now() + std::chrono::minutes(1);
  while (Clock::now() < deadline) {
    if (channel.socket().wait_readable(deadline - Clock::now())) return true;
  }
  return false;
}

}  // namespace

LocalAgent::LocalAgent(const actor::TemplateSpec& spec, const net::Token& token,
                       std::optional<Worker> worker)
    : setup_{token, local_name(), {random_id(), 0}, std::move(worker)} {
  {
    auto [ours, theirs] = Channel::pair();
    pid_ = start_process(spec, {theirs.socket().get()});
    channel_ = std::move(ours);
  }
  std::vector<Fd> descriptors;
  if (!setup_.worker) std::tie(controller_socket_, descriptors.emplace_back()) = net::socket_pair();
  channel_->send(setup_, descriptors);
  const auto started =
      wait_until_readable(*channel_) ? channel_->receive<AgentStarted>() : std::nullopt;
  if (!started || started->error) {
    stop();
    throw Error(Fault::system, started
                                   ? started->error.value()
                                   : text("the host agent {} did not start", spec.command.front()));
  }
  setup_.name = started->name;
}

actor::Runtime::Setup LocalAgent::controller_setup() {
  ROOST_ASSERT(controller_socket_);
  return {setup_.token, {setup_.controller, setup_.name}, std::move(controller_socket_), true};
}

void LocalAgent::give_notice() const {
  if (channel_) ::kill(pid_, SIGTERM);
}

bool LocalAgent::wait(Duration timeout) const {
  return !channel_ || channel_->socket().wait_readable(timeout);
}

bool LocalAgent::stop() {
  const auto channel = std::exchange(channel_, std::nullopt);
  if (!channel) return true;
  ::shutdown(channel->socket().get(), SHUT_WR);
  ::kill(pid_, SIGCONT);  // A stopped agent would not notice the shutdown.
  // The agent's end of the channel closes as it exits.
  if (!wait_until_readable(*channel)) kill_group(pid_);
  int wait_status = 0;
  ::waitpid(pid_, &wait_status, 0);
  return wait_status == 0;
}

}  // namespace roost::host
