#include "collective/gpu_reducer.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace roost::collective {
namespace {

constexpr Duration first_rest = std::chrono::minutes(5);
constexpr Duration longest_rest = std::chrono::hours(2);

struct DeclinedByPeer {
  std::string reason;
};

std::size_t bytes_sent_by(const std::vector<Move>& moves) {
  std::size_t size = 0;
  for (const Move& move : moves) size += move.way == Move::Way::send ? move.memory.size() : 0;
  return size;
}

}  // namespace

NcclSettings NcclSettings::usual() {
  NcclSettings settings{.is_allowed = variable("ROOST_NCCL") != "0"};
  if (const std::string_view given = variable("ROOST_NCCL_TIMEOUT"); !given.empty()) {
    std::uint32_t seconds = 0;
    if (std::from_chars(given.begin(), given.end(), seconds).ptr != given.end() || seconds == 0) {
      throw Error(Fault::invalid_argument,
                  text("ROOST_NCCL_TIMEOUT is '{}'; give a whole number of seconds", given));
    }
    settings.timeout = std::chrono::seconds(seconds);
    settings.abort_timeout = settings.timeout / 3;
  }
  return settings;
}

// One all-reduce.
class GpuReducer::Run {
 public:
  Run(GpuReducer& owner, const Terms& terms, const Supply& supply, SupplyWatch& watch,
      const Talk& talk)
      : owner_(owner), terms_(terms), supply_(supply), watch_(watch), talk_(talk) {}

  // Returns why NCCL cannot be used, if all ranks know that.
  std::string meet() {
    // NCCL minds two ranks on one GPU only if it takes them to be on one host.
    word::Present present{
        {}, text("{} {}", device::gpu(owner_.gpu_).facts().identity, variable("NCCL_HOSTID"))};
    for (const auto& [node, vector] : terms_.nodes) present.nodes.push_back(node);
    if (talk_.ranks > 1) present.version = Nccl::get().version();
    if (communicator_) present.communicator = communicator_->invitation();
    say(present);
    await_peers([&] { return accord_.all_are_present(); });
    return accord_.obstacle();
  }

  std::vector<Bytes> sum() {
    const GpuSchedule schedule(talk_.rank, accord_.holdings(), terms_, owner_.inbox_);
    if (accord_.needs_communicator()) connect();
    device::Stream& stream = communicator_ ? communicator_->stream() : *owner_.own_stream_;
    const auto is_idle = [&] {
      return communicator_ ? communicator_->is_idle() : stream.is_idle();
    };
    for (std::size_t turn = 0; turn < schedule.turns(); ++turn) {
      await_peers([&] { return written_ >= schedule.needs(turn); });
      if (const auto moves = schedule.moves(turn); !moves.empty()) {
        communicator_.value().begin(moves);
        await_gpu(is_idle);  // A launch behind a move that is stuck could block this thread.
        owner_.note_path("", bytes_sent_by(moves));
      }
      has_written_ = true;
      schedule.sum(turn, stream);
    }
    await_gpu(is_idle);
    await_peers([&] { return is_supplied_; });
    say(word::Done{});
    await_peers([&] { return accord_.all_are_done(); });
    std::vector<Bytes> notes;
    for (const auto& [rank, note] : accord_.notes()) {
      if (terms_.with_notes) notes.push_back(Bytes::copy_of(note));
    }
    return notes;
  }

  bool has_spoiled_nodes() const {
    return has_written_ && std::ranges::any_of(terms_.nodes, [&](const auto& node) {
             return node.second.data() == terms_.result.data();
           });
  }

 private:
  void connect() {
    owner_.disband();
    if (talk_.rank == 0) say(word::Invitation{Nccl::get().invite(owner_.gpu_)});
    await_peers([&] { return accord_.invitation().has_value(); });
    communicator_.emplace(owner_.gpu_, accord_.invitation().value(), talk_.rank, talk_.ranks,
                          owner_.fresh_ending());
    await_gpu([&] { return communicator_.value().is_idle(); });
  }

  void say(const Word& word) {
    talk_.tell_others(word);
    accord_.hear(talk_.rank, word);
  }

