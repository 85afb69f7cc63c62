// A stand-in for an H100, in place of CUDA's driver and runtime, cuBLAS and cuDNN. Its memory is
// the host's, and its kernels do nothing. It counts what it is asked to do, and refuses what a GPU
// would. Any function that torch calls and that is not here succeeds and does nothing: see
// library.py.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

// Read by name from Python.
extern "C" {
std::atomic<long> stand_in_launches, stand_in_own_launches, stand_in_copies, stand_in_waits,
    stand_in_modules, stand_in_plans;
}

namespace {

constexpr size_t kMemoryBytes = size_t{80} << 30;
// Longer copies are skipped, so that they add no host time and touch no pages.
constexpr size_t kLongestRealCopy = 64 << 10;
constexpr int kMostBlockThreads = 1024, kSharedBytes = 48 << 10, kMostSharedBytes = 227 << 10;

struct State {
  std::mutex mutex;
  std::unordered_map<void*, size_t> allocations;
  std::unordered_set<const void*> own_kernels;
};

// Libraries register their kernels before this one's globals are built, and free after they end.
State& state() {
  static auto* const state = new State;
  return *state;
}

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Launch pushed;
thread_local cudaError_t last_error = cudaSuccess;
// All streams are captured together. The number tells captures apart.
std::atomic<unsigned long long> capture;
std::atomic<uintptr_t> next_handle{0x1000};

template <typename Handle>
void make(Handle* handle) {
  *handle = reinterpret_cast<Handle>(next_handle += 16);
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return kMostBlockThreads;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return kMostSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 228 << 10;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    default:
      return 0;
  }
}

bool is_valid(dim3 grid, dim3 block, size_t shared_bytes) {
  const auto within = [](size_t value, size_t most) { return value >= 1 && value <= most; };
  return within(grid.x, attribute(cudaDevAttrMaxGridDimX)) && within(grid.y, 65535) &&
         within(grid.z, 65535) && within(size_t{block.x} * block.y * block.z, kMostBlockThreads) &&
         shared_bytes <= kMostSharedBytes;
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes) {
  // Ours do not ask for more shared memory than the default.
  const bool is_own = state().own_kernels.count(kernel);
  if (!is_valid(grid, block, shared_bytes) || (is_own && shared_bytes > kSharedBytes)) {
    return last_error = cudaErrorInvalidConfiguration;
  }
  ++stand_in_launches;
  stand_in_own_launches += is_own;
  return cudaSuccess;
}

cudaError_t wait() {
  ++stand_in_waits;
  return capture ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t allocate(void** address, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*address == MAP_FAILED) {
    return last_error = cudaErrorMemoryAllocation;
  }
  const std::lock_guard lock(state().mutex);
  state().allocations[*address] = bytes + 1;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  const std::lock_guard lock(state().mutex);
  if (const auto allocation = state().allocations.extract(address)) {
    munmap(address, allocation.mapped());
  }
  return cudaSuccess;
}

template <typename Result, typename Value>
Result answer(Value* place, std::common_type_t<Value> value) {
  if (place) {
    *place = value;
  }
  return Result{};
}

template <typename Value>
cudaError_t runtime_says(Value* place, std::common_type_t<Value> value) {
  return answer<cudaError_t>(place, value);
}

template <typename Value>
CUresult driver_says(Value* place, std::common_type_t<Value> value) {
  return answer<CUresult>(place, value);
}

} // namespace

// One line for each function reads as the table that this is.
// clang-format off
extern "C" {

// The device.
cudaError_t cudaGetDeviceCount(int* count) { return runtime_says(count, 1); }
cudaError_t cudaGetDevice(int* device) { return runtime_says(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return runtime_says(version, 13020); }
cudaError_t cudaRuntimeGetVersion(int* version) { return runtime_says(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return runtime_says(value, attribute(which));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  std::strcpy(device->name, "stand-in for an H100");
  device->totalGlobalMem = kMemoryBytes;
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = kMostBlockThreads;
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->regsPerBlock = device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->sharedMemPerBlock = kSharedBytes;
  device->sharedMemPerBlockOptin = kMostSharedBytes;
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int dim = 0; dim < 3; ++dim) {
    device->maxThreadsDim[dim] = attribute(cudaDevAttrMaxBlockDimX + dim);
    device->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
  }
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorStreamCaptureUnsupported ? "a wait for the GPU under capture"
                                                    : "the stand-in refused a call";
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return runtime_says(
      status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Memory.
cudaError_t cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes); }
cudaError_t cudaMallocHost(void** address, size_t bytes) { return allocate(address, bytes); }
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes);
}
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_says(free, *total = kMemoryBytes);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return runtime_says(attributes, {});
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  ++stand_in_copies;
  std::memmove(to, from, bytes <= kLongestRealCopy ? bytes : 0);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait();
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  ++stand_in_copies;
  std::memset(to, value, bytes <= kLongestRealCopy ? bytes : 0);
  return cudaSuccess;
}

