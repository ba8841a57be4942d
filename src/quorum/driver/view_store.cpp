#include "quorum/driver/view_store.hpp"

#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::quorum {
namespace {

// This is separate from the protocol's version, since a stored view must outlast an upgrade.
constexpr std::uint32_t record_format = 6;

struct Envelope {
  std::uint32_t format = record_format;
  std::string record;
};

}  // namespace

ViewStore::Stored ViewStore::load() const {
  const auto [version, bytes] = store_->load();
  if (version == 0) return {};
  try {
    const auto envelope = net::decode<Envelope>(bytes);
    if (envelope.format == record_format) {
      return {version, net::decode<ViewRecord>(envelope.record)};
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): reported below, with the place.
  }
  throw Error(Fault::protocol, text("view {} in {} is damaged, or from another version of Roost",
                                    version, store_->name()));
}

bool ViewStore::compare_and_swap(std::uint64_t expected, const ViewRecord& record) const {
  return store_->compare_and_swap(expected, net::encode(Envelope{.record = net::encode(record)}));
}

}  // namespace roost::quorum
