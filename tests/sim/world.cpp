#include "world.hpp"

#include <algorithm>

namespace roost::sim {

using quorum::Reason;

World::World(Context& sim)
    : sim_(sim),
      trainers_(
          sim, [this](MemberNode& node) { flush(node); },
          [this](MemberNode& node) { crash(node); }) {}

void World::start_lighthouse() {
  LighthouseNode& node = lighthouses_.emplace_back();
  node.id = next_node_++;
  node.store_version = store_version_;
  node.machine = std::make_unique<quorum::Lighthouse>(sim_.settings, stored_, sim_.scheduler.now());
  sim_.note("lighthouse started", text("as node {}", node.id));
  tick(node);
}

void World::tick(LighthouseNode& node) {
  node.machine->tick(sim_.scheduler.now());
  flush(node);
  sim_.scheduler.on(node, sim_.settings.heartbeat(), [this, &node] { tick(node); });
}

void World::flush(LighthouseNode& node) {
  auto effects = node.machine->take_effects(sim_.scheduler.now());
  for (auto& [id, directive] : effects.directives) {
    MemberNode& member = sim_.find(id);
    sim_.scheduler.send(node, member, [this, &node, &member, directive = std::move(directive)] {
      if (member.lighthouse == &node && &node == stored_lighthouse_)
        member.heard = sim_.scheduler.now();
      member.machine->on_directive(directive, sim_.scheduler.now());
      flush(member);
    });
  }
  for (const quorum::Removal& removal : effects.removals) on_removal(node, removal);
  for (const quorum::Pause& pause : effects.pauses) {
    sim_.note(sim_.program.config.replays ? "held for a replay" : "held for a snapshot",
              sim_.find(pause.learner));
  }
  if (effects.store) store(node, *effects.store);
  if (node.machine->deposed()) {
    sim_.note("lighthouse deposed");
    crash(node);
  }
}

void World::on_removal(const LighthouseNode& node, const quorum::Removal& removal) {
  MemberNode& member = sim_.find(removal.member);
  sim_.note("removed: " + quorum::describe(removal.reason), member);
  if (removal.detail == "rank 1") sim_.note("a rank was silent");
  // To a lighthouse that was replaced, all seem silent.
  if (sim_.calm && &node == stored_lighthouse_ && sim_.is_current(member)) {
    throw Violation(text("replica {} was removed without a fault", removal.member.replica));
  }
  // The supervisor kills whom it can reach.
  if (!sim_.calm && sim_.dice.percent(40))
    sim_.scheduler.after(sim_.dice.up_to(200ms), [this, &member] { crash(member); });
}

// The write may land although its writer has died or frozen meanwhile.
void World::store(LighthouseNode& node, const quorum::ViewRecord& record) {
  const Duration latency = sim_.chaos && sim_.dice.percent(10) ? 800ms : 5ms;
  sim_.scheduler.after(sim_.dice.up_to(latency), [this, &node, record, latency] {
    const bool swapped = node.store_version++ == store_version_;
    if (swapped) {
      if (record.view.epoch > stored_.view.epoch) check_view(node, record.view);
      if (record.view.ending && !stored_.view.ending) {
        sim_.referee.on_stored(record.view);
        check_ending(*record.view.ending);
      }
      ++store_version_;
      stored_ = record;
      stored_lighthouse_ = &node;
    }
    sim_.scheduler.on(node, sim_.dice.up_to(latency), [this, &node, swapped] {
      node.machine->on_stored(swapped, sim_.scheduler.now());
      flush(node);
    });
  });
}

void World::check_view(LighthouseNode& node, const quorum::View& view) {
  sim_.note("view stored", text("(epoch {} at round {} with {} voters, by node {})", view.epoch,
                                view.base.round, view.voters.size(), node.id));
  if (!std::exchange(node.has_led, true) && view.base.round > sim_.referee.newest().round) {
    sim_.note("a successor committed a doubtful round");
  }
  if (view.paused && !view.bootstrapping && !view.voters.empty()) sim_.note("paused");
  sim_.referee.on_stored(view);
  if (view.voters.empty()) check_loss(view);
  for (const quorum::Voter& voter : view.voters) {
    const MemberNode& member = sim_.find(voter.member);
    const bool holds = member.commit_id == view.base ||
                       (member.result && member.commit_id.next(member.result->epoch) == view.base);
    if (!holds && !view.bootstrapping) {
      throw Violation(text("replica {} is a voter without the base", voter.member.replica));
    }
    if (voter.since != view.epoch || view.bootstrapping || stored_.view.bootstrapping) continue;
    sim_.note(stored_.view.paused ? "admitted during a pause" : "admitted in a running job",
              member);
  }
}

void World::check_loss(const quorum::View& view) const {
  if (view.finished || stored_.view.bootstrapping) return;
  for (const quorum::Removal& removal : view.removed) {
    if (removal.reason != Reason::diverged &&
        is_holder(sim_.members.at(removal.member.incarnation - 1))) {
      throw Violation(text("the state was given up although replica {} could have gone on",
                           removal.member.replica));
    }
  }
}

void World::check_ending(Reason reason) const {
  if (reason == Reason::job_over && trainers_.finished_at() != sim_.referee.newest()) {
    throw Violation("nothing is lost quietly: the job was called finished, and nobody finished it");
  }
  if (sim_.restarts && reason != Reason::job_over && reason != Reason::no_majority) {
    throw Violation("the job ended although it could have gone on: " + quorum::describe(reason));
  }
}

void World::crash(LighthouseNode& node) {
  if (!std::exchange(node.alive, false)) return;
  sim_.scheduler.after(sim_.dice.up_to(sim_.dice.percent(80) ? 50ms : 1500ms), [this] {
    const bool served = stored_lighthouse_ != nullptr && stored_lighthouse_->alive;
    if (!served) start_lighthouse();
  });
}

void World::start_member(std::uint32_t replica) {
  MemberNode& node = sim_.members.emplace_back();
  node.id = next_node_++;
  node.member_id = {replica, sim_.members.size()};
  node.model.weights = sim_.dice.any();  // Each starts from a seed of its own.
  node.slow = sim_.dice.percent(30);
  node.machine = std::make_unique<quorum::Member>(
      node.member_id, quorum::JoinRequest{.config = sim_.program.config}, 10min,
      sim_.scheduler.now());
  sim_.current[replica] = &node;
  sim_.note("member started", node);
  tick(node);
}

void World::tick(MemberNode& node) {
  const bool unheard = sim_.scheduler.now() - node.heard > 4 * sim_.settings.heartbeat();
  // Under faults, a member may take long to notice that its lighthouse is an old one.
  if ((node.lighthouse == nullptr || unheard) && (!sim_.chaos || sim_.dice.percent(30))) {
    node.lighthouse = stored_lighthouse_;
  }
  node.machine->tick(sim_.scheduler.now());
  flush(node);
  sim_.scheduler.on(node, sim_.settings.heartbeat() / 2, [this, &node] { tick(node); });
}

void World::flush(MemberNode& node) {
  if (const auto& state = node.machine->state()) sim_.referee.on_commit_id(*state);
  trainers_.work(node);

  LighthouseNode* lighthouse = node.lighthouse;
  if (lighthouse == nullptr || !node.alive) return;
  if (auto report = node.machine->take_report(sim_.scheduler.now())) {
    sim_.scheduler.send(node, *lighthouse, [this, lighthouse, report = std::move(*report)] {
      lighthouse->machine->on_report(report, sim_.scheduler.now());
      // The decision sometimes comes later, as when the driver reads a batch of reports.
      sim_.scheduler.on(*lighthouse, sim_.dice.percent(70) ? 0ms : 2ms,
                        [this, lighthouse] { flush(*lighthouse); });
    });
  }
}

void World::crash(MemberNode& node) {
  if (!std::exchange(node.alive, false)) return;
  const quorum::MemberId id = node.member_id;
  sim_.note("member ended", node);
  // The closed socket and the supervisor's report may each be late or missing.
  if (LighthouseNode* lighthouse = node.lighthouse) {
    if (sim_.dice.percent(60)) {
      sim_.scheduler.send(node, *lighthouse,
                          [lighthouse, id] { lighthouse->machine->on_disconnect(id); });
    }
    if (sim_.dice.percent(60)) {
      sim_.scheduler.on(*lighthouse, sim_.dice.up_to(20ms), [this, lighthouse, id] {
        lighthouse->machine->on_death(id, sim_.scheduler.now());
        flush(*lighthouse);
      });
    }
  }
  sim_.scheduler.after(sim_.dice.up_to(sim_.dice.percent(70) ? 100ms : 2s), [this, &node] {
    const std::uint32_t replica = node.member_id.replica;
    if (sim_.restarts && sim_.current[replica] == &node) start_member(replica);
  });
}

bool World::is_holder(const MemberNode& node) const {
  return sim_.is_current(node) && !node.has_left && !node.machine->dismissal() &&
         stored_.view.index_of(node.member_id);
}

}  // namespace roost::sim
