// A `cuda` device for a CPU build of torch. Its memory is the host's and its kernels are the CPU's, but it keeps
// CUDA's rules about devices, has a limited size, and counts what it is asked to do.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <map>
#include <mutex>
#include <set>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::Stream;
using Lock = std::lock_guard<std::mutex>;

namespace simulator {

constexpr DeviceIndex kCards = 8;
constexpr size_t kMappedFrom = 1 << 16;  // such blocks take no memory of the host's until they are written
constexpr int64_t kMostValues = 1 << 15;  // without arithmetic, larger tensors are not computed
constexpr int64_t kMostIndices = 1 << 21;
constexpr size_t kMostBytesZeroed = 1 << 22;  // of a copy to the host that is left out; larger ones are weights

thread_local DeviceIndex current_card = 0;

struct State {
  std::mutex mutex;
  int64_t capacity = 0;
  int64_t allocated = 0;
  int64_t peak = 0;
  bool computes = true;
  bool refuses_waits = false;
  std::map<std::string, int64_t> counts;
  std::set<const void*> pinned;
  std::vector<at::Generator> generators{at::detail::createCPUGenerator()};  // the first is the default
};
State& state = *new State;  // tensors can outlive static objects

void count(const std::string& name, int64_t amount) {
  Lock lock(state.mutex);
  state.counts[name] += amount;
}

void wait_for_device() {
  TORCH_CHECK(!state.refuses_waits, "called a synchronizing CUDA operation");
  count("waits", 1);
}

// Memory

struct Block {
  void* data;
  size_t size;
  bool on_device;
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (!block->on_device) {
    Lock lock(state.mutex);
    state.pinned.erase(block->data);
  }
  if (block->size >= kMappedFrom) {
    munmap(block->data, block->size);
  } else {
    free(block->data);
  }
  if (block->on_device) {
    Lock lock(state.mutex);
    state.allocated -= block->size;
  }
}

void* zeroed(size_t size) {
  if (size < kMappedFrom) {
    return memset(aligned_alloc(64, size), 0, size);
  }
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "the host has no addresses for ", size, " bytes");
  return data;
}

struct Allocator : c10::Allocator {
  bool on_device;  // else it is pinned memory

  explicit Allocator(bool on_device) : on_device(on_device) {}

  c10::DataPtr allocate(size_t asked) override {
    Device device = on_device ? Device(c10::kCUDA, current_card) : Device(c10::kCPU);
    if (asked == 0) {
      return {nullptr, device};
    }
    size_t size = (asked + 511) / 512 * 512;  // as torch's caching allocator rounds
    if (on_device) {
      Lock lock(state.mutex);
      int64_t wanted = state.allocated + size;
      TORCH_CHECK_WITH(OutOfMemoryError, wanted <= state.capacity, "CUDA out of memory. Tried to allocate ", size,
                       " bytes, with ", state.allocated, " of ", state.capacity, " in use.");
      state.allocated = wanted;
      state.peak = std::max(state.peak, wanted);
    }
    auto* block = new Block{zeroed(size), size, on_device};
    if (!on_device) {
      Lock lock(state.mutex);
      state.pinned.insert(block->data);
    }
    return {block->data, block, &release, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override { memcpy(target, source, size); }
};

Allocator device_memory(true);
Allocator pinned_memory(false);

// Work is done at once, so streams and events have nothing to order.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kCards; }
  Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_card = device.index();
    }
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Tensors

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, c10::dtype_or_default(dtype));
}

