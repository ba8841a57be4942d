#include "collective/circle.hpp"

#include <algorithm>
#include <utility>

#include "base/environment.hpp"

namespace roost::collective {
namespace {

NcclSettings nccl_if(bool may_use) {
  NcclSettings settings = NcclSettings::usual();
  settings.is_allowed &= may_use;
  return settings;
}

}  // namespace

Circle::Circle(const net::Address& address, net::Token token, bool may_use_nccl)
    : exchange_(
          loop_, address, std::move(token), variable("ROOST_SHARED_MEMORY") != "0",
          [this](std::uint64_t epoch, std::uint32_t, const Error&) { abort(epoch); }, {},
          nccl_if(may_use_nccl)) {
  exchange_.start();
}

Circle::~Circle() { loop_.stop(); }

std::uint64_t Circle::epoch() {
  const std::scoped_lock lock(mutex_);
  return stop_.stop_requested() ? 0 : epoch_;
}

void Circle::abort(std::uint64_t epoch) {
  const std::scoped_lock lock(mutex_);
  if (epoch == epoch_) stop_.request_stop();
}

void Circle::join(std::uint64_t epoch, std::vector<Endpoint> ranks) {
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
  exchange_.enter(epoch, std::move(ranks));
}

void Circle::sum(const Bytes& addend, const Bytes& result) {
  const Supply supply{addend.size()};
  Terms terms{ranks_, {{{rank_, rank_ + 1}, addend}}, result};
  try {
    exchange_.all_reduce({{epoch_, ++round_}, 0, rank_, std::move(terms)}, supply,
                         stop_.get_token());
  } catch (const Error&) {
    exchange_.let_go_of_nodes();
    abort(epoch_);
    throw;
  }
}

}  // namespace roost::collective
