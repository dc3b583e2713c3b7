// The kernels in this binary. Each generated translation unit adds its own while the library loads.
#pragma once

namespace gpuconv {

struct KernelEntry {
  KernelEntry(const char* name, const void* function) : name(name), function(function), next(first) { first = this; }

  const char* name;
  const void* function;
  const KernelEntry* next;
  static inline const KernelEntry* first = nullptr;
};

}  // namespace gpuconv

#define GPUCONV_REGISTER(kernel) \
  static const gpuconv::KernelEntry kernel##_entry(#kernel, reinterpret_cast<const void*>(&kernel));
