// A Paddle device plug-in, "sim", whose memory is the host's and whose kernels fall back to the CPU.
// Paddle treats it as an accelerator, so tests reach the code that a CPU never runs.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "paddle/phi/backends/device_ext.h"

static thread_local int current = 0;

static size_t cards() {
  const char* count = std::getenv("SIM_CARDS");
  return count ? std::atoi(count) : 1;
}

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("sim");
  params->sub_device_type = const_cast<char*>("v1");
  C_DeviceInterface& d = *params->interface;
  std::memset(&d, 0, sizeof d);
  d.size = sizeof d;

  // Every call finishes before it returns, so streams and events have nothing to do.
  auto nothing = [](auto...) { return C_SUCCESS; };
  d.init_device = d.deinit_device = d.synchronize_device = nothing;
  d.destroy_stream = d.synchronize_stream = nothing;
  d.destroy_event = d.synchronize_event = d.query_event = nothing;
  d.record_event = d.stream_wait_event = nothing;
  d.create_stream = [](C_Device, C_Stream* out) { return *out = nullptr, C_SUCCESS; };
  d.create_event = [](C_Device, C_Event* out) { return *out = nullptr, C_SUCCESS; };

  d.set_device = [](C_Device device) { return current = device->id, C_SUCCESS; };
  d.get_device = [](C_Device device) { return device->id = current, C_SUCCESS; };
  d.get_device_count = [](size_t* count) { return *count = cards(), C_SUCCESS; };
  d.get_device_list = [](size_t* ids) { return std::iota(ids, ids + cards(), 0), C_SUCCESS; };
  d.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 64, C_SUCCESS; };
  d.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t{8} << 30, C_SUCCESS;
  };

  d.device_memory_allocate = d.host_memory_allocate = [](C_Device, void** out, size_t size) {
    return posix_memalign(out, 64, size) ? C_FAILED : C_SUCCESS;
  };
  d.device_memory_deallocate = d.host_memory_deallocate = [](C_Device, void* memory, size_t) {
    return std::free(memory), C_SUCCESS;
  };
  d.memory_copy_h2d = d.memory_copy_d2h = d.memory_copy_d2d =
      [](C_Device, void* to, const void* from, size_t size) {
        return std::memmove(to, from, size), C_SUCCESS;
      };
}
