#include "ops/spread.h"

#include "jit/loader.h"
#include "ops/arrays.h"

namespace ltgemm {
namespace {

constexpr int kThreads = 256, kPieceBytes = 16;

struct SpreadCall {
  Array rows, places, out;
};

constexpr NamedArray<SpreadCall> kBuffers[] = {
    {"rows", &SpreadCall::rows},
    {"places", &SpreadCall::places},
    {"out", &SpreadCall::out},
};

bool Fits(const SpreadCall& call) {
  const auto& [rows, places, out] = call;
  if (rows.rank != 2 || places.rank != 2) return false;
  const int64_t row_bytes = rows.columns() * rows.type->bytes;
  return row_bytes % kPieceBytes == 0 && places.Has("int32", {rows.rows(), places.columns()}) &&
         out.Has(rows.type->name, {rows.rows() * places.columns(), rows.columns()});
}

}  // namespace

void RunSpread(const FfiCall& ffi) {
  SpreadCall call;
  ReadArrays(ffi, kBuffers, call);
  if (!Fits(call)) throw Failure("the buffers of the rows to spread do not agree");
  int pieces_per_row = call.rows.columns() * call.rows.type->bytes / kPieceBytes;
  int copies = call.places.columns();
  int64_t pieces = call.rows.rows() * pieces_per_row;
  void* parameters[] = {&call.rows.pointer, &call.places.pointer,
                        &call.out.pointer,  &pieces,
                        &pieces_per_row,    &copies};
  Check(
      Cuda().cuLaunchKernel(FindKernel("spread.cu", "ltgemm_spread", {}), CeilDiv(pieces, kThreads),
                            1, 1, kThreads, 1, 1, 0, ffi.stream, parameters, nullptr),
      "launching the spreading of rows");
}

}  // namespace ltgemm
