// Vectors for every instruction set. The compiler splits a wide one over the registers it has.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "support.h"

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using Vec = typename VectorOf<T, N>::type;

// The floats in a vector. Tests set it, so as to run the widest form on any processor.
#if defined(DML_WIDTH)
constexpr int64_t kWidth = DML_WIDTH;
#elif defined(__AVX512F__)
constexpr int64_t kWidth = 16;
#else
constexpr int64_t kWidth = 8;
#endif

constexpr int64_t kLine = 64;  // bytes in a cache line

using Half = _Float16;
enum class BFloat16 : uint16_t {};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

// The type that a stored T is computed in.
template <class T> struct RealOf { using type = float; };
template <> struct RealOf<double> { using type = double; };
template <class T> using Real = typename RealOf<T>::type;

enum Dtype : int64_t { kFloat32, kFloat64, kFloat16, kBFloat16, kUint8 };

// Calls body<T>() for the floating type that dtype names.
int64_t with_float_type(Dtype dtype, auto body) {
  switch (dtype) {
    case kFloat64: return body.template operator()<double>();
    case kFloat16: return body.template operator()<Half>();
    case kBFloat16: return body.template operator()<BFloat16>();
    default: return body.template operator()<float>();
  }
}

// Likewise, for a kernel whose caller widens 16-bit tensors.
int64_t with_real_type(Dtype dtype, auto body) {
  return dtype == kFloat64 ? body.template operator()<double>() : body.template operator()<float>();
}

int64_t with_type(Dtype dtype, auto body) {
  return dtype == kUint8 ? body.template operator()<uint8_t>() : with_float_type(dtype, body);
}

template <int N, class T> INLINE Vec<T, N> splat(T value) { return value - Vec<T, N>{}; }

template <int N, class T> INLINE Vec<T, N> load_raw(const T* from) {
  Vec<T, N> value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store_raw(void* to, auto value) { memcpy(to, &value, sizeof value); }

template <int N, class T> INLINE Vec<Real<T>, N> load(const T* from) {
  using Result = Vec<Real<T>, N>;
  if constexpr (kSame<T, BFloat16>)
    return (Result)(__builtin_convertvector(load_raw<N>((const uint16_t*)from), Vec<uint32_t, N>) << 16);
  else if constexpr (kSame<T, uint8_t>)
    return __builtin_convertvector(__builtin_convertvector(load_raw<N>(from), Vec<int32_t, N>), Result);
  else return __builtin_convertvector(load_raw<N>(from), Result);
}

// Rounds to the nearest T, which for uint8 is at most 255 and at least 0.
template <int N, class T> INLINE void store(T* to, Vec<Real<T>, N> value) {
  if constexpr (kSame<T, float> && N > kWidth) {
    // Left alone, the compiler shuffles these stores, and out of order they run at half the speed.
    typedef float Unaligned __attribute__((vector_size(4 * kWidth), aligned(4)));
#pragma GCC unroll 4
    for (int i = 0; i < N; i += kWidth) *(volatile Unaligned*)(to + i) = load_raw<kWidth>((const float*)&value + i);
  } else if constexpr (kSame<T, BFloat16>) {
    auto bits = (Vec<uint32_t, N>)value;
    bits = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : splat<N>(0x7fc0u);
    store_raw(to, __builtin_convertvector(bits, Vec<uint16_t, N>));
  } else if constexpr (kSame<T, uint8_t>) {
    auto whole = __builtin_convertvector(value + 0.5f, Vec<int32_t, N>);
    store_raw(to, __builtin_convertvector(clamp(whole, splat<N>(0), splat<N>(255)), Vec<T, N>));
  } else {
    store_raw(to, __builtin_convertvector(value, Vec<T, N>));
  }
}

// Covers [0, count) with calls of body<N>(i), each for N elements from i. Calls may overlap, and
// most of them start where `output` is aligned.
template <class T> INLINE void for_vectors(const T* output, int64_t count, auto body) {
  if (count < 8) {
    for (int64_t i = 0; i < count; ++i) body.template operator()<1>(i);
    return;
  }
  if constexpr (kWidth > 8)
    if (count < kWidth) return body.template operator()<8>(0), body.template operator()<8>(count - 8);
  int64_t i = -uintptr_t(output) / sizeof(T) % kWidth;
  if (i) body.template operator()<kWidth>(0);
  for (; i + 4 * kWidth <= count; i += 4 * kWidth) body.template operator()<4 * kWidth>(i);
  for (; i < count; i += kWidth) body.template operator()<kWidth>(min(i, count - kWidth));
}

// Fetches the lines that a pass, now at these N elements, meets 2 KB further on.
template <int N, class T> INLINE void fetch_ahead(const T* elements) {
  for (unsigned at = 0; at < N * sizeof(T); at += kLine)
    __builtin_prefetch((const void*)(uintptr_t(elements) + at + 2048));
}

template <class In, class Out> INLINE void convert(const In* from, Out* to, int64_t size) {
  for_vectors(to, size, [=]<int N>(int64_t i) INLINE_LAMBDA { store<N>(to + i, load<N>(from + i)); });
}

// Transposes an 8x8 block. quad(i, j) gives columns j to j + 3 of row i; take(j, v) receives column j.
INLINE void transpose(auto quad, auto take) {
#pragma GCC unroll 2
  for (int j = 0; j < 8; j += 4) {
    auto rows = [&](int i) INLINE_LAMBDA {
      return __builtin_shufflevector(quad(i, j), quad(i + 4, j), 0, 1, 2, 3, 4, 5, 6, 7);
    };
    auto a = rows(0), b = rows(1), c = rows(2), d = rows(3);
    auto e = __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
    auto f = __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    auto g = __builtin_shufflevector(c, d, 0, 8, 1, 9, 4, 12, 5, 13);
    auto h = __builtin_shufflevector(c, d, 2, 10, 3, 11, 6, 14, 7, 15);
    take(j, __builtin_shufflevector(e, g, 0, 1, 8, 9, 4, 5, 12, 13));
    take(j + 1, __builtin_shufflevector(e, g, 2, 3, 10, 11, 6, 7, 14, 15));
    take(j + 2, __builtin_shufflevector(f, h, 0, 1, 8, 9, 4, 5, 12, 13));
    take(j + 3, __builtin_shufflevector(f, h, 2, 3, 10, 11, 6, 7, 14, 15));
  }
}

#ifdef __AVX2__
template <class R> constexpr bool kPermutes = kSame<R, float>;
#else
template <class R> constexpr bool kPermutes = false;
#endif

// from[index]. A Reach of one or two times kWidth promises that every index is below it and that so many
// elements can be read, which allows a permute in place of a load for each lane.
template <int Reach, class R> INLINE Vec<R, kWidth> lookup(const R* from, const int32_t* index) {
#if defined(__AVX512F__)
  if constexpr (Reach && kPermutes<R> && kWidth == 16) {
    __m512i lanes = _mm512_loadu_si512(index);
    if constexpr (Reach == 16) return _mm512_permutexvar_ps(lanes, _mm512_loadu_ps(from));
    return _mm512_permutex2var_ps(_mm512_loadu_ps(from), lanes, _mm512_loadu_ps(from + 16));
  }
#elif defined(__AVX2__) && !defined(DML_WIDTH)
  if constexpr (Reach && kPermutes<R>) {
    __m256i lanes = _mm256_loadu_si256((const __m256i*)index);
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(from), lanes);
    if constexpr (Reach == 8) return low;
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(from + 8), lanes);
    return _mm256_blendv_ps(low, high, (__m256)_mm256_slli_epi32(lanes, 28));
  }
