#include "jit/tensor_map.h"

#include <algorithm>

namespace ltgemm {

CUtensorMap MakeTensorMap(const TensorView& view, int box_rows) {
  // TMA only copies, so all types of one size are the same to it.
  const CUtensorMapDataType type = view.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : view.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  cuuint64_t sizes[3], strides[2];
  std::copy(view.sizes.begin(), view.sizes.end(), sizes);
  std::copy(view.strides.begin(), view.strides.end(), strides);
  const cuuint32_t box[] = {cuuint32_t(128 / view.element_bytes), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  Check(Cuda().cuTensorMapEncodeTiled(&map, type, 3, view.address, sizes, strides, box, steps,
                                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "making a tensor map");
  return map;
}

}  // namespace ltgemm
