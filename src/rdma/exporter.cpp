#include "rdma/exporter.hpp"

#include <utility>

#include "base/random.hpp"
#include "net/codec.hpp"
#include "rdma/tcp_protocol.hpp"

namespace roost::rdma {

Exporter::Exporter(net::EventLoop& loop, const net::Address& address, const net::Token& token)
    : listener_(loop, address, token, {.on_frame = std::bind_front(&Exporter::serve, this)}) {}

Handle Exporter::expose(Bytes memory) {
  Handle handle{listener_.address(), random_id(), memory.size()};
  const std::scoped_lock lock(mutex_);
  buffers_[handle.key] = std::move(memory);
  return handle;
}

void Exporter::withdraw(const Handle& handle) {
  const std::scoped_lock lock(mutex_);
  buffers_.erase(handle.key);
}

void Exporter::serve(const net::LinkPtr& link, const net::Frame& frame) {
  const auto request = net::decode<ReadRequest>(frame.head);
  const std::scoped_lock lock(mutex_);
  const auto entry = buffers_.find(request.key);
  if (entry == buffers_.end() || request.offset > entry->second.size() ||
      request.size > entry->second.size() - request.offset) {
    link->send({net::encode(ReadReply{false}), {}});
    return;
  }
  link->send({net::encode(ReadReply{true}), entry->second.slice(request.offset, request.size)});
}

}  // namespace roost::rdma