#endif
  R values[kWidth];
  for (int lane = 0; lane < kWidth; ++lane) values[lane] = from[index[lane] & (Reach - 1)];  // as a permute wraps
  return load_raw<kWidth>(values);
}

template <class V> INLINE auto join(V a, V b) {
  if constexpr (sizeof a == 2 * sizeof a[0]) return __builtin_shufflevector(a, b, 0, 1, 2, 3);
  else return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
}

// The sums of neighbouring lanes: in each half of the result two of a's, and then two of b's.
template <class V> INLINE V add_pairs(V a, V b) {
  return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
         __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

INLINE bool has_nan(auto values) {
  auto unordered = values != values;
  uint64_t words[sizeof values / 8], any = 0;
  memcpy(words, &unordered, sizeof words);
  for (uint64_t word : words) any |= word;
  return any;
}

// Fills a whole line without bringing it into the cache. Follow with finish_streaming().
INLINE void stream_line(char* to, const char* from) {
#if defined(__AVX2__)
  for (int i = 0; i < kLine; i += 32) _mm256_stream_si256((__m256i*)(to + i), _mm256_loadu_si256((__m256i*)(from + i)));
#elif defined(__SSE2__)
  for (int i = 0; i < kLine; i += 16) _mm_stream_si128((__m128i*)(to + i), _mm_loadu_si128((__m128i*)(from + i)));
#else
  memcpy(to, from, kLine);
#endif
}

// A copy that bypasses the cache, for outputs too large to stay in it. Follow with finish_streaming().
INLINE void stream_copy(void* to, const void* from, int64_t bytes) {
  int64_t done = min<int64_t>(-uintptr_t(to) % kLine, bytes);
  if (done) memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) stream_line((char*)to + done, (const char*)from + done);
  if (done < bytes) memcpy((char*)to + done, (const char*)from + done, bytes - done);
}

INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}