// The same memory, as a tensor of the CPU's.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  auto* owner = new c10::Storage(tensor.storage());
  auto disown = [](void* context) { delete static_cast<c10::Storage*>(context); };
  c10::DataPtr data(owner->mutable_data(), owner, disown, c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKey::CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

Tensor shape_of(const Tensor& tensor) {
  if (tensor.is_cpu() && tensor.dim() == 0) {
    return tensor;
  }
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

bool is_left_out(const Tensor& tensor) {
  bool holds_indices = tensor.scalar_type() == c10::kLong || tensor.scalar_type() == c10::kInt ||
                       tensor.scalar_type() == c10::kBool;
  return !state.computes && tensor.numel() > (holds_indices ? kMostIndices : kMostValues);
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.is_meta() || target.numel() == 0) {
    return target;
  }
  if (target.is_cuda() && source.is_cuda()) {
    count("operation aten::copy_", 1);
  } else {
    count(target.is_cuda() ? "bytes to the device" : "bytes to the host", target.nbytes());
    if (!non_blocking) {
      wait_for_device();
    }
  }
  if (!is_left_out(target)) {
    on_host(target).copy_(on_host(source));
  } else if (target.is_cpu() && target.nbytes() <= kMostBytesZeroed) {
    target.zero_();
  }
  return target;
}

void resize_storage(const Tensor& tensor, int64_t size) {
  c10::DeviceGuard guard(tensor.device());
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr data = device_memory.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes())) {
    memcpy(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// Operators

// A value with each of its tensors changed.
IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) {
    list.set(at, mapped(list.get(at), change));
  }
  return list;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool needs_no_kernel(const c10::FunctionSchema& schema) {
  static const std::set<std::string> names{"aten::set_", "aten::resize_", "aten::is_set_to"};
  for (const auto& result : schema.returns()) {
    if (result.alias_info() && !is_written(result)) {  // a view
      return true;
    }
  }
  return names.count(schema.name());
}

// An operator on lists may, and then takes its tensors one at a time.
bool mixes_devices_in_lists(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  if (!schema.name().starts_with("aten::_foreach_")) {
    return false;
  }
  bool mixes = false;
  for (const IValue& value : torch::jit::last(stack, schema.arguments().size())) {
    if (value.isTensorList()) {
      for (const Tensor& tensor : value.toTensorVector()) {
        mixes |= !tensor.is_cuda();
      }
    }
  }
  return mixes;
}

bool makes_the_host_wait(const std::string& name) {
  static const std::set<std::string> names{
      "aten::_local_scalar_dense", "aten::nonzero",  "aten::equal",     "aten::bincount",
      "aten::masked_select",       "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
  return names.count(name);
}

struct Call {
  std::optional<Device> device;
  bool is_left_out = false;
  bool sizes_an_output = false;
};

Call examine(const c10::FunctionSchema& schema, const std::vector<IValue>& arguments) {
  Call call;
  for (size_t at = 0; at < arguments.size(); at++) {
    const c10::Argument& argument = schema.arguments()[at];
    bool is_indexing = argument.name() == "indices" && arguments[at].isList();
    mapped(arguments[at], [&](const Tensor& tensor) {
      call.is_left_out |= is_left_out(tensor);
      call.sizes_an_output |= argument.is_out() && tensor.numel() == 0;
      if (is_indexing && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool)) {
        wait_for_device();
      }
      if (tensor.is_cpu() && (tensor.dim() == 0 || is_indexing)) {
        return tensor;
      }
      TORCH_CHECK(tensor.is_cuda() && tensor.device() == call.device.value_or(tensor.device()),
                  "Expected all tensors to be on the same device, but ", schema.name(), " got ", argument.name(),
                  " on ", tensor.device());
      call.device = tensor.device();
      return tensor;
    });
  }
  return call;
}

IValue own_generator(const IValue& given) {
  Lock lock(state.mutex);
  if (given.isNone()) {
    return state.generators.front();
  }
  bool is_own = std::count(state.generators.begin(), state.generators.end(), given.toGenerator());
  TORCH_CHECK(is_own, "Expected a 'cuda' device type for generator but found 'cpu'");
  return given;
}

// Runs any operator with the CPU's kernel, or finds the shapes of its results alone.
void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (needs_no_kernel(schema) || mixes_devices_in_lists(schema, *stack)) {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    return;
  }
  std::vector<IValue> given = torch::jit::pop(*stack, schema.arguments().size());
  if (schema.name() == "aten::record_stream") {
    return;
  }
  Call call = examine(schema, given);
  if (makes_the_host_wait(schema.name())) {
    wait_for_device();
  }
  count("operation " + schema.name(), 1);
  if (call.is_left_out && schema.name() == "aten::equal") {
    stack->emplace_back(true);
    return;
  }

  auto in_place_of = [&](const Tensor& tensor) { return call.is_left_out ? shape_of(tensor) : on_host(tensor); };
  torch::jit::Stack results;
  std::vector<std::pair<Tensor, Tensor>> unsized;  // outputs that the kernel resizes, and their stand-ins
  for (size_t at = 0; at < given.size(); at++) {
    const c10::Argument& argument = schema.arguments()[at];
    if (argument.name() == "generator") {
      results.push_back(own_generator(given[at]));
    } else if (given[at].isDevice()) {
      results.emplace_back(Device(call.is_left_out ? c10::kMeta : c10::kCPU));
    } else if (argument.is_out() && given[at].isTensor() && given[at].toTensor().numel() == 0) {
      const Tensor& output = given[at].toTensor();
      Tensor blank = call.is_left_out ? shape_of(output) : at::detail::empty_cpu(output.sizes(), output.scalar_type());
      unsized.emplace_back(output, blank);
      results.emplace_back(blank);
    } else {
      results.push_back(mapped(given[at], in_place_of));
    }
  }
  bool has_new_results = !std::all_of(schema.returns().begin(), schema.returns().end(), is_written);
  if (!call.is_left_out || has_new_results || call.sizes_an_output) {
    op.redispatchBoxed(DispatchKeySet(call.is_left_out ? DispatchKey::Meta : DispatchKey::CPU), &results);
  }

  auto filled = [&](const Tensor& target, const Tensor& values) {
    if (!values.is_meta()) {
      on_host(target).copy_(values);
    }
    return target;
  };
  auto on_device = [&](const Tensor& values) {
    return filled(empty_strided(values.sizes(), values.strides(), values.scalar_type(), {}, call.device, {}), values);
  };
  for (const auto& [output, values] : unsized) {
    filled(output.resize_(values.sizes()), values);
  }
  for (size_t place = 0; place < schema.returns().size(); place++) {
    const c10::Argument& result = schema.returns()[place];
    if (!is_written(result)) {
      stack->push_back(mapped(results[place], on_device));
      continue;
    }
    for (size_t at = 0; at < given.size(); at++) {
      if (is_written(schema.arguments()[at]) && *schema.arguments()[at].alias_info() == *result.alias_info()) {
        stack->push_back(given[at]);
      }
    }
  }
}

