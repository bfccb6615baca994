// The Python module. `jax_ltgemm/_extension.pyi` documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "handler.h"
#include "kernels.h"
#include "plans.h"

namespace ltgemm {
namespace {

namespace nb = nanobind;

using Shapes = std::map<std::string, std::pair<std::string, std::vector<int64_t>>>;

struct PythonAttributes {
  const nb::dict& all;
  int64_t Integer(const char* name) const { return nb::cast<int64_t>(all[name]); }
  std::string_view Text(const char* name) const { return nb::cast<std::string_view>(all[name]); }
};

// Makes a device's primary context, which XLA also uses, current on a Python thread.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal) {
    CUcontext context;
    Check(Cuda().cuDeviceGet(&device_, ordinal), "finding the device");
    Check(Cuda().cuDevicePrimaryCtxRetain(&context, device_), "finding the device's context");
    Check(Cuda().cuCtxPushCurrent(context), "entering the device's context");
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    Cuda().cuCtxPopCurrent(nullptr);
    Cuda().cuDevicePrimaryCtxRelease(device_);
  }

 private:
  CUdevice device_;
};

std::vector<std::vector<Candidate>> Query(int ordinal, const Shapes& shapes, nb::dict attributes) {
  Call call;
  call.ReadAttributes(PythonAttributes{attributes});
  for (const auto& [name, shape] : shapes) {
    const auto& [type, dims] = shape;
    call.buffers[FindSlot(name)] = {&FindType(type), dims.data(), int64_t(dims.size())};
    // Aligned as XLA's buffers are, and never followed.
    call.pointers[FindSlot(name)] = reinterpret_cast<void*>(256);
  }

  const nb::gil_scoped_release unlocked;
  std::vector<std::vector<Candidate>> chunks;
  try {
    Validate(call);
    const DeviceScope scope(ordinal);
    ForEachChunk(call, [&](const Problem& problem, int64_t) {
      const Matmul matmul(problem, call.pointers);
      chunks.push_back(FindCandidates(matmul, call.settings.workspace_limit).list);
    });
  } catch (const Failure& failure) {
    throw Failure(failure.what() + (": " + call.ToString()));
  }
  return chunks;
}

}  // namespace

NB_MODULE(_extension, module) {
  nb::class_<Candidate>(module, "Candidate")
      .def_ro("id", &Candidate::id)
      .def_ro("splits", &Candidate::splits)
      .def_ro("workspace_bytes", &Candidate::workspace_bytes);
  nb::class_<Choice>(module, "Choice")
      .def_prop_ro("shape",
                   [](const Choice& choice) {
                     return nb::make_tuple(choice.problem.m, choice.problem.n, choice.problem.k);
                   })
      .def_ro("candidates", &Choice::candidates)
      .def_ro("microseconds", &Choice::microseconds)
      .def_ro("index", &Choice::index)
      .def_ro("during_capture", &Choice::during_capture);

  module.def("handler", [] { return nb::capsule(reinterpret_cast<void*>(LtgemmMatmul)); });
  module.def("quantize_handler",
             [] { return nb::capsule(reinterpret_cast<void*>(LtgemmQuantize)); });
  module.def("compile_quantizer", [](const Macros& macros, int capability) {
    const std::string image = Compile(macros, capability);
    return nb::bytes(image.data(), image.size());
  });
  module.def("select_cuda", &SelectCuda);
  module.def("cublas_version", [] { return Lt().cublasLtGetVersion(); });
  module.def("query", &Query);
  module.def("choices", &ListChoices);
}

}  // namespace ltgemm
