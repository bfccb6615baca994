// The activations that our kernels can apply. Each matches the row of the same name in
// `jax_ltgemm/_core/activations.py`.
//
// A kernel is compiled with ACTIVATION=<name> and calls `activations::ACTIVATION(z)`. Adding an
// activation therefore takes one function in that namespace, and an unknown name does not compile.
#pragma once

// An activation's value and derivative at one point. The compiler drops whichever is not used.
struct Activated {
  float value, derivative;
};

// z * sigmoid(u), where u is a function of z with derivative du, and |u| >= |z|.
__device__ inline Activated TimesSigmoid(float z, float u, float du) {
  float exponential, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(-1.4426950409f * u));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + exponential));
  const float value = z * sigmoid;
  // Beyond 128 the sigmoid is exactly 0 or 1, and so is the derivative. The formula would multiply
  // 0 by infinity once z or du is infinite. A NaN fails the comparison and stays NaN.
  return {value, fabsf(z) > 128 ? sigmoid : sigmoid + value * (1 - sigmoid) * du};
}

namespace activations {

__device__ inline Activated none(float z) { return {z, 1}; }

__device__ inline Activated silu(float z) { return TimesSigmoid(z, z, 1); }

// The tanh approximation, rewritten with 1 + tanh(t) = 2 * sigmoid(2 * t).
__device__ inline Activated gelu(float z) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  return TimesSigmoid(z, z * (kLinear + kCubic * z * z), kLinear + 3 * kCubic * z * z);
}

// The comparison keeps a NaN, which fmaxf would turn into 0.
__device__ inline Activated relu(float z) { return {z < 0 ? 0 : z, z > 0 ? 1.f : 0.f}; }

}  // namespace activations
