#include "actor/output/output_reader.hpp"

namespace roost::actor {

OutputReader::OutputReader(Runtime& runtime) : runtime_(runtime) {
  runtime_.subscribe(output_mailbox, doorbell_);
  doorbell_->ring();
}

void OutputReader::wait() {
  std::unique_lock lock(mutex_);
  const auto due = merger_.next_due();
  lock.unlock();
  // Not through the runtime: it would keep the sockets from the threads that are in a hurry.
  doorbell_->wait(due ? *due - Clock::now() : std::chrono::hours(1));
}

std::vector<PrintedLine> OutputReader::take(bool all) {
  const std::scoped_lock lock(mutex_);
  // What stays in the mailbox keeps its credit, which holds up procs that print too fast.
  const int limit = all ? 100'000 : 16;
  for (int taken = 1; taken <= limit; ++taken) {
    const auto delivery = runtime_.take(output_mailbox);
    if (!delivery) break;
    merger_.add(output_of(delivery->body), Clock::now());
    if (taken == limit) doorbell_->ring();
  }
  return merger_.take_due(all ? Time::max() : Clock::now());
}

void OutputReader::set_window(std::uint64_t mesh, Duration window) {
  const std::scoped_lock lock(mutex_);
  merger_.set_window(mesh, window);
}

}  // namespace roost::actor