// Streams, events and graphs.
cudaError_t cudaDeviceSynchronize() { return wait(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return runtime_says(greatest, -5);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* value) { return runtime_says(value, 0); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return make(stream), cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return make(stream), cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return make(event), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return make(event), cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return runtime_says(ms, 1); }
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return capture = ++next_handle, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return capture = 0, make(graph), cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return runtime_says(status, capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t*,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  runtime_says(id, capture);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return runtime_says(count, 1);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return make(graph), cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return make(graph), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return ++stand_in_launches, cudaSuccess; }

// Kernels that nvcc compiled. The names with underscores are those that its generated code calls.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  if (std::strstr(name, "row_copy_kernel")) {
    state().own_kernels.insert(kernel);
  }
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, CUstream_st* stream) {
  return pushed = {grid, block, shared, stream}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared_bytes;
  return runtime_says(static_cast<cudaStream_t*>(stream), pushed.stream);
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return runtime_says(handle, kernel);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernel(
    const void* kernel, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  return launch(kernel, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* kernel, void**) {
  return launch(kernel, given->gridDim, given->blockDim, given->dynamicSmemBytes);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = kMostBlockThreads;
  kernel->binaryVersion = kernel->ptxVersion = 90;
  kernel->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void*, int, size_t, unsigned) {
  return runtime_says(blocks, 2);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return runtime_says(blocks, 2);
}

// The driver, which Triton calls. Libraries that hold a runtime of their own must find no GPU.
CUresult cuInit(unsigned) { return CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return driver_says(version, 13020); }
CUresult cuDeviceGetCount(int* count) { return driver_says(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return driver_says(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return driver_says(device, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return driver_says(value, attribute(which));
}
CUresult cuGetErrorString(CUresult, const char** text) {
  return driver_says(text, "the stand-in refused a call");
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_says(context, reinterpret_cast<CUcontext>(&state()));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return driver_says(is_active, 1);
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return driver_says(status, capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return ++stand_in_modules, make(module), CUDA_SUCCESS;
}
CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleLoadDataEx(CUmodule* module, const void*, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, nullptr);
}
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) {
  return make(kernel), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  const int registers = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return driver_says(
      value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kMostBlockThreads : registers);
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    return driver_says(static_cast<CUdeviceptr*>(value), address);
  }
  const bool is_type = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  return driver_says(is_type ? static_cast<int*>(value) : nullptr, CU_MEMORYTYPE_DEVICE);
}
CUresult cuPointerGetAttributes(
    unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr address) {
  for (unsigned index = 0; index < count; ++index) {
    cuPointerGetAttribute(values[index], which[index], address);
  }
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(
    CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared, CUstream, void**, void**) {
  const bool is_refused = launch(kernel, {x, y, z}, {block_x, block_y, block_z}, shared);
  return is_refused ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* given, CUfunction kernel, void**, void**) {
  return cuLaunchKernel(
      kernel, given->gridDimX, given->gridDimY, given->gridDimZ, given->blockDimX, given->blockDimY,
      given->blockDimZ, given->sharedMemBytes, nullptr, nullptr, nullptr);
}

// cuBLAS and cuDNN, whose headers a toolkit need not have. Parameters that are not read are left out.
int cublasCreate_v2(void** handle) { return make(handle), 0; }
int cublasLtCreate(void** handle) { return make(handle), 0; }
int cublasGemmEx() { return ++stand_in_launches, 0; }
int cublasGemmStridedBatchedEx() { return ++stand_in_launches, 0; }
int cublasSgemm_v2() { return ++stand_in_launches, 0; }
int cublasSgemmStridedBatched() { return ++stand_in_launches, 0; }
int cublasLtMatmul() { return ++stand_in_launches, 0; }
int cublasLtMatmulAlgoGetHeuristic(
    void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  constexpr size_t kResultBytes = 96;
  std::memset(result, 0, kResultBytes);
  return answer<int>(count, 1);
}
int cudnnCreate(void** handle) { return make(handle), 0; }
int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  constexpr int kExecutionPlan = 5;
  stand_in_plans += type == kExecutionPlan;
  return make(descriptor), 0;
}
// Every graph has one engine, which needs no workspace and has nothing to note.
int cudnnBackendGetAttribute(void*, int name, int type, int64_t most, int64_t* count, void* values) {
  constexpr int kHeuristicResults = 202, kInt64 = 3, kInt32 = 23;
  answer<int>(count, name == kHeuristicResults);
  if (most > 0 && (type == kInt64 || type == kInt32)) {
    std::memset(values, 0, type == kInt64 ? sizeof(int64_t) : sizeof(int32_t));
  }
  return 0;
}
int cudnnBackendExecute() { return ++stand_in_launches, 0; }

} // extern "C"
// clang-format on
