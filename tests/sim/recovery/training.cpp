#include "training.hpp"

#include "base/overloaded.hpp"

namespace roost::sim::of_recovery {
namespace {

Cause cause_of(quorum::Reason reason) {
  switch (reason) {
    case quorum::Reason::silent:
      return Cause::silent;
    case quorum::Reason::hung:
      return Cause::hung;
    case quorum::Reason::cut_off:
      return Cause::cut_off;
    default:
      return Cause::evicted;
  }
}

}  // namespace

LighthouseProcess::LighthouseProcess(Cluster& cluster, Training& training, Machine& where,
                                     Hooks hooks)
    : Process(where),
      cluster_(cluster),
      training_(training),
      hooks_(std::move(hooks)),
      lighthouse_(training.settings, training.stored, cluster.now()),
      store_version_(training.store_version) {
  cluster.scheduler.on(*this, 1ms, [this] { flush(); });
  cluster.every(*this, training.settings.heartbeat(), [this] {
    if (training_.store_machine == machine || !machine->is_cut_off) {
      lighthouse_.on_term(training_.stored.term);
    }
    lighthouse_.tick(cluster_.now());
    flush();
  });
}

void LighthouseProcess::on_report(const quorum::Report& report) {
  lighthouse_.on_report(report, cluster_.now());
  flush();
}

void LighthouseProcess::on_death(const quorum::MemberId& member) {
  lighthouse_.on_death(member, cluster_.now());
  flush();
}

void LighthouseProcess::flush() {
  auto effects = lighthouse_.take_effects(cluster_.now());
  for (auto& [member, directive] : effects.directives) {
    const auto trainer = training_.trainers.find(member);
    if (trainer == training_.trainers.end()) continue;
    cluster_.send_unreliably(
        *this, *trainer->second,
        [to = trainer->second, copy = std::move(directive)] { to->on_directive(copy); });
  }
  for (const quorum::Removal& removal : effects.removals) {
    const Cause cause = cause_of(removal.reason);
    if (cause != Cause::evicted) hooks_.on_evicted(removal.member, cause);
  }
  if (effects.ending) throw Violation("the lighthouse ended the job: " + describe(*effects.ending));
  if (effects.store) store(*effects.store);
  if (lighthouse_.deposed()) hooks_.on_deposed();
}

void LighthouseProcess::store(const quorum::ViewRecord& record) {
  const bool is_out_of_reach = machine->is_cut_off && training_.store_machine != machine;
  cluster_.scheduler.on(*this, is_out_of_reach ? 200ms : 5ms, [this, record, is_out_of_reach] {
    if (is_out_of_reach) {
      store(record);
      return;
    }
    const bool swapped = store_version_++ == training_.store_version;
    if (swapped) {
      ++training_.store_version;
      training_.stored = record;
      std::set<ReplicaId> replicas;
      for (const quorum::Voter& voter : record.view.voters) {
        if (replicas.insert(voter.member.replica).second) continue;
        throw Violation(text("replica {} is in a view twice", voter.member.replica));
      }
    }
    lighthouse_.on_stored(swapped, cluster_.now());
    if (swapped && !std::exchange(is_listening_, true)) hooks_.on_listening();
    flush();
  });
}

Trainer::Trainer(Cluster& cluster, Training& training, Machine& where, quorum::MemberId member,
                 Hooks hooks)
    : Process(where),
      cluster_(cluster),
      training_(training),
      hooks_(std::move(hooks)),
      id_(member),
      member_(member, {.config = {.shares = 8, .elastic = true, .replays = false}}, 1h,
              cluster.now()) {
  training.trainers[member] = this;
  cluster.every(*this, training.settings.heartbeat(), [this] {
    member_.tick(cluster_.now());
    flush();
  });
}

void Trainer::on_directive(const quorum::Directive& directive) {
  member_.on_directive(directive, cluster_.now());
  flush();
}

void Trainer::flush() {
  while (alive && !is_busy_ && !is_out_ && take_task()) {
  }
  if (!has_joined_ && member_.epoch() > 0) {
    has_joined_ = true;
    hooks_.on_joined();
  }
  LighthouseProcess* lighthouse = hooks_.find_lighthouse();
  if (lighthouse == nullptr || !alive) return;
  if (auto report = member_.take_report(cluster_.now())) {
    cluster_.send_unreliably(*this, *lighthouse, [lighthouse, copy = std::move(*report)] {
      lighthouse->on_report(copy);
    });
  }
}

// False if there is nothing to do for now.
bool Trainer::take_task() {
  namespace task = quorum::task;
  bool goes_on = true;
  const auto bootstrap = [&](const task::Bootstrap& /*task*/) {
    step_ = training_.step = training_.checkpoint;
    hooks_.on_resumed(step_);
    member_.bootstrapped();
  };
  const auto proceed = [&](const task::Proceed& /*task*/) {
    if (!std::exchange(has_begun_, true)) {
      member_.enter();
    } else {
      occupy(400ms, [this] { member_.begin({.dealt = false}); });
    }
  };
  const auto send_snapshot = [&](const task::SendSnapshot& wanted) {
    for (const quorum::StateTransfer& transfer : wanted.transfers) {
      training_.snapshots[transfer.id] = {member_.state().value(), step_};
    }
    member_.snapshot_sent(wanted.transfers);
  };
  const auto restore = [&](const task::Restore& /*task*/) {
    step_ = received_step_;
    member_.restored();
  };
  const auto leave = [&](const task::Leave& wanted) {
    is_out_ = true;
    member_.leave(quorum::Leaving::early);
    hooks_.on_leaving(step_, wanted.last || leads_);
  };
  const auto dismiss = [&](const quorum::Dismissal& dismissal) {
    is_out_ = true;
    hooks_.on_dismissed(cause_of(dismissal.reason));
  };
  const auto all_reduce = [&](const task::Reduce& wanted) {
    if (reducing_ != wanted.attempt) reduce(wanted.attempt);
    goes_on = false;
  };
  std::visit(Overloaded{bootstrap, proceed, send_snapshot, restore, leave, dismiss, all_reduce,
                        [&](const task::Receive& wanted) { goes_on = receive(wanted.transfer); },
                        [&](const task::HashWeights&) { member_.weights_hashed(); },
                        [&](const task::Apply& wanted) { apply(wanted); },
                        [&](const auto&) { goes_on = false; }},
             member_.take_task());
  return goes_on;
}

void Trainer::occupy(Duration duration, Scheduler::Action then) {
  is_busy_ = true;
  cluster_.scheduler.on(*this, cluster_.dice.up_to(duration), [this, then = std::move(then)] {
    is_busy_ = false;
    then();
    flush();
  });
}

void Trainer::reduce(const quorum::Attempt& attempt) {
  reducing_ = attempt;
  std::vector<Trainer*>& peers = training_.all_reduces[attempt];
  peers.push_back(this);
  if (peers.size() < member_.view()->voters.size()) return;
  for (Trainer* receiver : peers) {
    cluster_.scheduler.on(*receiver, 5ms, [receiver, attempt, peers] {
      const auto lost = std::ranges::find_if(peers, [&](const Trainer* peer) {
        return !Cluster::reaches(*peer->machine, *receiver->machine);
      });
      if (lost == peers.end()) {
        receiver->member_.reduced(attempt, /*digest=*/1, /*digest_mismatch=*/false);
      } else {
        receiver->member_.unreachable(attempt.epoch, (*lost)->id_, {});
      }
      receiver->flush();
    });
  }
  training_.all_reduces.erase(attempt);
}

void Trainer::apply(const quorum::task::Apply& task) {
  const auto [applier, is_first] =
      training_.appliers.try_emplace({task.state.history, id_.replica}, id_.incarnation);
  if (!is_first) throw Violation(text("replica {} has applied one step twice", id_.replica));
  training_.step = ++step_;
  ++commits_;
  leads_ = task.is_first_voter;
  member_.applied();
  hooks_.on_committed(step_);
  member_.enter();
}

bool Trainer::receive(const quorum::StateTransfer& transfer) {
  const auto snapshot = training_.snapshots.find(transfer.id);
  if (snapshot == training_.snapshots.end()) return false;
  received_step_ = snapshot->second.second;
  member_.received(transfer.id, snapshot->second.first);
  training_.snapshots.erase(snapshot);
  return true;
}

}  // namespace roost::sim::of_recovery
