#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <condition_variable>
#include <mutex>

#include "bindings/blocks.hpp"
#include "bindings/support.hpp"
#include "net/codec.hpp"
#include "rdma/block_read.hpp"
#include "rdma/fabric.hpp"
#include "rdma/same_host.hpp"
#include "rdma/transfer_engine.hpp"

namespace roost::bindings {
namespace {

// Python keeps exposed memory alive, since no native thread may take the GIL to let it go. This
// tells it when it need not any more.
class Releases {
 public:
  void add(std::uint64_t key) {
    const std::scoped_lock lock(mutex_);
    keys_.push_back(key);
    added_.notify_one();
  }

  std::vector<std::uint64_t> await() {
    std::unique_lock lock(mutex_);
    added_.wait(lock, [&] { return !keys_.empty(); });
    return std::exchange(keys_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable added_;
  std::vector<std::uint64_t> keys_;
};

// Its GPU, its address and its size.
using MemoryTuple = std::tuple<std::optional<int>, std::uintptr_t, std::size_t>;

Bytes bytes_at(const MemoryTuple& memory, std::shared_ptr<void> owner = nullptr) {
  const auto& [gpu, address, size] = memory;
  auto* const start = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  return Bytes::at(gpu, std::move(owner), {start, size});
}

// Whether it writes, the buffer, the local memory, and the offset in the buffer.
using TransferTuple = std::tuple<bool, rdma::Handle, MemoryTuple, std::uint64_t>;

rdma::Transfer transfer_from(const TransferTuple& given) {
  const auto& [writes, handle, local, offset] = given;
  return {writes ? rdma::Direction::write : rdma::Direction::read, handle, bytes_at(local), offset};
}

// The fields of a BlockRead.
using BlockReadTuple = std::tuple<rdma::Handle, std::uint64_t, BlockPair, BlockPair, MemoryTuple,
                                  BlockPair, std::size_t>;

std::vector<rdma::Transfer> transfers_from(const std::vector<BlockReadTuple>& reads) {
  std::vector<rdma::Transfer> transfers;
  for (const auto& [handle, offset, held, part, local, target, element_size] : reads) {
    const rdma::BlockRead read{handle,           offset,          block_from(held),
                               block_from(part), bytes_at(local), block_from(target),
                               element_size};
    read.add_transfers(transfers);
  }
  return transfers;
}

// Valid while the caller holds a memoryview of it.
std::uintptr_t address_of(nb::handle view) {
  if (!PyMemoryView_Check(view.ptr())) throw nb::type_error("it must be a memoryview");
  return reinterpret_cast<std::uintptr_t>(PyMemoryView_GET_BUFFER(view.ptr())->buf);
}

}  // namespace

void bind_rdma(nb::module_& module) {
  using rdma::TransferEngine;
  module.def("address_of", &address_of);
  module.def("admit_descendants_of", &rdma::admit_descendants_of);
  module.def("check_fabric_settings", [] { rdma::FabricSettings::usual(); });
  module.def("can_copy_between_processes", [] { return rdma::ProcessInfo::own().is_accessible(); });

  nb::enum_<rdma::Path>(module, "Path")
      .value("SAME_HOST", rdma::Path::same_host)
      .value("IBVERBS", rdma::Path::verbs)
      .value("TCP", rdma::Path::tcp);

  nb::class_<rdma::Paths>(module, "Paths")
      .def_static("usual", &rdma::Paths::usual, nb::arg("nic"), nb::arg("gpu") = nb::none(),
                  ReleaseGil())
      .def_prop_ro("nic",
                   [](const rdma::Paths& self) {
                     return self.nic ? std::optional(self.nic->name()) : std::nullopt;
                   })
      .def_ro("why_no_nic", &rdma::Paths::why_no_nic)
      .def_rw("tcp", &rdma::Paths::tcp);

  nb::class_<rdma::Handle>(module, "BufferHandle")
      .def_ro("key", &rdma::Handle::key)
      .def_ro("size", &rdma::Handle::size)
      .def_ro("writable", &rdma::Handle::writable)
      .def_prop_ro("is_registered",
                   [](const rdma::Handle& self) { return self.registered.has_value(); })
      .def("__getstate__", [](const rdma::Handle& self) { return to_python(net::encode(self)); })
      .def("__setstate__", [](rdma::Handle* self, const nb::bytes& state) {
        new (self) rdma::Handle(net::decode<rdma::Handle>(chars_of(state)));
      });

  // These two are never freed: their threads run until the process ends, and not in its forks.
  nb::class_<Releases>(module, "Releases")
      .def_static(
          "make", [] { return new Releases; }, nb::rv_policy::reference)
      .def("wait", &Releases::await, ReleaseGil());

  nb::class_<TransferEngine>(module, "TransferEngine")
      .def_static(
          "open",
          [](const net::Address& address, const std::vector<net::Token>& tokens,
             const rdma::Paths& paths) {
            const net::Token token{tokens.at(0).secret, convert_each(tokens, &net::Token::secret)};
            return new TransferEngine(address, token, paths);
          },
          nb::rv_policy::reference)
      .def_prop_ro("paths", &TransferEngine::paths)
      .def("expose",
           [](TransferEngine& self, const MemoryTuple& memory, bool writable, Releases& releases,
              std::uint64_t key) {
             const WithoutGil released;
             const std::shared_ptr<void> owner(
                 &releases, [key](void* to) { static_cast<Releases*>(to)->add(key); });
             return self.expose(bytes_at(memory, owner), writable);
           })
      .def(
          "run",
          [](TransferEngine& self, const std::vector<TransferTuple>& transfers, double timeout) {
            return self.run(convert_each(transfers, transfer_from), to_duration(timeout));
          },
          ReleaseGil())
      .def(
          "read_blocks",
          [](TransferEngine& self, const std::vector<BlockReadTuple>& reads, double timeout) {
            self.run(transfers_from(reads), to_duration(timeout));
          },
          ReleaseGil())
      .def(
          "drop",
          [](TransferEngine& self, const rdma::Handle& handle, double timeout) {
            self.drop(handle, to_duration(timeout));
          },
          ReleaseGil());
}

}  // namespace roost::bindings
