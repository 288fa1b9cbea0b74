// The primitive collectives of a set of ranks, from a plugin's library or through the host.
#pragma once

#include <ATen/core/Tensor.h>
#include <devicehub/collectives.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <span>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace devicehub::distributed {

using Milliseconds = std::chrono::milliseconds;
using StorePointer = c10::intrusive_ptr<c10d::Store>;
// For the plugin's library, by name.
using Settings = std::map<std::string, std::string>;

struct Membership {
  StorePointer store;  // with a prefix that belongs to this communicator
  int card;
  int rank;
  int size;
  Milliseconds timeout;
  bool pair;
  const Settings& settings;
};

struct Transfer {
  at::Tensor tensor;
  int peer;
  bool sends;
};

enum class Reduce { kAll, kToRoot, kScatter };

// Tensors are flat, in the base format and not empty, and work goes to the current stream.
// collectives.h of the plugin interface describes each function.
class Communicator {
 public:
  explicit Communicator(const Membership& member) : rank(member.rank), size(member.size) {}
  virtual ~Communicator() = default;

  // Whether the calls return only when the other ranks have done their part.
  virtual bool blocks() const = 0;
  // Raises if earlier work has failed.
  virtual void check() = 0;
  virtual bool failure_was_raised() = 0;
  // Empty if the library has none for it.
  virtual std::string name() const { return {}; }

  virtual void broadcast(const at::Tensor& tensor, int root) = 0;
  virtual void all_gather(const at::Tensor& to, const at::Tensor& from) = 0;
  virtual void exchange(std::span<const Transfer> transfers) = 0;
  // These two return false, having done nothing, for what the library lacks.
  virtual bool reduce(Reduce kind, const at::Tensor& to, const at::Tensor& from, dh_reduce_op op,
                      int root) = 0;
  virtual bool all_to_all(const at::Tensor& to, const at::Tensor& from,
                          std::span<const uint64_t> received_bytes,
                          std::span<const uint64_t> sent_bytes) = 0;

  const int rank;
  const int size;
};

using Connect = std::function<std::unique_ptr<Communicator>(const Membership&)>;

// `table` is the address of a dh_collectives_api.
Connect through_library(uintptr_t table);
Connect through_host(std::function<c10::intrusive_ptr<c10d::Backend>(const Membership&)> new_gloo);

}  // namespace devicehub::distributed
