// Functions of single numbers, with torch's results. They have no branches, so loops that call them are vectorized.
#include <stdint.h>

#define TD_INLINE static inline __attribute__((always_inline))
#define TD_NOINLINE __attribute__((noinline))

// glibc has vector forms of some functions, and of more from version 2.35 on.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define TD_VECTOR __attribute__((simd("notinbranch")))
#else
#define TD_VECTOR
#endif
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 35
#define TD_NEWER_VECTOR TD_VECTOR
#else
#define TD_NEWER_VECTOR
#endif

#define TD_DECLARE(name, attributes)                                  \
  extern "C" attributes float name##f(float) noexcept __attribute__((const)); \
  extern "C" attributes double name(double) noexcept __attribute__((const));  \
  namespace td { TD_INLINE double name(double x) { return ::name(x); } }
#define TD_FROM_LIBM(name, attributes) \
  TD_DECLARE(name, attributes)         \
  namespace td { TD_INLINE float name(float x) { return ::name##f(x); } }
#define TD_BINARY(name, attributes)                                                  \
  extern "C" attributes float name##f(float, float) noexcept __attribute__((const)); \
  extern "C" attributes double name(double, double) noexcept __attribute__((const)); \
  namespace td {                                                                     \
  TD_INLINE float name(float x, float y) { return ::name##f(x, y); }                 \
  TD_INLINE double name(double x, double y) { return ::name(x, y); }                 \
  }
#define TD_ROUNDING(name, builtin)                                     \
  template <class T> TD_INLINE T name(T x) { return x; }               \
  TD_INLINE float name(float x) { return __builtin_##builtin##f(x); }  \
  TD_INLINE double name(double x) { return __builtin_##builtin(x); }

TD_DECLARE(exp, TD_VECTOR) TD_DECLARE(tanh, TD_NEWER_VECTOR)
TD_FROM_LIBM(sin, TD_VECTOR) TD_FROM_LIBM(cos, TD_VECTOR) TD_FROM_LIBM(log, TD_VECTOR)
TD_FROM_LIBM(acos, TD_NEWER_VECTOR) TD_FROM_LIBM(asin, TD_NEWER_VECTOR) TD_FROM_LIBM(atan, TD_NEWER_VECTOR)
TD_FROM_LIBM(cosh, TD_NEWER_VECTOR) TD_FROM_LIBM(sinh, TD_NEWER_VECTOR) TD_FROM_LIBM(tan, TD_NEWER_VECTOR)
TD_FROM_LIBM(erf, TD_NEWER_VECTOR) TD_FROM_LIBM(erfc, TD_NEWER_VECTOR) TD_FROM_LIBM(expm1, TD_NEWER_VECTOR)
TD_FROM_LIBM(log10, TD_NEWER_VECTOR) TD_FROM_LIBM(log1p, TD_NEWER_VECTOR) TD_FROM_LIBM(log2, TD_NEWER_VECTOR)
TD_BINARY(pow, TD_VECTOR) TD_BINARY(atan2, TD_NEWER_VECTOR) TD_BINARY(fmod, )

namespace td {

// What a kernel reports in `failed`. program.py turns these into errors.
enum Failure { BAD_INDEX = 1, ZERO_DIVISOR = 2, FAILED_CHECK = 4 };

// Runs the torch operation with this number, or for -1 only sees to signals. It sets addresses[0] if all went well.
typedef void (*CallPython)(int number, void** addresses);
TD_INLINE bool call(CallPython python, int number, void** addresses) {
  python(number, addresses);
  return addresses[0] != nullptr;
}

// An element of a dtype that is only copied.
template <int size> struct Bytes { char bytes[size]; };

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;
template <> constexpr bool is_float<double> = true;

template <class To, class From> TD_INLINE To same_bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
template <class T> TD_INLINE void swap(T& a, T& b) { T old = a; a = b; b = old; }

template <class T> TD_INLINE T highest() {
  if constexpr (is_float<T>) return __builtin_inf();
  else return T(-1) > 0 ? T(-1) : T((1ull << (8 * sizeof(T) - 1)) - 1);
}
template <class T> TD_INLINE T lowest() {
  if constexpr (is_float<T>) return -__builtin_inf();
  else return T(~highest<T>());
}

// A NaN on either side gives NaN.
template <class T> TD_INLINE T max(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> TD_INLINE T min(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> TD_INLINE T sign(T x) { return T(x > 0) - T(x < 0); }
template <class T> TD_INLINE T abs(T x) { return x < 0 ? -x : x; }
TD_INLINE float abs(float x) { return __builtin_fabsf(x); }
TD_INLINE double abs(double x) { return __builtin_fabs(x); }
TD_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
TD_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
TD_ROUNDING(floor, floor) TD_ROUNDING(ceil, ceil) TD_ROUNDING(trunc, trunc) TD_ROUNDING(round, nearbyint)

// Combines the totals of a reduction's parts, half with half, so that each round is one vector operation.
template <int count, class T, class Combine> TD_INLINE T fold_first(T* totals, Combine combine) {
  constexpr int half = (count + 1) / 2;
  for (int i = half; i < count; i++) totals[i - half] = combine(totals[i - half], totals[i]);
  if constexpr (half > 1) return fold_first<half>(totals, combine);
  return totals[0];
}
template <int count, class T, class Combine> TD_INLINE T fold(T (&totals)[count], Combine combine) {
  return fold_first<count>(totals, combine);
}

// Measured from the nearer end, so that weights of 0 and 1 are exact.
template <class T> TD_INLINE T lerp(T a, T b, T weight) {
  const bool near_start = abs(weight) < T(0.5);
  return (near_start ? a : b) + (near_start ? weight : weight - 1) * (b - a);
}

template <class T> TD_INLINE T shift_left(T x, T by) { return uint64_t(by) < 8 * sizeof(T) ? T(x << by) : T(0); }
template <class T> TD_INLINE T shift_right(T x, T by) { return uint64_t(by) < 8 * sizeof(T) ? T(x >> by) : T(-(x < 0)); }

template <class T> TD_INLINE T divisor(T x, int& failed) {
  failed |= x == 0 ? ZERO_DIVISOR : 0;
  return x == 0 ? T(1) : x;
}
// Both have Python's rule for signs.
template <class T> TD_INLINE T remainder(T a, T b) {
  T rest;
  if constexpr (is_float<T>) {
    rest = fmod(a, b);
  } else {
    rest = a % (b == -1 ? 1 : b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
template <class T> TD_INLINE T floor_divide(T a, T b) {
  if constexpr (is_float<T>) {
    const T rest = fmod(a, b);
    return b == 0 ? a / b : round((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
  } else {
    if (b == -1) return -a;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

template <int64_t size, bool wraps> TD_INLINE int64_t checked(int64_t index, int& failed) {
  index += wraps && index < 0 ? size : 0;
  const bool outside = uint64_t(index) >= uint64_t(size);
  failed |= outside ? BAD_INDEX : 0;
  return outside ? 0 : index;
}
TD_INLINE int require(bool valid, int& failed) {
  failed |= valid ? 0 : FAILED_CHECK;
  return 0;
}

// exp and tanh in float32 are most of a small network's time, so they are inlined. Both are within 3 ulp.

TD_INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}
TD_INLINE float two_to_the(int32_t power) { return same_bits<float>((power + 127) << 23); }

// Splits x into power * ln(2) + r, and gives exp(r) - 1 from its Taylor series.
TD_INLINE float reduced_expm1(float x, int32_t& power) {
  const float big = 0x1.8p23f;  // adding it rounds to an integer, which is then in the low bits
  const float shifted = multiply_add(x, 1.44269504f, big), whole = shifted - big;
  power = same_bits<int32_t>(shifted) - same_bits<int32_t>(big);
  const float r = multiply_add(whole, -0x1.7f7d1cp-20f, multiply_add(whole, -0x1.62e4p-1f, x));  // ln(2) in two parts
  float series = multiply_add(r, 1.f / 5040, 1.f / 720);
  series = multiply_add(r, series, 1.f / 120);
  series = multiply_add(r, series, 1.f / 24);
  series = multiply_add(r, series, 1.f / 6);
  series = multiply_add(r, series, 1.f / 2);
  return multiply_add(r * r, series, r);
}
TD_INLINE float exp(float x) {
  int32_t power;
  x = x > 89.f ? 89.f : x;
  const float fraction = reduced_expm1(x < -104.f ? -104.f : x, power) + 1;
  return fraction * two_to_the(power >> 1) * two_to_the(power - (power >> 1));  // in two steps, to reach subnormals
}
TD_INLINE float tanh(float x) {
  int32_t power;
  const float size = abs(x), fraction = reduced_expm1(2 * (size > 10.f ? 10.f : size), power);
  const float scale = two_to_the(power), expm1 = multiply_add(fraction, scale, scale - 1);
  return __builtin_copysignf(expm1 / (expm1 + 2), x);
}
template <class T> TD_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

}  // namespace td
