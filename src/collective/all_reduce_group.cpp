#include "collective/all_reduce_group.hpp"

#include <algorithm>
#include <utility>

#include "base/environment.hpp"

namespace roost::collective {
namespace {

NcclSettings nccl_if(bool may_use) {
  NcclSettings settings = NcclSettings::from_environment();
  settings.is_allowed &= may_use;
  return settings;
}

}  // namespace

AllReduceGroup::AllReduceGroup(const net::Address& address, net::Token token, bool may_use_nccl)
    : all_reducer_(
          loop_, address, std::move(token), variable("ROOST_SHARED_MEMORY") != "0",
          [this](std::uint64_t epoch, std::uint32_t, const Error&) { abort(epoch); }, {},
          nccl_if(may_use_nccl)) {
  all_reducer_.start();
}

AllReduceGroup::~AllReduceGroup() { loop_.stop(); }

std::uint64_t AllReduceGroup::epoch() {
  const std::scoped_lock lock(mutex_);
  return stop_.stop_requested() ? 0 : epoch_;
}

void AllReduceGroup::abort(std::uint64_t epoch) {
  const std::scoped_lock lock(mutex_);
  if (epoch == epoch_) stop_.request_stop();
}

void AllReduceGroup::join(std::uint64_t epoch, const std::vector<Endpoint>& ranks) {
  const auto own = std::ranges::find(ranks, endpoint().id, &Endpoint::id);
  ROOST_ASSERT(own != ranks.end());
  rank_ = static_cast<std::uint32_t>(own - ranks.begin());
  ranks_ = static_cast<std::uint32_t>(ranks.size());
  round_ = 0;
  {
    const std::scoped_lock lock(mutex_);
    epoch_ = epoch;
    stop_ = {};
  }
  all_reducer_.enter(epoch, ranks);
}

void AllReduceGroup::sum(const Bytes& addend, const Bytes& result) {
  const InputProgress input{addend.size()};
  ReduceArgs args{ranks_, {{{rank_, rank_ + 1}, addend}}, result};
  try {
    all_reducer_.all_reduce({{epoch_, ++round_}, 0, rank_, std::move(args)}, input,
                            stop_.get_token());
  } catch (const Error&) {
    all_reducer_.release_inputs();
    abort(epoch_);
    throw;
  }
}

}  // namespace roost::collective
