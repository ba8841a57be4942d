#include "quorum/messages.hpp"

namespace roost::quorum {

std::shared_ptr<const View> announced_view(const JobStatus& status,
                                           std::shared_ptr<const View> own) {
  if (own && own->epoch >= status.epoch) return nullptr;
  if (status.view || !own) return status.view;
  for (const auto& update : status.updates) {
    if (update && update->view.epoch == own->epoch + 1) {
      own = std::make_shared<const View>(apply(*own, *update));
    }
  }
  return own->epoch == status.epoch ? own : nullptr;
}

}  // namespace roost::quorum
