#include "heal/snapshot.hpp"

#include "base/text.hpp"
#include "device/device.hpp"
#include "net/codec.hpp"
#include "rdma/reader.hpp"

namespace roost::heal {
namespace {

constexpr Duration idle_timeout = std::chrono::minutes(1);

struct Index {
  quorum::Mark state;
  std::vector<rdma::Handle> parts;
};

}  // namespace

Offer::Offer(rdma::Exporter& exporter, const quorum::Mark& state, const Parts& parts)
    : exporter_(exporter) {
  for (const Bytes& part : parts) handles_.push_back(exporter.expose(part));
  handles_.push_back(exporter.expose(Bytes::copy_of(net::encode(Index{state, handles_}))));
}

Offer::~Offer() {
  for (const rdma::Handle& handle : handles_) exporter_.withdraw(handle);
}

Parts pull(net::EventLoop& loop, const net::Token& token, const rdma::Handle& offer,
           const quorum::Mark& state, const std::stop_token& stop) {
  net::check_frame_size(offer.size, 0);
  rdma::Reader reader(loop, offer.address, token, idle_timeout);
  const Bytes listing = Bytes::allocate(offer.size);
  reader.read({{offer, listing}}, stop);
  const auto index = net::decode<Index>(listing.chars());
  if (index.state != state) {
    throw Error(Fault::protocol, text("the donor's snapshot, of step {}, is not the state of step "
                                      "{} that the lighthouse named",
                                      index.state.step, state.step));
  }

  Parts parts;
  std::vector<rdma::Read> reads;
  for (const rdma::Handle& handle : index.parts) {
    parts.push_back(device::cpu().allocate(handle.size));
    reads.push_back({handle, parts.back()});
  }
  reader.read(reads, stop);
  return parts;
}

}  // namespace roost::heal
