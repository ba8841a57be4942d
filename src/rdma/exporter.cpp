#include "rdma/exporter.hpp"

#include <utility>

#include "base/log.hpp"
#include "base/overloaded.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::rdma {
namespace {

constexpr std::size_t max_pins = 4096;

}  // namespace

Exporter::Exporter(net::EventLoop& loop, const net::Address& address, const net::Token& token,
                   Paths paths)
    : paths_(std::move(paths)),
      listener_(
          loop, address, token,
          {.on_frame = std::bind_front(&Exporter::serve, this),
           .on_broken = [this](const net::LinkPtr& link, const Error&) { clients_.erase(link); },
           .place = std::bind_front(&Exporter::place, this)}) {}

Handle Exporter::expose(Bytes memory, bool writable) {
  Handle handle{listener_.address(), random_id(), memory.size(), writable};
  handle.is_on_gpu = memory.gpu().has_value();
  Buffer buffer{std::move(memory), writable};
  try {
    if (paths_.nic && handle.size > 0) {
      buffer.registration = paths_.nic->expose(buffer.memory, writable);
      handle.registered = buffer.registration->remote;
    }
  } catch (const Error& error) {
    if (!paths_.tcp) throw;
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_warned_, true)) warn(text("using TCP: {}", error.what()));
  }
  const std::scoped_lock lock(mutex_);
  buffers_[handle.key] = std::move(buffer);
  return handle;
}

std::shared_ptr<const Registration> Exporter::withdraw(std::uint64_t key) {
  const std::scoped_lock lock(mutex_);
  const auto withdrawn = buffers_.extract(key);
  return withdrawn ? withdrawn.mapped().registration : nullptr;
}

Bytes Exporter::find(const Range& range, Refusal& refusal) {
  const std::scoped_lock lock(mutex_);
  const auto entry = buffers_.find(range.key);
  refusal = entry == buffers_.end()
                ? Refusal::dropped
                : check_access(range, entry->second.memory.size(), entry->second.writable);
  return refusal == Refusal::none ? entry->second.memory.slice(range.offset, range.size) : Bytes();
}

Bytes Exporter::place(std::string_view head, std::size_t size) {
  const auto request = net::decode<Request>(head);
  const auto* copy = std::get_if<Copy>(&request);
  if (copy == nullptr || copy->range.direction != Direction::write || copy->range.size != size) {
    throw Error(Fault::protocol, "a request came with bytes that are not its own");
  }
  Refusal refusal{};  // It is refused again, and answered, once the bytes have passed.
  const Bytes memory = find(copy->range, refusal);
  return memory.gpu() ? Bytes() : memory;
}

void Exporter::serve(const net::LinkPtr& link, const net::Frame& frame) {
  const auto request = net::decode<Request>(frame.head);
  Reply reply;
  Bytes body;
  std::visit(
      Overloaded{[&](const Hello&) {
                   if (paths_.same_host) reply.process = ProcessInfo::own();
                 },
                 [&](const ConnectQueues& asked) { reply = connect(clients_[link], asked.dialer); },
                 [&](const Copy& asked) { body = copy_by_tcp(asked.range, frame.body, reply); },
                 [&](const Pin& asked) { reply = pin(clients_[link], asked.range); },
                 [&](const Unpin&) { clients_[link].pinned.clear(); },
                 [&](const Drop& drop) { withdraw(drop.key); }},
      request);
  if (!std::holds_alternative<Unpin>(request)) link->send({net::encode(reply), std::move(body)});
}

Bytes Exporter::copy_by_tcp(const Range& range, const Bytes& arrived, Reply& reply) {
  const Bytes memory = find(range, reply.refusal);
  try {
    if (range.direction == Direction::read) return device::on_host(memory);
    if (!memory.gpu()) return {};  // The bytes were received in place.
    if (arrived.size() != memory.size()) throw Error(Fault::protocol, "a write lacks its bytes");
    device::copy(memory, arrived);
  } catch (const Error& error) {
    if (error.kind() != Fault::gpu) throw;
    reply = {.refusal = Refusal::gpu_failed, .error = error.what()};
  }
  return {};
}

Reply Exporter::pin(Client& client, const Range& range) {
  if (client.pinned.size() == max_pins) throw Error(Fault::protocol, "too much is pinned");
  Reply reply;
  const Bytes& memory = client.pinned.emplace_back(find(range, reply.refusal));
  reply.address = reinterpret_cast<std::uintptr_t>(memory.data());
  reply.gpu = memory.gpu();
  try {
    reply.mapping = device::at(memory.gpu()).share(memory);
  } catch (const Error& error) {
    return {.refusal = Refusal::gpu_failed, .error = error.what()};
  }
  return reply;
}

Reply Exporter::connect(Client& client, const QueueAddress& dialer) const {
  if (!paths_.nic) return {.error = paths_.why_no_nic};
  try {
    client.queues.reset();
    client.queues = paths_.nic->make_queue_pair();
    client.queues->connect(dialer);
    return {.queues = client.queues->address()};
  } catch (const Error& error) {
    return {.error = error.what()};
  }
}

}  // namespace roost::rdma
