// The extension module, gpuconv._C: launches plans that Python has made.
//
// It uses only Python's limited API and PyTorch's stable ABI, so one binary serves every supported version of both.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cuda_runtime_api.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel_table.h"

namespace gpuconv {
namespace {

using torch::stable::accelerator::DeviceGuard;

constexpr int kMaxBuffers = 16, kMaxArgumentBytes = 4096;

struct PointerField {
  int offset, slot;
};

struct Launch {
  const KernelEntry* kernel;
  dim3 grid;
  unsigned threads, shared_bytes;
  std::string arguments;
  std::vector<PointerField> pointers;
};

struct Plan {
  int device, buffers;
  long long scratch_bytes;
  std::vector<Launch> launches;
};

// Python has set the exception already.
struct PythonError {};

template <class Result>
Result require(Result result) {
  if (!result) throw PythonError();
  return result;
}

void check(cudaError_t status, const char* action, const char* subject = "") {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("gpuconv could not ") + action + subject + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    message += ". It was built for " GPUCONV_ARCHITECTURES
               "; rebuild it on this machine, or with this card (sm_80 or newer) in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

const KernelEntry* find_kernel(const char* name) {
  for (const KernelEntry* entry = KernelEntry::first; entry; entry = entry->next) {
    if (std::strcmp(entry->name, name) == 0) return entry;
  }
  throw std::runtime_error(std::string("gpuconv's extension has no kernel ") + name + "; rebuild it");
}

// A kernel gets more than 48 KiB of shared memory only on request. The limit is shared by every plan that uses the
// kernel, so it is set to the card's, not to this launch's. This is also where a card without code fails.
void raise_shared_limit(const KernelEntry* kernel, int device) {
  int limit;
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "query the card");
  check(cudaFuncSetAttribute(kernel->function, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "load ",
        kernel->name);
}

Launch parse_launch(PyObject* description) {
  Launch launch;
  const char *name, *arguments;
  Py_ssize_t size;
  PyObject* pointers;
  require(PyArg_ParseTuple(description, "sIIIIIy#O!", &name, &launch.grid.x, &launch.grid.y, &launch.grid.z,
                           &launch.threads, &launch.shared_bytes, &arguments, &size, &PyList_Type, &pointers));
  if (size > kMaxArgumentBytes) throw std::runtime_error("a kernel's parameters exceed 4 KiB");
  launch.kernel = find_kernel(name);
  launch.arguments.assign(arguments, size);
  for (Py_ssize_t i = 0; i < PyList_Size(pointers); ++i) {
    PointerField& field = launch.pointers.emplace_back();
    require(PyArg_ParseTuple(PyList_GetItem(pointers, i), "ii", &field.offset, &field.slot));
  }
  return launch;
}

// prepare(device, buffers, scratch_bytes, launches) -> plan
PyObject* prepare(PyObject* arguments) {
  auto plan = std::make_unique<Plan>();
  PyObject* launches;
  require(PyArg_ParseTuple(arguments, "iiLO!", &plan->device, &plan->buffers, &plan->scratch_bytes, &PyList_Type,
                           &launches));
  if (plan->buffers >= kMaxBuffers) throw std::runtime_error("a plan names too many buffers");
  for (Py_ssize_t i = 0; i < PyList_Size(launches); ++i)
    plan->launches.push_back(parse_launch(PyList_GetItem(launches, i)));
  const DeviceGuard guard(plan->device);
  for (const Launch& launch : plan->launches) raise_shared_limit(launch.kernel, plan->device);
  return PyCapsule_New(plan.release(), nullptr,
                       [](PyObject* capsule) { delete static_cast<Plan*>(PyCapsule_GetPointer(capsule, nullptr)); });
}

// PyTorch's allocator orders reuse on the current stream, so scratch may be released once its launches are queued.
torch::stable::Tensor allocate(int64_t bytes, int device) {
  const int64_t stride = 1;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(), device,
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("CUDA out of memory: gpuconv could not allocate " + std::to_string(bytes) +
                             " bytes of workspace");
  }
  return torch::stable::Tensor(handle);
}

// run(plan, stream, *addresses)
PyObject* run(PyObject* const* arguments, Py_ssize_t count) {
  const Plan* plan = count ? static_cast<Plan*>(require(PyCapsule_GetPointer(arguments[0], nullptr))) : nullptr;
  if (!plan || count != plan->buffers + 2) throw std::runtime_error("run takes a plan, a stream and its addresses");
  const auto stream = static_cast<cudaStream_t>(PyLong_AsVoidPtr(arguments[1]));
  uintptr_t addresses[kMaxBuffers];
  for (int i = 0; i < plan->buffers; ++i) addresses[i] = uintptr_t(PyLong_AsVoidPtr(arguments[i + 2]));
  require(!PyErr_Occurred());

  const DeviceGuard guard(plan->device);
  std::optional<torch::stable::Tensor> scratch;
  if (plan->scratch_bytes) {
    scratch = allocate(plan->scratch_bytes, plan->device);
    addresses[plan->buffers] = uintptr_t(scratch->data_ptr());
  }
  for (const Launch& launch : plan->launches) {
    alignas(64) uintptr_t words[kMaxArgumentBytes / sizeof(uintptr_t)];
    std::memcpy(words, launch.arguments.data(), launch.arguments.size());
    for (const auto [offset, slot] : launch.pointers) words[offset / sizeof(uintptr_t)] += addresses[slot];
    void* parameters[] = {words};
    check(
        cudaLaunchKernel(launch.kernel->function, launch.grid, launch.threads, parameters, launch.shared_bytes, stream),
        "launch ", launch.kernel->name);
  }
  Py_RETURN_NONE;
}

// attribute(device, cudaDeviceAttr) -> int
PyObject* attribute(PyObject* arguments) {
  int device, which, value;
  require(PyArg_ParseTuple(arguments, "ii", &device, &which));
  check(cudaDeviceGetAttribute(&value, cudaDeviceAttr(which), device), "query the card");
  return PyLong_FromLong(value);
}

// kernels() -> list of names
PyObject* kernels(PyObject*) {
  PyObject* names = require(PyList_New(0));
  for (const KernelEntry* entry = KernelEntry::first; entry; entry = entry->next) {
    PyObject* name = require(PyUnicode_FromString(entry->name));
    PyList_Append(names, name);
    Py_DECREF(name);
  }
  return names;
}

template <auto kFunction, class... Arguments>
PyObject* guarded(PyObject* /*module*/, Arguments... arguments) {
  try {
    return kFunction(arguments...);
  } catch (const PythonError&) {
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* run_guarded(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  return guarded<run>(module, arguments, count);
}

PyMethodDef methods[] = {
    {"prepare", guarded<prepare, PyObject*>, METH_VARARGS, nullptr},
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run_guarded)), METH_FASTCALL, nullptr},
    {"attribute", guarded<attribute, PyObject*>, METH_VARARGS, nullptr},
    {"kernels", guarded<kernels, PyObject*>, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "gpuconv._C", nullptr, -1, methods};

}  // namespace
}  // namespace gpuconv

PyMODINIT_FUNC PyInit__C() {
  PyObject* module = PyModule_Create(&gpuconv::definition);
  if (module && (PyModule_AddStringConstant(module, "architectures", GPUCONV_ARCHITECTURES) < 0 ||
                 PyModule_AddIntConstant(module, "cuda_version", CUDART_VERSION) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}
