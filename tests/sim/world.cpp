// The processes of a simulated job, their messages, the view store, and their supervisor.

#include "world.hpp"

#include <algorithm>
#include <iostream>

#include "base/text.hpp"

namespace roost::sim {

using quorum::Reason;

World::World(std::uint64_t seed, bool trace, Coverage& coverage)
    : dice_(seed),
      trace_(trace),
      coverage_(coverage),
      replicas_(1 + dice_.below(6)),
      shares_(replicas_ + dice_.below(10)),
      settings_{.min_replicas = dice_.percent(70) ? 1 : 1 + dice_.below(replicas_),
                .start_replicas = replicas_,
                .start_timeout = 1s,
                .silence_timeout = 500ms,
                .hang_timeout = 1500ms,
                .stall_timeout = 60s} {}

void World::note(const std::string& what, const std::string& detail) {
  ++coverage_[what];
  if (!trace_) return;
  std::cout << text("{:9.4f}  {} {}\n", in_seconds(scheduler_.now() - Time{}), what, detail);
}

void World::start_lighthouse() {
  LighthouseNode& node = lighthouses_.emplace_back();
  node.id = next_node_++;
  node.store_version = store_version_;
  node.machine = std::make_unique<quorum::Lighthouse>(settings_, text("node {}", node.id), stored_,
                                                      scheduler_.now());
  note("lighthouse started", text("as node {}", node.id));
  tick(node);
}

void World::tick(LighthouseNode& node) {
  node.machine->tick(scheduler_.now());
  flush(node);
  scheduler_.on(node, settings_.heartbeat(), [this, &node] { tick(node); });
}

void World::flush(LighthouseNode& node) {
  const auto effects = node.machine->take_effects(scheduler_.now());
  for (const auto& [id, directive] : effects.directives) {
    MemberNode* member = find(id);
    scheduler_.send(node, *member, [this, &node, member, directive] {
      if (member->lighthouse == &node && &node == stored_lighthouse_)
        member->heard = scheduler_.now();
      member->machine->on_directive(directive, scheduler_.now());
      flush(*member);
    });
  }
  for (const quorum::Removal& removal : effects.removals) {
    note("removed: " + quorum::describe(removal.reason), text("({})", removal.member.replica));
    // The supervisor kills whom it can reach.
    MemberNode* member = find(removal.member);
    if (dice_.percent(40)) scheduler_.after(dice_.up_to(200ms), [this, member] { crash(*member); });
  }
  if (effects.store) store(node, *effects.store);
  if (node.machine->deposed()) {
    note("lighthouse deposed");
    crash(node);
  }
}

// The write may land although its writer has died or frozen meanwhile.
void World::store(LighthouseNode& node, const quorum::Record& record) {
  const Duration latency = chaos_ && dice_.percent(10) ? 800ms : 5ms;
  scheduler_.after(dice_.up_to(latency), [this, &node, record, latency] {
    const bool swapped = node.store_version++ == store_version_;
    if (swapped) {
      const quorum::View& view = record.view;
      if (view.epoch > stored_.view.epoch) {
        referee_.on_stored(view);
        if (!std::exchange(node.has_led, true) && view.base.step > referee_.newest_step()) {
          note("a successor committed a doubtful step");
        }
        if (view.epoch > 1 && view.founder && view.base != stored_.view.base) note("founded again");
        note("view stored", text("epoch {} at step {} with {} seats, by node {}", view.epoch,
                                 view.base.step, view.seats.size(), node.id));
      }
      if (view.ending && !stored_.view.ending) check_ending(*view.ending);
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

void World::check_ending(Reason reason) const {
  for (const MemberNode& node : members_) {
    if (!holds_newest(node) || node.has_left) continue;
    throw Violation(text("the job ended ({}) although replica {} could have gone on",
                         quorum::describe(reason), node.member_id.replica));
  }
  if (reason == Reason::job_over && left_at_ != referee_.newest_step()) {
    throw Violation("nothing is lost quietly: the job was called finished, and nobody finished it");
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
  node.weights = dice_.any();  // Each starts from a seed of its own.
  node.machine = std::make_unique<quorum::Member>(node.member_id, quorum::Profile{"", shares_, {}},
                                                  10min, scheduler_.now());
  current_[replica] = &node;
  note("member started", text("for replica {}", replica));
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
  if (const auto& state = node.machine->state()) referee_.check_mark(*state);
  work(node);
  if (node.weights_mark) referee_.check_state(*node.weights_mark, node.weights);

  LighthouseNode* lighthouse = node.lighthouse;
  if (lighthouse == nullptr || !node.alive) return;
  if (const auto report = node.machine->take_report(scheduler_.now())) {
    scheduler_.send(node, *lighthouse, [this, lighthouse, report = *report] {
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
  note("member ended", text("for replica {}", id.replica));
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

MemberNode* World::find(const quorum::MemberId& id) { return &members_.at(id.incarnation - 1); }

bool World::holds_newest(const MemberNode& node) const {
  const auto& state = node.machine->state();
  const auto seat = stored_.view.index_of(node.member_id);
  if (!node.alive || node.machine->dismissed() || !state || !seat) return false;
  // One step behind is enough, since a member that is has voted, and so holds the result.
  return current_.at(node.member_id.replica) == &node &&
         stored_.view.seats[*seat].since <= node.machine->epoch() &&
         state->step + 1 >= referee_.newest_step();
}

}  // namespace roost::sim
