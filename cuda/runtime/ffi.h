// What every FFI handler needs from XLA: element types, buffers by name, and attributes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/libraries.h"
#include "xla/ffi/api/ffi.h"

namespace ltgemm {

// The row of a table that has this name. `kind` says in the error what was looked for.
template <typename Row, size_t size>
const Row& FindRow(const Row (&table)[size], std::string_view name, const char* kind) {
  for (const Row& row : table) {
    if (row.name == name) return row;
  }
  throw Failure("unknown " + std::string(kind) + " '" + std::string(name) + "'");
}

// An element type. There is one instance of each, so types can be compared by address.
struct Type {
  std::string_view name;  // As NumPy and JAX spell it.
  xla::ffi::DataType xla;
  cudaDataType_t cuda;
  int64_t bytes;
};

const Type& FindType(std::string_view name);
const Type& FindType(xla::ffi::DataType type);

// The type and shape of a dense row-major array. Its last two axes are a matrix, and any others
// are batch axes.
struct Buffer {
  const Type* type = nullptr;  // Null if the call has no such buffer.
  const int64_t* dims = nullptr;
  int64_t rank = 0;

  explicit operator bool() const { return type != nullptr; }
  int64_t rows() const { return dims[rank - 2]; }
  int64_t columns() const { return dims[rank - 1]; }
  // The number of elements from one index of a batch axis to the next. It is 0 if the axis has
  // length 1, which broadcasts, or if `axis` is not a batch axis.
  int64_t Stride(int64_t axis) const;
};

// One call of a handler by XLA. It is valid until the handler returns.
struct FfiCall {
  CUstream stream;
  xla::ffi::RemainingArgs operands;
  xla::ffi::RemainingRets results;
  xla::ffi::Dictionary attributes;

  // These read an attribute, and throw if it is missing or has another type.
  int64_t Integer(std::string_view name) const { return Unwrap(attributes.get<int64_t>(name)); }
  xla::ffi::Span<const int64_t> Integers(std::string_view name) const {
    return Unwrap(attributes.get<xla::ffi::Span<const int64_t>>(name));
  }
  std::string_view Text(std::string_view name) const {
    return Unwrap(attributes.get<std::string_view>(name));
  }

  // An attribute that calls in older exports lack.
  template <typename T>
  T Optional(std::string_view name, T otherwise) const {
    return attributes.contains(name) ? Unwrap(attributes.get<T>(name)) : otherwise;
  }

  // Calls `visit(name, buffer, pointer)` for each operand and then each result. XLA passes buffers
  // by position, so the attribute `buffers` lists their names, separated by spaces.
  template <typename Visit>
  void ForEachBuffer(Visit visit) const {
    using xla::ffi::AnyBuffer;
    std::string_view names = Text("buffers");
    auto take = [&](const AnyBuffer& buffer) {
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(name.size() + 1, names.size()));
      const auto dims = buffer.dimensions();
      visit(name, Buffer{&FindType(buffer.element_type()), dims.begin(), int64_t(dims.size())},
            buffer.untyped_data());
    };
    for (size_t i = 0; i < operands.size(); ++i) take(Unwrap(operands.get<AnyBuffer>(i)));
    for (size_t i = 0; i < results.size(); ++i) take(*Unwrap(results.get<AnyBuffer>(i)));
  }

 private:
  template <typename T>
  static T Unwrap(xla::ffi::ErrorOr<T> value) {
    if (value.has_error()) throw Failure(value.error().message());
    return *value;
  }
};

}  // namespace ltgemm
