#include "actor/call.hpp"

#include <utility>

namespace roost::actor {

bool Call::record(std::size_t index, Answer answer) {
  const std::scoped_lock lock(mutex_);
  if (index >= answers_.size()) throw Error(Fault::protocol, "a reply names an unknown rank");
  if (missing_ == 0 || answers_[index]) return missing_ == 0;
  missing_ = answer.outcome == Outcome::failed && !patient_ ? 0 : missing_ - 1;
  answers_[index] = std::move(answer);
  if (missing_ == 0) subscribers_.ring();
  return missing_ == 0;
}

void Call::subscribe(const std::shared_ptr<Doorbell>& doorbell) {
  const std::scoped_lock lock(mutex_);
  subscribers_.add(doorbell);
}

bool Call::done() const {
  const std::scoped_lock lock(mutex_);
  return missing_ == 0;
}

std::vector<std::optional<Answer>> Call::answers() const {
  const std::scoped_lock lock(mutex_);
  return answers_;
}

}  // namespace roost::actor
