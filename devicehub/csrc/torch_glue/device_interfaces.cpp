// Presents the runtime to torch: the device guard, the accelerator hooks, allocators and graphs.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define DEVICEHUB_HAS_ACCELERATOR_GRAPH
#endif

#include "runtime/allocator.h"
#include "runtime/generator.h"
#include "runtime/host_wait.h"
#include "runtime/pinned.h"
#include "storage/graph.h"
#include "storage/tensors.h"
#include "torch_glue/install.h"

namespace devicehub {
namespace {

Event& event_at(void* event) { return *static_cast<Event*>(event); }

int checked_index(int card) {
  if (card < 0) return thread_state.card;
  if (card >= kMaxCards || !backend.ready[card]) check_card(card);
  return card;
}

c10::DeviceIndex count_or_none() noexcept {
  try {
    return static_cast<c10::DeviceIndex>(card_count());
  } catch (const std::exception& error) {
    TORCH_WARN_ONCE(error.what());
    return 0;
  }
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return count_or_none(); }

  c10::Device getDevice() const override { return device_of(thread_state.card); }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }

  c10::Device exchangeDevice(c10::Device device) const override {
    return device_of(std::exchange(thread_state.card, checked_index(device.index())));
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) thread_state.card = device.index();
  }

  c10::Stream getStream(c10::Device device) const override {
    return Stream::current(checked_index(device.index())).unwrap();
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return Stream{checked_index(device.index()), 0}.unwrap();
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return Stream::next_in_pool(checked_index(device.index()), priority).unwrap();
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool urgent) const override {
    return getNewStream(device, urgent ? -1 : 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const Stream next = Stream::from(stream);
    const Stream previous = Stream::current(next.card);
    thread_state.stream[next.card] = static_cast<uint8_t>(next.index);
    return previous.unwrap();
  }

  bool queryStream(const c10::Stream& stream) const override {
    const bool idle = Stream::from(stream).idle();
    // The program may now read what the work wrote, and only a wait reports its failures.
    if (idle) Stream::from(stream).synchronize();
    return idle;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    note_sync("waiting for a stream");
    Stream::from(stream).synchronize();
  }
  void synchronizeDevice(c10::DeviceIndex card) const override {
    synchronize_card(resolve_card(card));
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    const Stream stream = Stream::from(on);
    if (!*event) *event = new Event(stream.card, flag == c10::EventFlag::BACKEND_DEFAULT);
    event_at(*event).record(stream);
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) event_at(event).block(Stream::from(stream));
  }

  bool queryEvent(void* event) const override {
    const bool done = !event || event_at(event).done();
    if (done) synchronizeEvent(event);
    return done;
  }

  void synchronizeEvent(void* event) const override {
    if (event) event_at(event).synchronize();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before timing between them.");
    return event_at(end).milliseconds_since(event_at(start));
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, Stream::from(stream));
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return Stream::from(stream).exposed_handle();
  }

  // Every dtype works, through the CPU if need be.
  c10::DeviceCapability getDeviceCapability(c10::Device) const override { return {}; }
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return Stream::from(stream).capture();
  }
#endif
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return count_or_none() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex card) const override {
    return card >= 0 && card < kMaxCards && backend.ready[card];
  }

  c10::DeviceIndex deviceCount() const override { return count_or_none(); }
  c10::DeviceIndex getCurrentDevice() const override {
    return device_of(thread_state.card).index();
  }
  void setCurrentDevice(c10::DeviceIndex card) const override { exchangeDevice(card); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex card) const override {
    return exchangeDevice(card);
  }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex card) const override {
    return Guard().exchangeDevice(device_of(card)).index();
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(checked_index(card));
  }

  at::Generator getNewGenerator(c10::DeviceIndex card) const override {
    return new_generator(checked_index(card));
  }

  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

#ifdef DEVICEHUB_HAS_ACCELERATOR_GRAPH
struct AcceleratorGraph final : at::GraphImplInterface {
  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode) override {
    graph.begin(pool.second);
  }
  void capture_end() override { graph.end(); }
  void instantiate() override {}  // a finished capture is ready to launch
  void replay() override { graph.replay(); }
  void reset() override { graph.reset(); }
  c10::MempoolId_t pool() const override { return {0, graph.pool()}; }
  void enable_debug_mode() override { debug_dump(""); }
  void debug_dump(const std::string&) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The graphs of ", backend.name, " cannot be dumped.");
  }

  Graph graph;
};
#endif

}  // namespace

void install_device_interfaces() {
  c10::impl::DeviceGuardImplRegistrar(kDeviceType, new Guard);
  c10::SetAllocator(kDeviceType, device_allocator());
  install_pinned_allocator();
  at::RegisterPrivateUse1HooksInterface(new Hooks);
#ifdef DEVICEHUB_HAS_ACCELERATOR_GRAPH
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kDeviceType, false), [](at::GraphImplArgs) {
    return std::make_unique<AcceleratorGraph>();
  });
#endif
}

}  // namespace devicehub
