#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "runtime/streams.h"

namespace devicehub {
namespace {

constexpr uint64_t kOffsetStep = 4;
// During a capture a generator stands somewhere else on each replay. A state that is saved then has
// this bit in its offset, which counts from the replay's start, and names the capture in its seed.
constexpr uint64_t kWithinReplay = 1;

void require_no_capture(const char* what) {
  TORCH_CHECK(!capture_of_this_thread(), what,
              " cannot be captured into a graph, whose replays go on from wherever the generator "
              "then is: move it out of the capture.");
}

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  DeviceGenerator(int card, RandomState state)
      : DeviceGenerator(card, std::make_shared<RandomState>(state)) {}
  DeviceGenerator(int card, std::shared_ptr<RandomState> state)
      : GeneratorImpl(device_of(card), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(std::move(state)) {}

  void set_current_seed(uint64_t seed) override {
    require_no_capture("Seeding a generator");
    *state_ = {seed, 0};
  }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t get_offset() const override {
    require_no_capture("Reading a generator's offset");
    return state_->offset;
  }

  void set_offset(uint64_t offset) override {
    require_no_capture("Setting a generator to a state from outside the capture");
    TORCH_CHECK(offset % kOffsetStep == 0, "A generator's offset must be a multiple of 4.");
    state_->offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_->seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(RandomState), "The state of a ", backend.name,
                " generator has ", sizeof(RandomState), " bytes, not ", bytes.numel(),
                ": it is from another device.");
    RandomState state{};
    std::memcpy(&state, bytes.data(), sizeof state);
    if (state.offset % kOffsetStep == kWithinReplay) {
      GraphGenerator* entry = in_capture();
      TORCH_CHECK(entry && entry->id == state.seed,
                  "This state was saved during a graph's capture, so it is another on each replay: "
                  "only the same generator can return to it, within the same capture.");
      entry->increment = state.offset - kWithinReplay;
      return;
    }
    set_offset(state.offset);
    state_->seed = state.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(RandomState)}, at::kByte);
    const GraphGenerator* entry = in_capture();
    const RandomState state =
        entry ? RandomState{entry->id, entry->increment + kWithinReplay} : *state_;
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<DeviceGenerator>(device_.index(), state_);
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    const auto* twin = dynamic_cast<const DeviceGenerator*>(other.get());
    TORCH_CHECK(twin, "Expected a generator of ", backend.name, ", but got one of ",
                other->device(), ".");
    state_ = twin->state_;
  }

  GraphGenerator& entry_in(Capture& capture) const {
    static std::atomic<uint64_t> last_id = 0;
    for (GraphGenerator& entry : capture.generators) {
      if (entry.generator.get<DeviceGenerator>()->state_ == state_) return entry;
    }
    return capture.generators.emplace_back(
        GraphGenerator{at::Generator(graphsafe_get_state()), ++last_id});
  }

 private:
  GraphGenerator* in_capture() const {
    Capture* capture = capture_of_this_thread();
    return capture ? &entry_in(*capture) : nullptr;
  }

  GeneratorImpl* clone_impl() const override {
    require_no_capture("Copying a generator");
    return new DeviceGenerator(device_.index(), *state_);
  }

  std::shared_ptr<RandomState> state_;
};

// A generator's own mutex does not cover others that have its state.
std::mutex& draw_mutex = *new std::mutex;

uint64_t split_mix(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

}  // namespace

at::Generator new_generator(int card) {
  return at::make_generator<DeviceGenerator>(card, RandomState{c10::default_rng_seed_val, 0});
}

const at::Generator& default_generator(int card) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int card = 0; card < kMaxCards; ++card) {
      all->push_back(at::make_generator<DeviceGenerator>(
          card, RandomState{c10::detail::getNonDeterministicRandom(true), 0}));
    }
    return all;
  }();
  return generators.at(card);
}

GraphGenerator& entry_for(Capture& capture, const at::Generator& generator) {
  return generator.get<DeviceGenerator>()->entry_in(capture);
}

uint64_t whole_steps(uint64_t increment) {
  return (increment + kOffsetStep - 1) / kOffsetStep * kOffsetStep;
}

at::Generator generator_or_default(const std::optional<at::Generator>& generator, int card) {
  at::Generator chosen = generator && generator->defined() ? *generator : default_generator(card);
  TORCH_CHECK(chosen.device().type() == kDeviceType, "Expected a '", backend.name,
              "' device type for generator but found '", chosen.device().type(),
              "': use torch.Generator(device='", backend.name, "').");
  return chosen;
}

RandomState draw(const std::optional<at::Generator>& generator, int card, uint64_t increment) {
  at::Generator chosen = generator_or_default(generator, card);
  ++thread_state.observations;
  std::scoped_lock lock(chosen.mutex(), draw_mutex);
  const RandomState state{chosen.current_seed(), chosen.get_offset()};
  chosen.set_offset(state.offset + whole_steps(increment));
  return state;
}

void put_back(const std::optional<at::Generator>& generator, int card, RandomState state) {
  at::Generator chosen = generator_or_default(generator, card);
  std::scoped_lock lock(chosen.mutex(), draw_mutex);
  chosen.set_offset(state.offset);
}

// Fills the whole engine: seeding keeps only 32 bits, so calls would soon repeat each other.
at::Generator cpu_generator_for(RandomState state) {
  uint64_t mixed = split_mix(state.seed) ^ state.offset;
  mixed = split_mix(mixed);
  at::Generator generator = at::detail::createCPUGenerator(mixed);
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& word : data.state_) word = static_cast<uint32_t>(split_mix(mixed));
  engine.set_data(data);
  cpu->set_engine(engine);
  return generator;
}

}  // namespace devicehub
