// A device for Paddle's CPU wheel. Its memory is the host's, and it has no kernels, so Paddle runs each operation
// with the CPU's. What it adds is that Paddle takes it for an accelerator: mixed precision, loss scaling, fleet's own
// pipeline exchange and sharding stage 2 all run.

#include <cstdlib>
#include <cstring>

#include "numbers.h"
#include "paddle/phi/backends/device_base.h"
#include "paddle/phi/backends/device_ext.h"

void AddCollectives(C_DeviceInterface* device);
void AddHalfKernels();

namespace {

constexpr size_t kDevices = 4, kAlignment = 256, kMemory = size_t{8} << 30;
int current_device = 0;

// These convert to any callback with their kind of arguments.
constexpr auto kSucceed = [](auto...) { return C_SUCCESS; };
template <size_t value>
constexpr auto kReport = [](const C_Device, size_t* result) {
  *result = value;
  return C_SUCCESS;
};

C_Status Allocate(const C_Device, void** pointer, size_t size) {
  return posix_memalign(pointer, kAlignment, size) ? C_FAILED : C_SUCCESS;
}

C_Status Free(const C_Device, void* pointer, size_t) {
  free(pointer);
  return C_SUCCESS;
}

C_Status Copy(const C_Device, void* to, const void* from, size_t size) {
  memmove(to, from, size);
  return C_SUCCESS;
}

C_Status CopyOnStream(const C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return Copy(device, to, from, size);
}

void AddMemory(C_DeviceInterface* device) {
  device->device_memory_allocate = device->host_memory_allocate = device->unified_memory_allocate = Allocate;
  device->device_memory_deallocate = device->host_memory_deallocate = device->unified_memory_deallocate = Free;
  device->memory_copy_h2d = device->memory_copy_d2h = device->memory_copy_d2d = Copy;
  device->async_memory_copy_h2d = device->async_memory_copy_d2h = device->async_memory_copy_d2d = CopyOnStream;
  device->device_min_chunk_size = kReport<kAlignment>;
  device->device_max_chunk_size = kReport<size_t{1} << 26>;
  device->device_max_alloc_size = kReport<kMemory>;
  device->device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
    *total = *free = kMemory;
    return C_SUCCESS;
  };
  // Like some real plugins, it tells Python no memory, unless a test asks it to.
  device->get_device_properties = [](const C_Device, void* properties) {
    const char* bytes = getenv("SIMULATOR_MEMORY");
    static_cast<phi::DeviceProp*>(properties)->totalGlobalMem = bytes ? atoll(bytes) : 0;
    return C_SUCCESS;
  };
}

// All work is done at once, so streams and events only need to be distinct.
void AddStreams(C_DeviceInterface* device) {
  device->create_stream = [](const C_Device, C_Stream* stream) {
    *stream = static_cast<C_Stream>(malloc(1));
    return C_SUCCESS;
  };
  device->create_event = [](const C_Device, C_Event* event) {
    *event = static_cast<C_Event>(malloc(1));
    return C_SUCCESS;
  };
  device->destroy_stream = device->query_stream = device->synchronize_stream = kSucceed;
  device->destroy_event = device->query_event = device->synchronize_event = kSucceed;
  device->record_event = device->stream_wait_event = kSucceed;
  device->synchronize_device = kSucceed;
}

// Paddle adds one gradient to another with this.
C_Status AddScaled(const C_Device, C_Stream, C_DataType type, size_t count, float alpha, void* x, float beta, void* y) {
  for (size_t i = 0; i < count; ++i) Store(y, i, type, alpha * Load(x, i, type) + beta * Load(y, i, type));
  return C_SUCCESS;
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static char name[] = "sim";
  params->device_type = params->sub_device_type = name;
  params->pir_default_passes = nullptr;

  C_DeviceInterface* device = params->interface;
  *device = {sizeof(C_DeviceInterface)};
  device->initialize = device->finalize = [] { return C_SUCCESS; };
  device->init_device = device->deinit_device = kSucceed;
  device->get_device_count = [](size_t* count) { return kReport<kDevices>(nullptr, count); };
  device->get_device_list = [](size_t* numbers) {
    for (size_t i = 0; i < kDevices; ++i) numbers[i] = i;
    return C_SUCCESS;
  };
  device->set_device = [](const C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device->get_device = [](const C_Device result) {
    result->id = current_device;
    return C_SUCCESS;
  };
  device->blas_axpby = AddScaled;
  AddMemory(device);
  AddStreams(device);
  AddCollectives(device);
  AddHalfKernels();
}
