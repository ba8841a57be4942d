#include "quorum/driver/lighthouse_server.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::quorum {
namespace {

constexpr int max_claims = 8;
constexpr std::size_t max_events = 1U << 16;

bool is_possible(const JoinRequest& join_request) {
  return join_request.config.shares > 0 && join_request.config.shares <= max_shares &&
         !join_request.ranks.empty() &&
         join_request.ranks.size() == join_request.heal_addresses.size();
}

}  // namespace

LighthouseServer::LighthouseServer(const LighthouseSettings& settings, ViewStore store,
                                   const net::Address& address, const net::Token& token)
    : store_(std::move(store)),
      listener_(loop_, address, token,
                {.on_frame = std::bind_front(&LighthouseServer::on_frame, this),
                 .on_broken = [this](const net::LinkPtr& link, const Error&) { on_broken(link); }}),
      lighthouse_(claim(settings)) {
  listener_.start();
  loop_.every(settings.heartbeat(), [this] {
    lighthouse_.tick(Clock::now());
    if (unstored_) try_to_store();
    flush_soon();
  });
  store_poller_.every(settings.silence_timeout, [this] { look_for_successor(); });
}

LighthouseServer::~LighthouseServer() {
  store_poller_.stop();
  loop_.stop();
}

// Members stay with a lighthouse for as long as it answers, so it has to notice by itself that it
// was replaced. Otherwise the successor would give the members up, and bootstrap a second job
// beside them.
void LighthouseServer::look_for_successor() {
  try {
    loop_.post([this, term = store_.load().record.term] {
      lighthouse_.on_term(term);
      flush_soon();
    });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next write reports it.
  }
}

Lighthouse LighthouseServer::claim(const LighthouseSettings& settings) {
  // A predecessor that is still alive may store a view between the read and the swap.
  for (int attempt = 0; attempt < max_claims; ++attempt) {
    auto [version, record] = store_.load();
    version_ = version;
    Lighthouse lighthouse(settings, std::move(record), Clock::now());
    const bool swapped = swap_in(lighthouse.take_effects(Clock::now()).store.value());
    lighthouse.on_stored(swapped, Clock::now());
    if (swapped) return lighthouse;
  }
  throw Error(Fault::aborted, "another lighthouse keeps writing to this job's view store");
}

void LighthouseServer::report_death(const MemberId& member) {
  loop_.post([this, member] {
    lighthouse_.on_death(member, Clock::now());
    flush_soon();
  });
}

std::optional<LighthouseServer::Event> LighthouseServer::next_event(Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return !events_.empty() || failure_; });
  if (failure_) throw Error(*failure_);
  if (events_.empty()) return std::nullopt;
  Event event = std::move(events_.front());
  events_.pop_front();
  return event;
}

void LighthouseServer::on_frame(const net::LinkPtr& link, const net::Frame& frame) {
  auto report = net::decode<Report>(frame.head);
  if ((report.join_request && !is_possible(*report.join_request)) ||
      members_.emplace(link, report.member).first->second != report.member) {
    throw Error(Fault::protocol, "a member sent an impossible report");
  }
  links_[report.member] = link;
  lighthouse_.on_report(std::move(report), Clock::now());
  flush_soon();
}

void LighthouseServer::on_broken(const net::LinkPtr& link) {
  const auto member = members_.extract(link);
  if (!member) return;
  const auto current = links_.find(member.mapped());
  if (current == links_.end() || current->second != link) return;
  links_.erase(current);
  lighthouse_.on_disconnect(member.mapped());
  flush_soon();
}

void LighthouseServer::flush_soon() {
  if (!std::exchange(flush_posted_, true)) loop_.post([this] { flush(); });
}

void LighthouseServer::flush() {
  flush_posted_ = false;
  auto effects = lighthouse_.take_effects(Clock::now());
  may_be_isolated_ = lighthouse_.may_be_isolated();
  apply_effects(effects);
  if (effects.store) {
    unstored_ = std::move(effects.store);
    try_to_store();
  }
  if (!lighthouse_.deposed()) return;
  if (const std::scoped_lock lock(mutex_); !failure_) deposed_ = true;
  fail({Fault::aborted, "another lighthouse has taken over the job"});
}

void LighthouseServer::apply_effects(const Lighthouse::Effects& effects) {
  for (const auto& [member, directive] : effects.directives) {
    const auto link = links_.find(member);
    if (link != links_.end()) link->second->send({net::encode(directive), {}});
  }
  if (effects.removals.empty() && effects.pauses.empty() && !effects.ending) return;
  const std::scoped_lock lock(mutex_);
  events_.insert(events_.end(), effects.removals.begin(), effects.removals.end());
  events_.insert(events_.end(), effects.pauses.begin(), effects.pauses.end());
  if (effects.ending) events_.emplace_back(*effects.ending);
  while (events_.size() > max_events) events_.pop_front();
  changed_.notify_all();
}

// A write that reported a failure may still have taken effect. The retry then loses against it,
// which deposes this lighthouse and is safe.
void LighthouseServer::try_to_store() {
  try {
    const bool swapped = swap_in(unstored_.value());
    unstored_.reset();
    if (std::exchange(store_unwritable_, false)) report_store_state({});
    lighthouse_.on_stored(swapped, Clock::now());
    flush_soon();
  } catch (const StoreUnwritable& error) {
    if (std::exchange(store_unwritable_, true)) return;
    warn(text("the lighthouse waits until it can store its view: {}", error.what()));
    report_store_state(error.what());
  }
}

bool LighthouseServer::swap_in(const ViewRecord& record) {
  try {
    const bool swapped = store_.compare_and_swap(version_, record);
    ++version_;
    return swapped;
  } catch (const Error& error) {
    throw StoreUnwritable(error);
  }
}

void LighthouseServer::report_store_state(std::string trouble) {
  const std::scoped_lock lock(mutex_);
  events_.emplace_back(std::move(trouble));
  if (events_.size() > max_events) events_.pop_front();
  changed_.notify_all();
}

void LighthouseServer::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

}  // namespace roost::quorum
