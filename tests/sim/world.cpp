// The processes of a simulated job, their messages, the view store, and their supervisor.

#include "world.hpp"

#include <algorithm>
#include <iostream>

namespace roost::sim {

using quorum::Reason;

World::World(std::uint64_t seed, bool trace, Coverage& coverage)
    : dice_(seed),
      trace_(trace),
      coverage_(coverage),
      replicas_(1 + dice_.below(6)),
      program_(dice_, replicas_ + dice_.below(6)),
      settings_{.min_replicas = dice_.percent(70) ? 1 : 1 + dice_.below(replicas_),
                .start_replicas = replicas_,
                .start_timeout = 1s,
                .silence_timeout = 500ms,
                .hang_timeout = 1500ms,
                .holder_timeout = 40s,
                .stall_timeout = 40s},
      buffer_size_(4 + dice_.below(12)) {}

void World::note(std::string_view what, const std::string& detail) {
  auto entry = coverage_.find(what);
  if (entry == coverage_.end()) entry = coverage_.emplace(what, 0).first;
  ++entry->second;
  if (!trace_) return;
  std::cout << text("{:9.4f}  {} {}\n", in_seconds(scheduler_.now() - Time{}), what, detail);
}

void World::note(std::string_view what, const MemberNode& node) {
  note(what, trace_ ? text("(replica {}, round {}, line {})", node.member_id.replica,
                           node.commit_id.round, node.model.line)
                    : "");
}

void World::start_lighthouse() {
  LighthouseNode& node = lighthouses_.emplace_back();
  node.id = next_node_++;
  node.store_version = store_version_;
  node.machine = std::make_unique<quorum::Lighthouse>(settings_, stored_, scheduler_.now());
  note("lighthouse started", text("as node {}", node.id));
  tick(node);
}

void World::tick(LighthouseNode& node) {
  node.machine->tick(scheduler_.now());
  flush(node);
  scheduler_.on(node, settings_.heartbeat(), [this, &node] { tick(node); });
}

void World::flush(LighthouseNode& node) {
  auto effects = node.machine->take_effects(scheduler_.now());
  for (auto& [id, directive] : effects.directives) {
    MemberNode& member = find(id);
    scheduler_.send(node, member, [this, &node, &member, directive = std::move(directive)] {
      if (member.lighthouse == &node && &node == stored_lighthouse_)
        member.heard = scheduler_.now();
      member.machine->on_directive(directive, scheduler_.now());
      flush(member);
    });
  }
  for (const quorum::Removal& removal : effects.removals) on_removal(node, removal);
  for (const quorum::Pause& pause : effects.pauses) {
    note(program_.config.replays ? "held for a replay" : "held for a snapshot",
         find(pause.learner));
  }
  if (effects.store) store(node, *effects.store);
  if (node.machine->deposed()) {
    note("lighthouse deposed");
    crash(node);
  }
}

void World::on_removal(const LighthouseNode& node, const quorum::Removal& removal) {
  MemberNode& member = find(removal.member);
  note("removed: " + quorum::describe(removal.reason), member);
  if (removal.detail == "rank 1") note("a rank was silent");
  // To a lighthouse that was replaced, all seem silent.
  if (calm_ && &node == stored_lighthouse_ && is_current(member)) {
    throw Violation(text("replica {} was removed without a fault", removal.member.replica));
  }
  // The supervisor kills whom it can reach.
  if (!calm_ && dice_.percent(40))
    scheduler_.after(dice_.up_to(200ms), [this, &member] { crash(member); });
}

// The write may land although its writer has died or frozen meanwhile.
void World::store(LighthouseNode& node, const quorum::ViewRecord& record) {
  const Duration latency = chaos_ && dice_.percent(10) ? 800ms : 5ms;
  scheduler_.after(dice_.up_to(latency), [this, &node, record, latency] {
    const bool swapped = node.store_version++ == store_version_;
    if (swapped) {
      if (record.view.epoch > stored_.view.epoch) check_view(node, record.view);
      if (record.view.ending && !stored_.view.ending) {
        referee_.on_stored(record.view);
        check_ending(*record.view.ending);
      }
      ++store_version_;
      stored_ = record;
      stored_lighthouse_ = &node;
    }
    scheduler_.on(node, dice_.up_to(latency), [this, &node, swapped] {
      node.machine->on_stored(swapped, scheduler_.now());
      flush(node);
    });
  });
}

void World::check_view(LighthouseNode& node, const quorum::View& view) {
  note("view stored", text("(epoch {} at round {} with {} voters, by node {})", view.epoch,
                           view.base.round, view.voters.size(), node.id));
  if (!std::exchange(node.has_led, true) && view.base.round > referee_.newest().round) {
    note("a successor committed a doubtful round");
  }
  if (view.paused && !view.bootstrapping && !view.voters.empty()) note("paused");
  referee_.on_stored(view);
  if (view.voters.empty()) check_loss(view);
  for (const quorum::Voter& voter : view.voters) {
    const MemberNode& member = find(voter.member);
    const bool holds = member.commit_id == view.base ||
                       (member.result && member.commit_id.next(member.result->epoch) == view.base);
    if (!holds && !view.bootstrapping) {
      throw Violation(text("replica {} is a voter without the base", voter.member.replica));
    }
    if (voter.since != view.epoch || view.bootstrapping || stored_.view.bootstrapping) continue;
    note(stored_.view.paused ? "admitted during a pause" : "admitted in a running job", member);
  }
}

void World::check_loss(const quorum::View& view) const {
  if (view.finished || stored_.view.bootstrapping) return;
  for (const quorum::Removal& removal : view.removed) {
    if (removal.reason != Reason::diverged &&
        is_holder(members_.at(removal.member.incarnation - 1))) {
      throw Violation(text("the state was given up although replica {} could have gone on",
                           removal.member.replica));
    }
  }
}

void World::check_ending(Reason reason) const {
  if (reason == Reason::job_over && finished_at_ != referee_.newest()) {
    throw Violation("nothing is lost quietly: the job was called finished, and nobody finished it");
  }
  if (restarts_ && reason != Reason::job_over && reason != Reason::no_majority) {
    throw Violation("the job ended although it could have gone on: " + quorum::describe(reason));
  }
}

void World::crash(LighthouseNode& node) {
  if (!std::exchange(node.alive, false)) return;
  scheduler_.after(dice_.up_to(dice_.percent(80) ? 50ms : 1500ms), [this] {
    const bool served = stored_lighthouse_ != nullptr && stored_lighthouse_->alive;
    if (!served) start_lighthouse();
  });
}

void World::start_member(std::uint32_t replica) {
  MemberNode& node = members_.emplace_back();
  node.id = next_node_++;
  node.member_id = {replica, members_.size()};
  node.model.weights = dice_.any();  // Each starts from a seed of its own.
  node.slow = dice_.percent(30);
  node.machine = std::make_unique<quorum::Member>(
      node.member_id, quorum::JoinRequest{.config = program_.config}, 10min, scheduler_.now());
  current_[replica] = &node;
  note("member started", node);
  tick(node);
}

void World::tick(MemberNode& node) {
  const bool unheard = scheduler_.now() - node.heard > 4 * settings_.heartbeat();
  // Under faults, a member may take long to notice that its lighthouse is an old one.
  if ((node.lighthouse == nullptr || unheard) && (!chaos_ || dice_.percent(30))) {
    node.lighthouse = stored_lighthouse_;
  }
  node.machine->tick(scheduler_.now());
  flush(node);
  scheduler_.on(node, settings_.heartbeat() / 2, [this, &node] { tick(node); });
}

void World::flush(MemberNode& node) {
  if (const auto& state = node.machine->state()) referee_.on_commit_id(*state);
  work(node);

  LighthouseNode* lighthouse = node.lighthouse;
  if (lighthouse == nullptr || !node.alive) return;
  if (auto report = node.machine->take_report(scheduler_.now())) {
    scheduler_.send(node, *lighthouse, [this, lighthouse, report = std::move(*report)] {
      lighthouse->machine->on_report(report, scheduler_.now());
      // Sometimes later, as when the driver reads a batch.
      scheduler_.on(*lighthouse, dice_.percent(70) ? 0ms : 2ms,
                    [this, lighthouse] { flush(*lighthouse); });
    });
  }
}

void World::crash(MemberNode& node) {
  if (!std::exchange(node.alive, false)) return;
  const quorum::MemberId id = node.member_id;
  note("member ended", node);
  // The closed socket and the supervisor's word may each be late or missing.
  if (LighthouseNode* lighthouse = node.lighthouse) {
    if (dice_.percent(60)) {
      scheduler_.send(node, *lighthouse,
                      [lighthouse, id] { lighthouse->machine->on_disconnect(id); });
    }
    if (dice_.percent(60)) {
      scheduler_.on(*lighthouse, dice_.up_to(20ms), [this, lighthouse, id] {
        lighthouse->machine->on_death(id, scheduler_.now());
        flush(*lighthouse);
      });
    }
  }
  scheduler_.after(dice_.up_to(dice_.percent(70) ? 100ms : 2s), [this, &node] {
    const std::uint32_t replica = node.member_id.replica;
    if (restarts_ && current_[replica] == &node) start_member(replica);
  });
}

bool World::is_holder(const MemberNode& node) const {
  return is_current(node) && !node.has_left && !node.machine->dismissal() &&
         stored_.view.index_of(node.member_id);
}

}  // namespace roost::sim
