#include "trainer.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "base/overloaded.hpp"

namespace roost::sim {

namespace task = quorum::task;

void Trainers::work(MemberNode& node) {
  links_.fill_receiver(node);
  links_.unblock(node);
  while (node.alive && !node.busy && !node.blocked && sim_.scheduler.now() >= node.stuck_until) {
    if (!node.asks) {
      run_line(node);
    } else if (!take_task(node)) {
      return;
    }
  }
}

void Trainers::run_line(MemberNode& node) {
  if (node.model.line >= sim_.program.end) {
    leave(node, quorum::Leaving::finished);
    return;
  }
  switch (const Op op = sim_.program.at(node.model.line)) {
    case Op::entry:
      node.asks = true;
      node.machine->enter();
      break;
    case Op::work:
      occupy(node, node.has_work ? 25ms : 1ms, [&node] { ++node.model.line; });
      break;
    case Op::average:
      links_.average(node);
      break;
    default:
      node.asks = true;
      node.computed.clear();
      node.weights_hashed = false;
      node.machine->begin({op != Op::sync, op == Op::step || (op == Op::sync && !node.has_work)});
  }
}

// Returns false if there is nothing to do for now.
bool Trainers::take_task(MemberNode& node) {
  const quorum::Task next = node.machine->take_task();
  if (const auto* wanted = std::get_if<task::Receive>(&next))
    return links_.receive(node, wanted->transfer);
  const auto hash_weights = [this, &node] {
    sim_.note("hashed in full", node);
    node.weights_hashed = true;
    node.machine->weights_hashed();
  };
  std::visit(
      Overloaded{[](const task::Wait&) {}, [](const task::Receive&) {},
                 [&](const task::Bootstrap& wanted) { bootstrap(node, wanted.lost); },
                 [&](const task::Restore&) { restore(node); },
                 [&](const task::Replay&) { replay(node); },
                 [&](const task::SendSnapshot& wanted) { send_snapshot(node, wanted.transfers); },
                 [&](const task::Proceed& wanted) { proceed(node, wanted.replaying); },
                 [&](const task::Leave&) { leave(node, quorum::Leaving::early); },
                 [&](const task::Compute& wanted) { compute(node, wanted.share); },
                 [&](const task::HashWeights&) { occupy(node, 3ms, hash_weights); },
                 [&](const task::Reduce& wanted) { links_.reduce(node, wanted.attempt); },
                 [&](const task::Apply& wanted) { apply(node, wanted); },
                 [&](const quorum::Dismissal& out) { dismiss(node, out.reason); }},
      next);
  return !std::holds_alternative<task::Wait>(next);
}

void Trainers::occupy(MemberNode& node, Duration duration, Scheduler::Action then) {
  node.busy = true;
  sim_.scheduler.on(node, sim_.dice.up_to(duration), [this, &node, then = std::move(then)] {
    node.busy = false;
    then();
    wake_(node);
  });
}

void Trainers::bootstrap(MemberNode& node, bool lost) {
  if (lost && !checkpoint_) {
    sim_.note("no checkpoint to bootstrap from", node);
    lacks_checkpoint_ = true;
    node.busy = true;
    return;
  }
  occupy(node, 100ms, [this, &node] {
    sim_.note(checkpoint_ ? "bootstrapped from a checkpoint" : "bootstrapped", node);
    node.model = checkpoint_.value_or(node.model);
    node.machine->bootstrapped();
    node.commit_id = node.machine->state().value();
    sim_.referee.check_weights(node.commit_id, node.model.weights);
  });
}

void Trainers::restore(MemberNode& node) {
  node.commit_id = {};
  occupy(node, node.slow ? 200ms : 10ms, [this, &node] {
    node.model = node.received.model;
    node.commit_id = node.received.state;
    node.has_work = false;
    sim_.note(node.started ? "restored again" : "restored", node);
    sim_.referee.check_weights(node.commit_id, node.model.weights);
    node.machine->restored();
  });
}

void Trainers::send_snapshot(MemberNode& node,
                             const std::vector<quorum::StateTransfer>& transfers) {
  links_.send_snapshot(node, transfers);
  occupy(node, 2ms, [&node, transfers] { node.machine->snapshot_sent(transfers); });
}

void Trainers::proceed(MemberNode& node, bool replaying) {
  node.asks = false;
  if (!std::exchange(node.started, true)) return;
  if (sim_.program.at(node.model.line) != Op::entry) {
    throw Violation("a learner at an entry was given the state of another line");
  }
  if (!replaying && sim_.dice.percent(10)) checkpoint_ = node.model;
  node.entered_in = node.machine->epoch();
  ++node.model.line;
  if (!replaying || std::exchange(node.warm, true)) return;
  const Duration longest = sim_.chaos ? 4s : 1s;
  occupy(node, sim_.dice.percent(30) ? longest : 20ms, [&node] { node.machine->warmed(); });
}

void Trainers::compute(MemberNode& node, std::uint32_t share) {
  const bool once = sim_.program.at(node.model.line) == Op::once;
  if (once && share > 0) {
    node.machine->computed(share, false);
    return;
  }
  const bool is_long = once && sim_.dice.percent(5);
  if (is_long) sim_.note("a long once", node);
  if (once) node.machine->suspend_deadline(true);
  occupy(node, is_long ? 2 * sim_.settings.hang_timeout : 30ms, [&node, share] {
    node.machine->suspend_deadline(false);
    node.computed.push_back(share);
    node.machine->computed(share, true);
  });
}

void Trainers::apply(MemberNode& node, const task::Apply& task) {
  if (node.result != task.attempt) {
    throw Violation(text("one history: round {} is another attempt's sum", task.state.round));
  }
  links_.publish(node, {task.state, node.model, task.attempt, {}});
  update(node, task.state, task.attempt);
  ++node.applied;
  node.has_work = true;
  node.machine->applied();
  sim_.note("applied", node);
  occupy(node, 5ms, [] {});
}

void Trainers::replay(MemberNode& node) {
  if (node.received.model.line != node.model.line) {
    throw Violation("a learner was given the update of another line");
  }
  sim_.note(sim_.program.at(node.model.line) == Op::once ? "replayed a once" : "replayed", node);
  update(node, node.received.state, node.received.attempt);
  node.machine->replayed();
  occupy(node, node.slow ? 80ms : 5ms, [] {});
}

void Trainers::update(MemberNode& node, const quorum::CommitId& state,
                      const quorum::Attempt& attempt) {
  if (node.commit_id.next(attempt.epoch) != state) {
    throw Violation(text("one history: round {} was applied to another state", state.round));
  }
  node.commit_id = state;
  node.model.weights = hash_of({node.model.weights, attempt.epoch, attempt.round});
  sim_.referee.check_weights(state, node.model.weights);
  node.result.reset();
  node.asks = false;
  const auto has_shares = [](const Part& part) { return !part.shares.empty(); };
  if (sim_.program.at(node.model.line) == Op::sync ||
      std::ranges::any_of(sim_.referee.parts_of(attempt), has_shares)) {
    ++node.model.line;
  } else {
    sim_.note("a void round", node);
  }
}

void Trainers::leave(MemberNode& node, quorum::Leaving how) {
  sim_.note(how == quorum::Leaving::early ? "left early" : "finished", node);
  if (how == quorum::Leaving::finished && node.commit_id == sim_.referee.newest())
    finished_at_ = node.commit_id;
  node.has_left = true;
  node.asks = true;
  node.machine->leave(how);
}

void Trainers::dismiss(MemberNode& node, quorum::Reason reason) {
  sim_.note("dismissed: " + quorum::describe(reason), node);
  // A learner whose buffer overflows just before a round without an entry point cannot begin
  // another transfer, so its dismissal is expected.
  if (sim_.calm && sim_.is_current(node) && node.receiver.failure != "") {
    throw Violation(text("replica {} was dismissed without a fault", node.member_id.replica));
  }
  crash_(node);
}

}  // namespace roost::sim
