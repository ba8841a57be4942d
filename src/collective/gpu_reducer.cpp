#include "collective/gpu_reducer.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <utility>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "collective/launch_order.hpp"

namespace roost::collective {
namespace {

constexpr Duration first_backoff = std::chrono::minutes(5);
constexpr Duration longest_backoff = std::chrono::hours(2);
// The host runs at most twice as many phases ahead, or a launch would block in the driver.
constexpr std::size_t phases_ahead = 8;

struct PeerFellBack {
  std::string reason;
};

std::size_t bytes_sent_by(const std::vector<P2pOp>& ops) {
  std::size_t size = 0;
  for (const P2pOp& op : ops) size += op.direction == P2pOp::Direction::send ? op.memory.size() : 0;
  return size;
}

}  // namespace

NcclSettings NcclSettings::from_environment() {
  NcclSettings settings{.is_allowed = variable("ROOST_NCCL") != "0",
                        .host = std::string(variable("NCCL_HOSTID"))};
  if (std::array<char, HOST_NAME_MAX + 1> name{}; settings.host.empty()) {
    ::gethostname(name.data(), HOST_NAME_MAX);
    settings.host = name.data();
  }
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

// The state of one all-reduce on GPUs.
class GpuReducer::Run {
 public:
  Run(GpuReducer& owner, const ReduceArgs& args, const InputProgress& input, InputWatch& watch,
      const ControlChannel& control)
      : owner_(owner), args_(args), input_(input), watch_(watch), control_(control) {}

  // Exchanges Join messages. Returns why NCCL cannot be used, or an empty string if it can.
  std::string agree() {
    agreement::Join join{{}, device::gpu(owner_.gpu_).facts().identity, owner_.settings_.host};
    for (const auto& [node, vector] : args_.nodes) join.nodes.push_back(node);
    if (control_.ranks > 1) join.version = Nccl::get().version();
    if (communicator_) {
      join.communicator = communicator_->communicator_id();
      join.rank_in_communicator = communicator_->rank();
      join.neighbours = owner_.neighbours_;
      join.sums = owner_.sums_;
    }
    announce(join);
    await_peers([&] { return agreement_.all_have_joined(); });
    return agreement_.reason_against_nccl();
  }

  std::vector<Bytes> sum() {
    const GpuSchedule schedule(control_.rank, agreement_.holdings(), args_, owner_.inbox_);
    if (agreement_.needs_communicator()) connect();
    if (control_.ranks == 1 && communicator_) owner_.abort_communicator();
    if (schedule.phases() > 0) follow(schedule);
    await_peers([&] { return input_is_ready_; });
    announce(agreement::Done{});
    await_peers([&] { return agreement_.all_are_done(); });
    std::vector<Bytes> notes;
    for (const auto& [rank, note] : agreement_.notes()) {
      if (args_.with_notes) notes.push_back(Bytes::copy_of(note));
    }
    return notes;
  }

  bool has_spoiled_nodes() const {
    return has_written_ && std::ranges::any_of(args_.nodes, [&](const auto& node) {
             return node.second.data() == args_.result.data();
           });
  }

 private:
  // The streams keep the order of the work, so the host does not wait for a transfer to end.
  void follow(const GpuSchedule& schedule) {
    device::Stream& own_stream = *owner_.own_stream_;
    device::Stream& stream = communicator_ ? communicator_->stream() : own_stream;
    const auto is_settled = [&] { return !communicator_ || communicator_->is_settled(); };
    // A communicator's first sum sets up its links.
    LaunchOrder* order = input_.order;
    if (order != nullptr && communicator_ && owner_.sums_ == 0)
      std::exchange(order, nullptr)->decline();
    await_gpu(is_settled);
    for (std::size_t phase = 0; phase < schedule.phases(); ++phase) {
      if (order != nullptr) order->awaits_input(schedule.needs(phase));
      await_peers([&] { return input_.size >= schedule.needs(phase); });
      owner_.set_busy(true);
      poll_peers_and_input();  // A stop may have come too early to interrupt anything.
      if (communicator_ && phase % phases_ahead == phases_ahead - 1) {
        await_gpu([&] { return is_settled() && own_stream.is_idle(); });
        own_stream.follow(stream.id());
      }
      stream.follow(input_.stream);
      if (auto ops = schedule.ops(phase); !ops.empty()) {
        for (P2pOp& op : ops) op.peer = rank_in_communicator(op.peer);
        communicator_.value().begin(ops);
        await_gpu(is_settled);
        owner_.note_path("", bytes_sent_by(ops));
      }
      has_written_ = true;
      schedule.sum(phase, stream);
    }
    if (order != nullptr) order->launches_no_more();
    await_gpu([&] { return communicator_ ? communicator_->is_idle() : stream.is_idle(); });
    ++owner_.sums_;
    owner_.set_busy(false);
  }

  void connect() {
    owner_.abort_communicator();
    if (control_.rank == 0)
      announce(agreement::CommunicatorId{Nccl::get().make_communicator_id(owner_.gpu_)});
    await_peers([&] { return agreement_.communicator_id().has_value(); });
    communicator_.emplace(owner_.gpu_, agreement_.communicator_id().value(), control_.rank,
                          control_.ranks, owner_.new_abort_source());
    owner_.sums_ = 0;
    owner_.neighbours_ = agreement_.ranks_on(owner_.settings_.host);
  }

  std::uint32_t rank_in_communicator(std::uint32_t rank) const {
    const agreement::Join& join = agreement_.join_of(rank);
    const bool is_kept = join.communicator == communicator_.value().communicator_id();
    return is_kept ? join.rank_in_communicator : rank;
  }

  void announce(const AgreementMessage& message) {
    control_.broadcast(message);
    agreement_.on_message(control_.rank, message);
  }

  void poll_peers_and_input() {
    control_.poll(agreement_);
    // NOLINTNEXTLINE(*-exception-baseclass)
    if (const auto& reason = agreement_.fallback_reason()) throw PeerFellBack{*reason};
    const bool is_whole =
        watch_.poll() == args_.result.size() && (input_.has_note || !args_.with_notes);
    if (is_whole && !std::exchange(input_is_ready_, true)) {
      announce(agreement::InputReady{std::string(input_.note.chars())});
    }
  }

  // This wait has no timeout, because the lighthouse removes a replica that is late.
  void await_peers(const std::function<bool()>& condition) {
    for (poll_peers_and_input(); !condition(); poll_peers_and_input())
      control_.wait(watch_.is_pending());
  }

  // This wait needs a timeout: if the fabric is down, all ranks wait and none of them looks late.
  // Nor does a peer that hangs, if this rank's backward pass is stuck behind the transfers.
  void await_gpu(const std::function<bool()>& condition) {
    Time since = Clock::now();
    for (poll_peers_and_input(); !condition(); poll_peers_and_input()) {
      const bool holds_up_input = input_.order != nullptr && owner_.is_busy_ && !input_is_ready_;
      if (!holds_up_input && !agreement_.all_inputs_ready()) since = Clock::now();
      if (Clock::now() - since > owner_.settings_.timeout) {
        throw Error(Fault::timeout,
                    text("it made no progress for {} s", in_seconds(owner_.settings_.timeout)));
      }
      control_.wait(true);
    }
  }

  GpuReducer& owner_;
  std::optional<Communicator>& communicator_ = owner_.communicator_;
  const ReduceArgs& args_;
  const InputProgress& input_;
  InputWatch& watch_;
  const ControlChannel& control_;
  NcclAgreement agreement_{control_.ranks};
  bool input_is_ready_ = false;
  bool has_written_ = false;
};

GpuReducer::GpuReducer(int gpu, const NcclSettings& settings)
    : gpu_(gpu),
      settings_(settings),
      own_stream_(device::gpu(gpu).make_stream()),
      inbox_(device::gpu(gpu).allocate(settings.inbox_size)) {
  // Load the kernels now, since loading them during a collective could stall the GPU.
  own_stream_->add({}, {}, {}, 0);
}

GpuReducer::~GpuReducer() {
  try {
    abort_communicator();
  } catch (const Error& error) {
    warn(error.what());
  }
}

std::optional<std::vector<Bytes>> GpuReducer::all_reduce(const ReduceArgs& args,
                                                         const InputProgress& input,
                                                         InputWatch& watch,
                                                         const ControlChannel& control) {
  Run run(*this, args, input, watch, control);
  std::string reason = reason_to_fall_back(control);
  try {
    if (reason.empty()) reason = run.agree();
    if (reason.empty()) return run.sum();
  } catch (const PeerFellBack& fallback_reason) {
    reason = fallback_reason.reason;
  } catch (const Error& error) {
    if (error.kind() != Fault::system && error.kind() != Fault::timeout) {
      abort_unless_idle();
      throw;
    }
    reason = failure_ = error.what();
    // One that has lost ranks may have failed for that alone, and so gets a successor at once.
    if (!communicator_ || communicator_->ranks() == control.ranks) {
      backoff_ = std::clamp(2 * backoff_, first_backoff, longest_backoff);
      next_try_ = Clock::now() + backoff_;
    }
  }
  note_path(reason);
  control.broadcast(agreement::FallBack{reason});
  abort_communicator();
  if (run.has_spoiled_nodes()) throw Error(Fault::aborted, "NCCL failed during an all-reduce");
  return std::nullopt;
}

void GpuReducer::on_new_ranks(bool has_newcomer) {
  next_try_ = {};
  backoff_ = {};
  note_path(std::nullopt);
  // An abort waits for the whole GPU, so it is best done before torch has more work there.
  has_newcomer ? abort_communicator() : abort_unless_idle();
}

// Between two phases it may look idle, and yet have sent what no peer has received.
void GpuReducer::abort_unless_idle() {
  try {
    if (!is_busy_ && (!communicator_ || communicator_->is_idle())) return;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken GPU fails the abort too.
  }
  abort_communicator();
}

std::string GpuReducer::reason_to_fall_back(const ControlChannel& control) const {
  if (control.ranks == 1) return "";
  if (!settings_.is_allowed) return "ROOST_NCCL is 0";
  if (Clock::now() < next_try_) return failure_;
  try {
    Nccl::get();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::stop_source GpuReducer::new_abort_source() {
  const std::scoped_lock lock(mutex_);
  return abort_source_ = {};
}

void GpuReducer::set_busy(bool is_busy) {
  const std::scoped_lock lock(mutex_);
  is_busy_ = is_busy;
}

void GpuReducer::interrupt() {
  const std::scoped_lock lock(mutex_);
  if (is_busy_) abort_source_.request_stop();
}

void GpuReducer::note_path(std::optional<std::string> why_staged, std::size_t sent) {
  const std::scoped_lock lock(mutex_);
  path_ = {std::move(why_staged), path_.nccl_bytes + sent};
}

SumPath GpuReducer::path() const {
  const std::scoped_lock lock(mutex_);
  return path_;
}

void GpuReducer::abort_communicator() {
  set_busy(false);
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
