#pragma once

#include <vector>

#include "quorum/job_config.hpp"
#include "scheduler.hpp"

namespace roost::sim {

// A line of a trainer's program.
enum class Op : std::uint8_t {
  entry,    // A joiner can start here.
  step,     // A round whose shares are dealt.
  once,     // A round whose first share is a call without a deadline.
  work,     // A step of the replica's own.
  average,  // An all-reduce outside a round.
  sync,     // A round that is not dealt.
};

// The loop that all trainers of a job run: exact, elastic, DiLoCo's or TorchFT's.
struct Program {
  Program(Dice& dice, std::uint32_t shares) : config{.shares = shares} {
    const std::uint32_t style = dice.below(4);
    if (style < 2) {
      name = style == 0 ? "exact" : "elastic";
      loop = {Op::entry, Op::step, Op::entry, Op::step, Op::entry, Op::step};
    } else if (style == 2) {
      name = "DiLoCo";
      loop = {Op::entry, Op::work, Op::entry, Op::work, Op::sync, Op::entry, Op::work, Op::sync};
      config.striped = false;
    } else {
      name = "TorchFT";
      loop = {Op::entry, Op::work, Op::average, Op::sync};
      config.replays = false;
      config.striped = dice.percent(50);
    }
    config.elastic = style > 0;
    if (config.replays && dice.percent(50)) loop.push_back(Op::once);
    if (config.replays && dice.percent(30)) prologue.push_back(Op::once);
  }

  Op at(std::uint64_t line) const {
    return line < prologue.size() ? prologue[line] : loop[(line - prologue.size()) % loop.size()];
  }
  std::uint64_t start_of_pass(std::uint64_t pass) const {
    return prologue.size() + (pass * loop.size());
  }
  // Most votes are of a sample of the weights.
  bool hashes_all(std::uint64_t line) const {
    return (line + 1 - prologue.size()) % loop.size() == 0;
  }

  const char* name = "";
  quorum::JobConfig config;
  std::vector<Op> prologue;
  std::vector<Op> loop;
  std::uint64_t end = UINT64_MAX;  // The line at which the program ends. It is the start of a pass.
};

}  // namespace roost::sim
