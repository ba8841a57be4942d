#include "host/local_agent.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <utility>

#include "base/text.hpp"
#include "host/process.hpp"

namespace roost::host {
namespace {

bool wait_for_news(const Channel& channel) {
  const Time deadline = Clock::now() + std::chrono::minutes(1);
  while (Clock::now() < deadline) {
    if (channel.socket().wait_readable(deadline - Clock::now())) return true;
  }
  return false;
}

}  // namespace

LocalAgent::LocalAgent(const actor::Recipe& recipe, const net::Token& token) {
  {
    auto [ours, theirs] = Channel::pair();
    pid_ = start_process(recipe, {theirs.socket().get()});
    channel_ = std::move(ours);
  }
  channel_->send(token);
  if (wait_for_news(*channel_)) address_ = channel_->receive<net::Address>().value_or("");
  if (address_.empty()) {
    stop();
    throw Error(Fault::system, text("the host agent {} did not start", recipe.command.front()));
  }
}

void LocalAgent::stop() {
  const auto channel = std::exchange(channel_, std::nullopt);
  if (!channel) return;
  ::shutdown(channel->socket().get(), SHUT_WR);
  if (!wait_for_news(*channel)) kill_group(pid_);  // Its end closes as it exits.
  ::waitpid(pid_, nullptr, 0);
}

}  // namespace roost::host