  void keep_up() {
    talk_.listen(accord_);
    // NOLINTNEXTLINE(*-exception-baseclass)
    if (const auto& reason = accord_.declined()) throw DeclinedByPeer{*reason};
    written_ = watch_.poll();
    const bool is_whole =
        written_ == terms_.result.size() && (supply_.has_note || !terms_.with_notes);
    if (is_whole && !std::exchange(is_supplied_, true)) {
      say(word::Supplied{std::string(supply_.note.chars())});
    }
  }

  // A replica that is late is the lighthouse's business.
  void await_peers(const std::function<bool()>& condition) {
    for (keep_up(); !condition(); keep_up()) talk_.wait(watch_.is_pending());
  }

  // The lighthouse sees nothing wrong while all wait for a fabric that is down.
  void await_gpu(const std::function<bool()>& condition) {
    Time since = Clock::now();
    for (keep_up(); !condition(); keep_up()) {
      if (!accord_.all_are_supplied()) since = Clock::now();
      if (Clock::now() - since > owner_.settings_.timeout) {
        throw Error(Fault::timeout,
                    text("it made no progress for {} s", in_seconds(owner_.settings_.timeout)));
      }
      talk_.wait(true);
    }
  }

  GpuReducer& owner_;
  std::optional<Communicator>& communicator_ = owner_.communicator_;
  const Terms& terms_;
  const Supply& supply_;
  SupplyWatch& watch_;
  const Talk& talk_;
  Accord accord_{talk_.ranks};
  std::size_t written_ = 0;
  bool is_supplied_ = false;
  bool has_written_ = false;
};

GpuReducer::GpuReducer(int gpu, const NcclSettings& settings)
    : gpu_(gpu),
      settings_(settings),
      own_stream_(device::gpu(gpu).make_stream()),
      inbox_(device::gpu(gpu).allocate(settings.inbox_size)) {
  // Loads the kernels, which could stall the GPU if a collective were running.
  own_stream_->add({}, {}, {}, 0);
}

GpuReducer::~GpuReducer() {
  try {
    disband();
  } catch (const Error& error) {
    warn(error.what());
  }
}

std::optional<std::vector<Bytes>> GpuReducer::all_reduce(const Terms& terms, const Supply& supply,
                                                         SupplyWatch& watch, const Talk& talk) {
  Run run(*this, terms, supply, watch, talk);
  std::string reason = reason_to_decline(talk);
  try {
    if (reason.empty()) reason = run.meet();
    if (reason.empty()) return run.sum();
  } catch (const DeclinedByPeer& declined) {
    reason = declined.reason;
  } catch (const Error& error) {
    if (error.kind() != Fault::system && error.kind() != Fault::timeout) {
      disband();
      throw;
    }
    reason = failure_ = error.what();
    rest_ = std::clamp(2 * rest_, first_rest, longest_rest);
    next_try_ = Clock::now() + rest_;
  }
  note_path(reason);
  talk.tell_others(word::Declined{reason});
  disband();
  if (run.has_spoiled_nodes()) throw Error(Fault::aborted, "NCCL failed during an all-reduce");
  return std::nullopt;
}

void GpuReducer::start_over() {
  next_try_ = {};
  rest_ = {};
  note_path(std::nullopt);
  disband();
}

std::string GpuReducer::reason_to_decline(const Talk& talk) const {
  if (talk.ranks == 1) return "";
  if (!settings_.is_allowed) return "ROOST_NCCL is 0";
  if (Clock::now() < next_try_) return failure_;
  try {
    Nccl::get();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::stop_source GpuReducer::fresh_ending() {
  const std::scoped_lock lock(mutex_);
  return ending_ = {};
}

void GpuReducer::interrupt() {
  const std::scoped_lock lock(mutex_);
  ending_.request_stop();
}

void GpuReducer::note_path(std::optional<std::string> why_staged, std::size_t sent) {
  const std::scoped_lock lock(mutex_);
  path_ = {std::move(why_staged), path_.nccl_bytes + sent};
}

SumPath GpuReducer::path() const {
  const std::scoped_lock lock(mutex_);
  return path_;
}

void GpuReducer::disband() {
  if (!communicator_) {
    own_stream_->finish();
    return;
  }
  try {
    communicator_->abort(settings_.abort_timeout);
  } catch (const Error&) {
    communicator_.reset();
    throw;
  }
  communicator_.reset();
}

}  // namespace roost::collective
