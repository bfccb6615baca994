#include "cublaslt/python_values.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace ltgemm {
namespace {

namespace nb = nanobind;

struct Fields {
  nb::handle all;
  int64_t Integer(const char* name) const { return nb::cast<int64_t>(nb::int_(all[name])); }
  std::vector<int64_t> Integers(const char* name) const {
    return nb::cast<std::vector<int64_t>>(all[name]);
  }
  std::string_view Text(const char* name) const { return nb::cast<std::string_view>(all[name]); }
};

}  // namespace

Call ReadCall(const Arrays& arrays, const nb::dict& attributes) {
  Call call;
  call.ReadAttributes(Fields{attributes});
  for (const auto& [name, array] : arrays) {
    const auto& [type, dims, address] = array;
    const Slot slot = FindSlot(name);
    call.buffers[slot] = {&FindType(type), dims.data(), int64_t(dims.size())};
    call.pointers[slot] = address ? reinterpret_cast<void*>(address) : PlaceholderPointers()[slot];
  }
  return call;
}

Launch ReadLaunch(const nb::dict& all) {
  const Fields fields{all};
  Launch launch{};
  launch.m = fields.Integer("m");
  launch.n = fields.Integer("n");
  launch.k = fields.Integer("k");
  launch.batch = fields.Integer("batch");
  launch.settings.Read(fields);
  for (const auto [name, value] : nb::cast<nb::dict>(all["buffers"])) {
    const Fields buffer{value};
    launch.operands.at(FindSlot(nb::cast<std::string_view>(name))) = {
        &FindType(buffer.Text("type")), buffer.Integer("row_length"),
        buffer.Integer("batch_stride"), buffer.Integer("alignment")};
  }
  return launch;
}

nb::dict WriteLaunch(const Launch& launch) {
  const Settings& settings = launch.settings;
  nb::dict all, buffers;
  all["m"] = launch.m;
  all["n"] = launch.n;
  all["k"] = launch.k;
  all["batch"] = launch.batch;
  all["x_transposed"] = bool(settings.x_transposed);
  all["w_transposed"] = bool(settings.w_transposed);
  all["compute"] = ComputeName(settings.compute);
  all["fast_accumulation"] = bool(settings.fast_accumulation);
  all["epilogue"] = EpilogueName(settings.epilogue);
  all["x_scale_mode"] = ScaleModeName(settings.x_scale_mode);
  all["w_scale_mode"] = ScaleModeName(settings.w_scale_mode);
  all["workspace_limit"] = settings.workspace_limit;
  all["sm_count"] = settings.sm_count;
  all["buffers"] = buffers;
  for (int slot = 0; slot < kWorkspace; ++slot) {
    const Launch::Operand& operand = launch.operands[slot];
    if (!operand.type) continue;
    nb::dict buffer;
    buffer["type"] = operand.type->name;
    buffer["row_length"] = operand.row_length;
    buffer["batch_stride"] = operand.batch_stride;
    buffer["alignment"] = operand.alignment;
    buffers[nb::cast(SlotName(Slot(slot)))] = buffer;
  }
  return all;
}

}  // namespace ltgemm
