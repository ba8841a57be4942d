#ifdef ROOST_VERBS

#include <poll.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "base/random.hpp"
#include "base/text.hpp"
#include "rdma/verbs.hpp"

namespace roost::rdma {
namespace {

constexpr int queue_depth = 32;
// Far below what cards take, so that the caller is asked now and then whether it still waits.
constexpr std::size_t posted_piece = std::size_t{4} << 20;
constexpr int check_ms = 20;
constexpr int max_reads_at_once = 16;

class VerbsQueuePair final : public QueuePair {
 public:
  explicit VerbsQueuePair(std::shared_ptr<VerbsNic> nic)
      : nic_(std::move(nic)),
        events_(owned(verbs_.create_comp_channel(port_.context.get()), verbs_.destroy_comp_channel,
                      "make a completion channel")),
        completions_(
            owned(verbs_.create_cq(port_.context.get(), queue_depth, nullptr, events_.get(), 0),
                  verbs_.destroy_cq, "make a completion queue")),
        queues_(create()) {
    // NOLINTNEXTLINE(*-invalid-enum-default-initialization): the mask leaves the MTU out.
    modify({.qp_state = IBV_QPS_INIT,
            .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            .pkey_index = fabric_.partition_key_index,
            .port_num = port_.number},
           IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  }

  QueueAddress address() const override {
    return {queues_->qp_num,
            first_packet_,
            port_.facts.lid,
            port_.gid.global.subnet_prefix,
            port_.gid.global.interface_id,
            static_cast<std::uint8_t>(port_.facts.active_mtu),
            static_cast<std::uint8_t>(std::min(port_.limits.max_qp_rd_atom, max_reads_at_once)),
            port_.facts.link_layer == IBV_LINK_LAYER_ETHERNET ||
                (port_.facts.flags & IBV_QPF_GRH_REQUIRED) != 0};
  }

  void connect(const QueueAddress& other) override {
    ibv_ah_attr way{.dlid = other.lid, .sl = fabric_.service_level, .port_num = port_.number};
    if (address().needs_gid || other.needs_gid || other.subnet != address().subnet) {
      way.is_global = 1;
      way.grh = {
          .sgid_index = port_.gid_index, .hop_limit = 255, .traffic_class = fabric_.traffic_class};
      way.grh.dgid.global = {other.subnet, other.interface};
    }
    modify(
        {.qp_state = IBV_QPS_RTR,
         .path_mtu = static_cast<ibv_mtu>(std::clamp<int>(other.mtu, IBV_MTU_256, address().mtu)),
         .rq_psn = other.first_packet,
         .dest_qp_num = other.number,
         .ah_attr = way,
         .max_dest_rd_atomic = address().reads_served,
         .min_rnr_timer = 12},
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER);
    const int reads = std::min<int>(other.reads_served, port_.limits.max_qp_init_rd_atom);
    // NOLINTNEXTLINE(*-invalid-enum-default-initialization)
    modify({.qp_state = IBV_QPS_RTS,
            .sq_psn = first_packet_,
            .max_rd_atomic = static_cast<std::uint8_t>(reads),
            .timeout = fabric_.timeout,
            .retry_cnt = fabric_.retries,
            .rnr_retry = 7},
           IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
               IBV_QP_RNR_RETRY);
  }

  void run(std::span<const Transfer> transfers, const std::function<void()>& check) override {
    std::vector<std::shared_ptr<const Registration>> locals;
    locals.reserve(transfers.size());
    for (const Transfer& each : transfers) {
      const bool is_written = each.direction == Direction::read;
      locals.push_back(each.local.empty() ? nullptr : nic_->cover(each.local, is_written));
    }
    try {
      const std::size_t piece = std::min<std::size_t>(posted_piece, port_.facts.max_msg_sz);
      for (std::size_t index = 0; index < transfers.size(); ++index) {
        const std::size_t size = transfers[index].local.size();
        for (std::size_t done = 0; done < std::max<std::size_t>(size, 1); done += piece) {
          while (posted_ == queue_depth) await_completions(check);
          post(transfers[index], locals[index].get(), done, std::min(piece, size - done));
        }
      }
      while (posted_ > 0) await_completions(check);
    } catch (...) {
      queues_.reset();  // Before the registrations end.
      throw;
    }
  }

 private:
  Owned<ibv_qp> create() const {
    ibv_qp_init_attr shape{
        .send_cq = completions_.get(),
        .recv_cq = completions_.get(),
        .cap = {.max_send_wr = queue_depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
        .sq_sig_all = 1};
    return owned(verbs_.create_qp(nic_->domain(), &shape), verbs_.destroy_qp, "make a queue pair");
  }

  void modify(ibv_qp_attr attributes, int mask) const {
    errno = verbs_.modify_qp(queues_.get(), &attributes, mask | IBV_QP_STATE);
    if (errno != 0) throw system_error(text("connect a queue pair of {}", nic_->name()));
  }

  void post(const Transfer& transfer, const Registration* local, std::size_t done,
            std::size_t size) {
    ibv_sge piece{};
    ibv_send_wr work{.opcode = transfer.direction == Direction::read ? IBV_WR_RDMA_READ
                                                                     : IBV_WR_RDMA_WRITE};
    if (local != nullptr) {
      const auto within = static_cast<std::size_t>(transfer.local.data() - local->memory.data());
      piece = {local->remote.address + within + done, static_cast<std::uint32_t>(size),
               local->local_key};
      const RemoteMemory& remote = transfer.remote.registered.value();
      work.sg_list = &piece;
      work.num_sge = 1;
      work.wr.rdma = {remote.address + transfer.offset + done, remote.key};
    }
    ibv_send_wr* refused = nullptr;
    errno = ibv_post_send(queues_.get(), &work, &refused);
    if (errno != 0) throw system_error(text("give work to {}", nic_->name()));
    ++posted_;
  }

  void await_completions(const std::function<void()>& check) {
    check();
    if (take_completions()) return;
    ibv_req_notify_cq(completions_.get(), 0);
    if (take_completions()) return;
    pollfd event{events_->fd, POLLIN, 0};
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    if (::poll(&event, 1, check_ms) > 0 &&
        verbs_.get_cq_event(events_.get(), &queue, &context) == 0) {
      verbs_.ack_cq_events(queue, 1);
    }
  }

  bool take_completions() {
    std::array<ibv_wc, queue_depth> done{};
    const int count = ibv_poll_cq(completions_.get(), queue_depth, done.data());
    if (count < 0) throw Error(Fault::system, text("{} has failed", nic_->name()));
    for (const ibv_wc& each : std::span(done.data(), static_cast<std::size_t>(count))) {
      if (each.status == IBV_WC_SUCCESS) continue;
      throw Error(Fault::disconnected,
                  text("{} reports '{}'", nic_->name(), verbs_.wc_status_str(each.status)));
    }
    posted_ -= count;
    return count > 0;
  }

  const VerbsLibrary& verbs_ = VerbsLibrary::get();
  std::shared_ptr<VerbsNic> nic_;
  const VerbsPort& port_ = nic_->port();
  const FabricSettings& fabric_ = port_.fabric;
  Owned<ibv_comp_channel> events_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> queues_;
  std::uint32_t first_packet_ = random_id() & 0xffffffU;
  int posted_ = 0;
};

}  // namespace

std::unique_ptr<QueuePair> VerbsNic::make_queue_pair() {
  return std::make_unique<VerbsQueuePair>(shared_from_this());
}

}  // namespace roost::rdma

#endif
