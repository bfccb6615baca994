// The Python bindings. `jax_ltgemm/_extension.pyi` documents them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cublaslt/choices.h"
#include "cublaslt/known_faults.h"
#include "cublaslt/profile.h"
#include "cublaslt/python_values.h"
#include "handlers.h"
#include "jit/compiler.h"
#include "jit/loader.h"

namespace ltgemm {
namespace {

namespace nb = nanobind;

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

// Runs `function` on a call that Python describes, on the given GPU and without the GIL.
template <auto function>
auto OnCall(int ordinal, const Arrays& arrays, const nb::dict& attributes) {
  const Call call = ReadCall(arrays, attributes);
  const nb::gil_scoped_release unlocked;
  try {
    const DeviceScope scope(ordinal);
    return function(call);
  } catch (const Failure& failure) {
    throw Failure(failure.what() + (": " + call.ToString()));
  }
}

GpuModel ModelOf(int ordinal) {
  const DeviceScope scope(ordinal);
  return CurrentGpuModel();
}

std::string AdoptOn(int ordinal, const nb::dict& fields, const Configuration& configuration) {
  const Launch launch = ReadLaunch(fields);
  const nb::gil_scoped_release unlocked;
  const DeviceScope scope(ordinal);
  return Adopt(launch, configuration);
}

nb::list Choices() {
  nb::list list;
  for (const auto& [key, choice] : ListChoices()) {
    list.append(nb::make_tuple(key.first, WriteLaunch(key.second),
                               ConfigurationOf(choice.candidate.algorithm), choice.origin));
  }
  return list;
}

nb::dict HandlerCapsules() {
  nb::dict capsules;
  for (const auto& [name, handler] : Handlers()) capsules[name.c_str()] = nb::capsule(handler);
  return capsules;
}

nb::bytes CompileKernel(const std::string& name, const Macros& macros,
                        const std::string& architecture, const std::optional<std::string>& text) {
  std::string code;
  {
    const nb::gil_scoped_release unlocked;
    code = Compile(text ? Source{name, *text} : EmbeddedSource(name), macros, architecture);
  }
  return nb::bytes(code.data(), code.size());
}

}  // namespace

NB_MODULE(_extension, module) {
  nb::class_<Candidate>(module, "Candidate")
      .def_prop_ro("description", [](const Candidate& c) { return ToString(c.algorithm); })
      .def_prop_ro("configuration", [](const Candidate& c) { return ConfigurationOf(c.algorithm); })
      .def_ro("workspace_bytes", &Candidate::workspace_bytes);

  module.def("handlers", &HandlerCapsules);
  module.def("compile_kernel", &CompileKernel, nb::arg("source_name"), nb::arg("macros"),
             nb::arg("architecture"), nb::arg("text") = nb::none());
  module.def("check_compiler", &CheckCompiler, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_known_faults", &SetKnownFaults);
  module.def("act_as", &ActAs);
  module.def("select_cuda", &SelectCuda);
  module.def("cublas_version", [] { return Lt().cublasLtGetVersion(); });
  module.def("model", &ModelOf);
  module.def("candidates", &OnCall<ListCandidates>);
  module.def("time_candidates", &OnCall<TimeCandidates>);
  module.def("adopt", &AdoptOn);
  module.def("choices", &Choices);
}

}  // namespace ltgemm
