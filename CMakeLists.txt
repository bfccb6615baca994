cmake_minimum_required(VERSION 3.20...4.0)
project(jax_ltgemm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# scikit-build-core names Development.SABIModule here when it builds an abi3 wheel, which needs
# Python 3.12 or later. Without that component, nanobind ignores STABLE_ABI.
find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Headers come from wheels on the build's Python path, or else from a CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path
  COMMAND_ERROR_IS_FATAL ANY)
find_path(XLA_INCLUDE xla/ffi/api/ffi.h REQUIRED NO_DEFAULT_PATH
  PATHS ${python_path} PATH_SUFFIXES jaxlib/include)
foreach(header IN ITEMS cublasLt.h cuda.h nvrtc.h crt/host_defines.h)
  string(MAKE_C_IDENTIFIER "INCLUDE_${header}" directory)
  find_path(${directory} ${header} REQUIRED
    HINTS ${python_path} ENV CUDA_HOME PATHS /usr/local/cuda
    PATH_SUFFIXES nvidia/cu13/include include)
  list(APPEND cuda_includes "${${directory}}")
endforeach()

# NVRTC compiles the kernels at run time, so the extension embeds every file of cuda/kernels/, as
# rows for jit/compiler.cc. Adding or changing a file makes the next build run this again.
file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/cuda" "cuda/kernels/[!.]*")
set(kernel_rows "")
foreach(path IN LISTS kernel_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "cuda/${path}")
  file(READ "cuda/${path}" text)
  string(APPEND kernel_rows "{\"${path}\", R\"source(${text})source\"},\n")
endforeach()
file(WRITE "${PROJECT_BINARY_DIR}/kernels.inc" "${kernel_rows}")

# The enumerators that are named after shapes, as rows for configuration.cc.
set(shape "^ *CUBLASLT_(MATMUL_TILE|MATMUL_STAGES|CLUSTER_SHAPE)_([0-9][0-9xA-Z]+) = ([0-9]+),$")
file(STRINGS "${INCLUDE_cublasLt_h}/cublasLt.h" shapes REGEX "${shape}")
list(TRANSFORM shapes REPLACE "${shape}" "{\"\\1\", \"\\2\", \\3},\n")
file(WRITE "${PROJECT_BINARY_DIR}/shapes.inc" ${shapes})

nanobind_add_module(_extension STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  cuda/cublaslt/algorithms.cc
  cuda/cublaslt/autotune.cc
  cuda/cublaslt/call.cc
  cuda/cublaslt/choices.cc
  cuda/cublaslt/configuration.cc
  cuda/cublaslt/handler.cc
  cuda/cublaslt/known_faults.cc
  cuda/cublaslt/launch.cc
  cuda/cublaslt/matmul.cc
  cuda/cublaslt/prepared.cc
  cuda/cublaslt/profile.cc
  cuda/cublaslt/python_values.cc
  cuda/cublaslt/replay.cc
  cuda/handlers.cc
  cuda/jit/compiler.cc
  cuda/jit/disk_cache.cc
  cuda/jit/loader.cc
  cuda/jit/tensor_map.cc
  cuda/module.cc
  cuda/ops/grouped.cc
  cuda/ops/quantize.cc
  cuda/ops/spread.cc
  cuda/ops/weight_only.cc
  cuda/ops/weight_only_call.cc
  cuda/runtime/ffi.cc
  cuda/runtime/libraries.cc
  cuda/runtime/timer.cc)
target_include_directories(_extension SYSTEM PRIVATE "${XLA_INCLUDE}" ${cuda_includes})
target_include_directories(_extension PRIVATE cuda "${PROJECT_BINARY_DIR}")
target_compile_options(_extension PRIVATE -Wall -Wextra)
target_link_libraries(_extension PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _extension LIBRARY DESTINATION jax_ltgemm)
