// Element types, and arithmetic on a pair of 16-bit values in a word, whose low half comes first.
// NVRTC may lack CUDA's headers for these types, so values are passed as their bits.
#pragma once

namespace numbers {

// As PTX spells them. `absent` is the type of an optional buffer that a call does not have.
enum Type { absent, f32, bf16, f16, e4m3, e5m2, e8m0, e2m1, s32, s8, u8, s4, u4 };

__device__ constexpr int Bits(Type type) {
  if (type == f32 || type == s32) return 32;
  if (type == bf16 || type == f16) return 16;
  return type == e2m1 || type == s4 || type == u4 ? 4 : 8;
}

// Rounds two values to a 16-bit type.
template <Type kType>
__device__ unsigned Pack(float low, float high) {
  unsigned pair;
  if constexpr (kType == f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Type kType>
__device__ float2 Unpack(unsigned pair) {
  float2 values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  if constexpr (kType == f16) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  }
  return values;
}

// a * b + c. It is the only arithmetic on bfloat16 that sm_80 has. The result has a register of its
// own. If it overwrote `c` and went on to a wgmma, NVRTC 13.3 and later would serialise the wgmmas.
template <Type kType>
__device__ unsigned MultiplyAdd(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  if constexpr (kType == f16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <Type kType>
__device__ unsigned Multiply(unsigned a, unsigned b) {
  constexpr unsigned kMinusZeros = 0x80008000;
  return MultiplyAdd<kType>(a, b, kMinusZeros);
}

template <Type kType>
__device__ unsigned Subtract(unsigned a, unsigned b) {
  constexpr unsigned kMinusOnes = kType == f16 ? 0xbc00bc00 : 0xbf80bf80;
  return MultiplyAdd<kType>(b, kMinusOnes, a);
}

// Converts the two lowest bytes to a pair of float16, which holds all FP8 values.
template <Type kType>
__device__ unsigned WidenFp8(unsigned bytes) {
  unsigned pair = __byte_perm(bytes, 0, 0x1404);  // An e5m2 is the high byte of a float16.
  if constexpr (kType == e4m3) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bytes));
#else
    // In float16's places, the bits mean 1 / 256 of the value. Only a NaN has all seven set.
    const unsigned magnitudes = pair >> 1 & 0x3f803f80;
    const unsigned nans = (magnitudes + 0x00800080) & 0x40004000;
    pair = Multiply<f16>((pair & 0x80008000) | magnitudes | nans, Pack<f16>(256, 256));
#endif
  }
  return pair;
}

// `bits` must be zero above those of the value.
template <Type kType>
__device__ float ToFloat(unsigned bits) {
  if constexpr (kType == f32) return __uint_as_float(bits);
  if constexpr (kType == bf16 || kType == f16) return Unpack<kType>(bits).x;
  if constexpr (kType == e4m3) return Unpack<f16>(WidenFp8<e4m3>(bits)).x;
  if constexpr (kType == e8m0) {
    // The first code is 2^-127, which is subnormal. The last is NaN, which 0 times infinity gives.
    const float power = __uint_as_float(max(bits << 23, 1u << 22));
    return fmaf(power, 0, power);
  }
  return kType == s8 ? (signed char)bits : int(bits);
}

// The bits of one element of an array in global memory.
template <Type kType>
__device__ unsigned LoadElement(const void* array, long long index) {
  if constexpr (kType == absent) return 0;
  if constexpr (Bits(kType) == 32) return __ldg(static_cast<const unsigned*>(array) + index);
  if constexpr (Bits(kType) == 16) return __ldg(static_cast<const unsigned short*>(array) + index);
  return __ldg(static_cast<const unsigned char*>(array) + index);
}

template <Type kType>
__device__ void StoreElement(void* array, long long index, float value) {
  if constexpr (kType == f32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<unsigned short*>(array)[index] = Pack<kType>(value, 0);
  }
}

}  // namespace numbers