// Has `run` take an operator whole, which torch would otherwise break into others.
void run_whole(std::string name) {
  auto* library = new torch::Library(torch::Library::IMPL, name.substr(0, name.find(':')), DispatchKey::CUDA, "", 0);
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
}

c10::Dict<std::string, int64_t> counts() {
  Lock lock(state.mutex);
  c10::Dict<std::string, int64_t> all;
  for (const auto& [name, amount] : state.counts) {
    all.insert(name, amount);
  }
  return all;
}

}  // namespace simulator

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return simulator::kCards; }
  DeviceIndex deviceCount() const override { return simulator::kCards; }
  DeviceIndex current_device() const override { return simulator::current_card; }
  DeviceIndex getCurrentDevice() const override { return simulator::current_card; }
  Allocator* getPinnedMemoryAllocator() const override { return &simulator::pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(simulator::state.mutex);
    return simulator::state.pinned.count(data) > 0;
  }
  Allocator* getCUDADeviceAllocator() const override { return &simulator::device_memory; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return simulator::state.generators.front(); }
  Generator getNewGenerator(DeviceIndex) const override {
    Lock lock(simulator::state.mutex);
    return simulator::state.generators.emplace_back(detail::createCPUGenerator());
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, simulator::Guard);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&simulator::run>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", simulator::empty);
  library.impl("empty_strided", simulator::empty_strided);
  library.impl("copy_", simulator::copy);
}

TORCH_LIBRARY(simulator, library) {
  using namespace simulator;
  c10::SetAllocator(c10::kCUDA, &device_memory);
  library.def("on_host", on_host);
  library.def("is_left_out", is_left_out);
  library.def("resize_storage", resize_storage);
  library.def("run_whole", run_whole);
  library.def("count", [](std::string name, int64_t amount) { count(name, amount); });
  library.def("counts", counts);
  library.def("wait_for_device", wait_for_device);
  library.def("refuse_waits", [](bool refuses) { state.refuses_waits = refuses; });
  library.def("set_capacity", [](int64_t bytes) { state.capacity = bytes; });
  library.def("set_computes", [](bool computes) { state.computes = computes; });
  library.def("allocated", [] { return state.allocated; });
  library.def("peak", [] { return state.peak; });
  library.def("reset_peak", [] { state.peak = state.allocated; });
  library.def("current_card", []() -> int64_t { return current_card; });
  library.def("set_card", [](int64_t index) { current_card = index; });
  library.def("generator", [] { return state.generators.front(); });
}
