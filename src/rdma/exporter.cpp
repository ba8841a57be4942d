#include "rdma/exporter.hpp"

#include <utility>

#include "base/random.hpp"
#include "net/codec.hpp"
#include "rdma/tcp_protocol.hpp"

namespace roost::rdma {

Exporter::Exporter(net::EventLoop& loop, const net::Address& address, const net::Token& token)
    : listener_(loop, address, token,
                {.on_frame = std::bind_front(&Exporter::serve, this),
                 .on_broken = [this](const net::LinkPtr& link, const Error&) { forget(link); }}) {}

Handle Exporter::expose(Bytes memory) {
  Handle handle{listener_.address(), random_id(), memory.size()};
  const std::scoped_lock lock(mutex_);
  buffers_[handle.key].memory = std::move(memory);
  return handle;
}

void Exporter::withdraw(const Handle& handle) {
  const std::scoped_lock lock(mutex_);
  if (const auto buffer = buffers_.extract(handle.key)) {
    for (const auto& reader : buffer.mapped().readers) reader->close();
  }
}

void Exporter::serve(const net::LinkPtr& link, const net::Frame& frame) {
  const auto request = net::decode<ReadRequest>(frame.head);
  const std::scoped_lock lock(mutex_);
  const auto entry = buffers_.find(request.key);
  if (entry == buffers_.end() || request.offset > entry->second.memory.size() ||
      request.size > entry->second.memory.size() - request.offset) {
    link->send({net::encode(ReadReply{false}), {}});
    return;
  }
  Buffer& buffer = entry->second;
  buffer.readers.insert(link);
  link->send({net::encode(ReadReply{true}), buffer.memory.slice(request.offset, request.size)});
}

void Exporter::forget(const net::LinkPtr& link) {
  if (!link->trusted()) return;
  const std::scoped_lock lock(mutex_);
  for (auto& [key, buffer] : buffers_) buffer.readers.erase(link);
}

}  // namespace roost::rdma
