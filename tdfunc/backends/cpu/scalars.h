// Functions of single numbers, with torch's results. They have no branches, so loops that call them are vectorized.
#include <stdint.h>

#define TD_INLINE static inline __attribute__((always_inline))
#define TD_METHOD inline __attribute__((always_inline))
#define TD_UNROLLED _Pragma("GCC unroll 16")
#define TD_SIMD _Pragma("omp simd")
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
TD_FROM_LIBM(sin, TD_VECTOR) TD_FROM_LIBM(cos, TD_VECTOR) TD_DECLARE(log, TD_VECTOR)
TD_FROM_LIBM(acos, TD_NEWER_VECTOR) TD_FROM_LIBM(asin, TD_NEWER_VECTOR) TD_FROM_LIBM(atan, TD_NEWER_VECTOR)
TD_FROM_LIBM(cosh, TD_NEWER_VECTOR) TD_FROM_LIBM(sinh, TD_NEWER_VECTOR) TD_FROM_LIBM(tan, TD_NEWER_VECTOR)
TD_DECLARE(erf, TD_NEWER_VECTOR) TD_FROM_LIBM(erfc, TD_NEWER_VECTOR) TD_DECLARE(expm1, TD_NEWER_VECTOR)
TD_FROM_LIBM(log10, TD_NEWER_VECTOR) TD_DECLARE(log1p, TD_NEWER_VECTOR) TD_FROM_LIBM(log2, TD_NEWER_VECTOR)
TD_FROM_LIBM(acosh, TD_NEWER_VECTOR) TD_FROM_LIBM(asinh, TD_NEWER_VECTOR) TD_FROM_LIBM(atanh, TD_NEWER_VECTOR)
TD_FROM_LIBM(exp2, TD_NEWER_VECTOR) TD_BINARY(hypot, TD_NEWER_VECTOR)
extern "C" double lgamma_r(double, int*) noexcept;
TD_BINARY(pow, TD_VECTOR) TD_BINARY(atan2, TD_NEWER_VECTOR) TD_BINARY(fmod, )

namespace td {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
#ifdef __aarch64__
constexpr bool IS_ARM = true;
#else
constexpr bool IS_ARM = false;
#endif

template <class T, int bytes> struct VectorOf {
  typedef T type __attribute__((vector_size(bytes), aligned(sizeof(T)), may_alias));
};

// An element of a dtype that is only copied.
template <int size> struct Bytes { char bytes[size]; };

template <class T> constexpr bool is_float = false;
template <> inline constexpr bool is_float<float> = true;
template <> inline constexpr bool is_float<double> = true;

template <class To, class From> TD_INLINE To same_bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
// A number that keeps its bits when it is converted to another type of the same width.
template <class From> struct Bits {
  From value;
  TD_METHOD explicit Bits(From value) : value(value) {}
  template <class To> TD_METHOD operator To() const { return same_bits<To>(value); }
};
int32_t same_width_integer(float);
int64_t same_width_integer(double);

// These make the compiler compute a number that nothing reads, and forget one that it knows.
TD_INLINE void keep(int x) { asm volatile("" : : "r"(x)); }
TD_INLINE int64_t hidden(int64_t x) { asm("" : "+r"(x)); return x; }
template <class T> TD_INLINE void trade(T& a, T& b) { T old = a; a = b; b = old; }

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

TD_INLINE float copysign(float x, float y) { return __builtin_copysignf(x, y); }
TD_INLINE double copysign(double x, double y) { return __builtin_copysign(x, y); }
template <class T> TD_INLINE bool is_negative(T x) {
  if constexpr (is_float<T>) return copysign(T(1), x) < 0;
  else return x < 0;
}

// a * b + c, rounded once where the processor can do that.
template <class T> TD_INLINE T multiply_add(T a, T b, T c) { return a * b + c; }
#if defined(__FMA__) || defined(__aarch64__)
TD_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TD_INLINE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#endif

// Reductions. Each `of` takes numbers or vectors.

struct Sum {
  template <class T> TD_INLINE T start() { return 0; }
  template <class T> TD_INLINE T of(T a, T b) { return a + b; }
};
struct Prod {
  template <class T> TD_INLINE T start() { return 1; }
  template <class T> TD_INLINE T of(T a, T b) { return a * b; }
};
struct Max {
  template <class T> TD_INLINE T start() { return lowest<T>(); }
  template <class T> TD_INLINE T of(T a, T b) { return (a > b) | (a != a) ? a : b; }
};
struct Min {
  template <class T> TD_INLINE T start() { return highest<T>(); }
  template <class T> TD_INLINE T of(T a, T b) { return (a < b) | (a != a) ? a : b; }
};

// Of two vectors, the even or the odd runs of `run` elements, taken in turns.
template <int... i> struct Indices {};
template <int count, int... i> struct UpTo : UpTo<count - 1, count - 1, i...> {};
template <int... i> struct UpTo<0, i...> : Indices<i...> {};
template <int run, bool odd, class Vector, int... i> TD_INLINE Vector runs_of(Vector a, Vector b, Indices<i...>) {
#define TD_PICKED (i / (2 * run) * 2 * run + odd * run + i % run + (i / run % 2) * int(sizeof...(i)))...
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, TD_PICKED);
#else
  return __builtin_shuffle(a, b, decltype(a < b){TD_PICKED});
#endif
}
template <int run, bool odd, class Vector> TD_INLINE Vector runs_of(Vector a, Vector b) {
  return runs_of<run, odd>(a, b, UpTo<sizeof(a) / sizeof(a[0])>());
}

// Running totals side by side. `count` is a multiple of `LANES`.
template <class How, class T, int count> struct Totals {
  static constexpr int LANES = (count & -count) * sizeof(T) < VECTOR_BYTES ? count & -count : VECTOR_BYTES / sizeof(T);
  typedef typename VectorOf<T, LANES * sizeof(T)>::type Vector;
  alignas(LANES * sizeof(T)) T totals[count];
  TD_METHOD Totals() {
    TD_UNROLLED for (int i = 0; i < count; i += LANES) *(Vector*)(totals + i) = How::template start<T>() - Vector{};
  }
  TD_METHOD void add(bool counts, int64_t i, T x) { totals[i] = How::of(totals[i], counts ? x : How::template start<T>()); }
  TD_METHOD void add(bool counts, int64_t i, T a, T b) { totals[i] = multiply_add(counts ? a : T(0), counts ? b : T(0), totals[i]); }
  TD_METHOD T operator[](int64_t i) const { return totals[i]; }
  TD_METHOD Vector vector() const {
    Vector all = *(const Vector*)totals;
    TD_UNROLLED for (int i = LANES; i < count; i += LANES) all = How::of(all, *(const Vector*)(totals + i));
    return all;
  }
  template <int run = LANES / 2> TD_INLINE T folded(Vector x) {
    if constexpr (run == 0) return x[0];
    else return folded<run / 2>(How::of(x, runs_of<run, true>(x, x)));
  }
  TD_METHOD T all() const { return folded(vector()); }
};

// The totals of `count` rows, a power of two. Each round of `fold` halves the vectors, and the numbers of each row.
template <class How, class T, int count, int width> struct Rows {
  typedef Totals<How, T, width> Row;
  typedef typename Row::Vector Vector;
  static constexpr int LANES = Row::LANES, GROUP = count < LANES ? count : LANES;
  Vector rows[count];
  TD_METHOD void keep(int64_t i, const Row& row) { rows[i] = row.vector(); }
  template <int run = 1> TD_METHOD void fold() {
    if constexpr (run < LANES) {
      constexpr int step = run < GROUP ? 2 * run : GROUP;
      TD_UNROLLED for (int i = 0; i < count; i += step) {
        const Vector a = rows[i], b = rows[run < GROUP ? i + run : i];
        rows[i] = How::of(runs_of<run, false>(a, b), runs_of<run, true>(a, b));
      }
      fold<2 * run>();
    } else {
      for (int i = 1; i < count / GROUP; i++) rows[i] = rows[i * GROUP];
    }
  }
  TD_METHOD T operator[](int64_t i) const { return ((const T*)rows)[i]; }
};

// Sums of many terms. Those of float32 are kept in float64, and those of float64 along with what rounding took away.
template <class T, int count> struct LongSums : Totals<Sum, double, count> {};
template <int count> struct LongSums<double, count> {
  Totals<Sum, double, count> sums, errors;
  TD_METHOD void add(bool counts, int64_t i, double term, double factor = 1) {
    const double x = counts ? term * factor : 0, old = sums[i], sum = old + x, added = sum - old;
    const double error = (old - (sum - added)) + (x - added);
    sums.totals[i] = sum;
    errors.add(error == error, i, error);  // with an infinity there is nothing to mend
  }
  TD_METHOD double operator[](int64_t i) const { return sums[i] + errors[i]; }
  TD_METHOD double all() const { return sums.all() + errors.all(); }
};

// Measured from the nearer end, so that weights of 0 and 1 are exact.
template <class T> TD_INLINE T lerp(T a, T b, T weight) {
  const bool near_start = abs(weight) < T(0.5);
  return (near_start ? a : b) + (near_start ? weight : weight - 1) * (b - a);
}

template <class T> TD_INLINE T shift_left(T x, T by) { return uint64_t(by) < 8 * sizeof(T) ? T(x << by) : T(0); }
template <class T> TD_INLINE T shift_right(T x, T by) { return uint64_t(by) < 8 * sizeof(T) ? T(x >> by) : T(-(x < 0)); }

// Where a check notes that it has failed.
struct Report {
  int& failed;
  int bit;
  TD_METHOD int unless(bool valid) const { return failed |= valid ? 0 : bit, 0; }
};
template <class T> TD_INLINE T checked_divisor(T x, Report report) { return report.unless(x != 0), x == 0 ? T(1) : x; }
// A zero that the compiler cannot see. If g++ 12 can tell that an index is a comparison, it gathers at -1 instead of 1.
TD_INLINE int64_t opaque_zero() {
  int64_t zero = 0;
  asm("" : "+r"(zero));
  return zero;
}
TD_INLINE int64_t checked_index(int64_t index, int64_t size, bool wraps, Report report) {
  index += wraps && index < 0 ? size : 0;
  const bool is_inside = uint64_t(index) < uint64_t(size);
  return report.unless(is_inside), is_inside ? index : 0;
}

template <class T> TD_INLINE T fmod(T a, T b) { return a % (b == -1 ? 1 : b); }
template <class T> TD_INLINE T truncated_divide(T a, T b) {
  if constexpr (is_float<T>) return trunc(a / b);
  else return b == -1 ? -a : a / b;
}
// Both have Python's rule for signs.
template <class T> TD_INLINE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? T(rest + b) : rest;
}
template <class T> TD_INLINE T floor_divide(T a, T b) {
  const T rest = fmod(a, b), lower = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_float<T>) {
    const T quotient = (a - rest) / b - lower, whole = floor(quotient);
    return b == 0 ? a / b : quotient == 0 ? copysign(T(0), a / b) : whole + T(quotient - whole > T(0.5));
  } else {
    return truncated_divide(a, b) - lower;
  }
}

template <class T> TD_INLINE T whole_power(T base, T exponent) {
  if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
  T result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
template <class T> TD_INLINE T nextafter(T x, T goal) {
  const T next = same_bits<T>(same_bits<decltype(same_width_integer(x))>(x) + ((x < goal) == (x > 0) ? 1 : -1));
  const T least = copysign(same_bits<T>(decltype(same_width_integer(x))(1)), goal);
  return (x != x) | (goal != goal) ? x + goal : x == goal ? goal : x == 0 ? least : next;
}

template <class T, class... Rest> TD_INLINE T polynomial(T x, double constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return T(constant);
  else return multiply_add(x, polynomial(x, rest...), T(constant));
}

// These functions in float32 are most of a small network's time, so they are inlined. Each is within 3 ulp.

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
TD_INLINE float expm1(float x) {
  int32_t power;
  const float below = x > 89.f ? 89.f : x, fraction = reduced_expm1(below < -20.f ? -20.f : below, power);
  const float half = two_to_the(power - 1), twice = 2 * multiply_add(fraction, half, half - 0.5f);
  return abs(x) < 0x1p-30f ? x : twice;
}
TD_INLINE float tanh(float x) {
  int32_t power;
  const float size = abs(x), fraction = reduced_expm1(2 * (size > 10.f ? 10.f : size), power);
  const float scale = two_to_the(power), expm1 = multiply_add(fraction, scale, scale - 1);
  return __builtin_copysignf(expm1 / (expm1 + 2), x);
}
// x is 2^power * (1 + f), with 1 + f between the roots of 1/2 and 2. The polynomial fits (log(1 + f) - f) / f^2.
TD_INLINE float log(float x) {
  const bool is_subnormal = x < 0x1p-126f;
  const int32_t bits = same_bits<int32_t>(is_subnormal ? x * 0x1p24f : x), power = (bits - 0x3f3504f3) >> 23;
  const float f = same_bits<float>(bits - power * (1 << 23)) - 1, whole = float(power) - (is_subnormal ? 24.f : 0.f);
  const float rest = polynomial(f, -0.499999977, 0.333333215, -0.250007722, 0.200019689, -0.166276, 0.141890003,
    -0.131016338, 0.128217494, -0.078666676);
  const float y = multiply_add(whole, 0.693147181f, multiply_add(f * f, rest, f));
  return (x > 0) & (x < highest<float>()) ? y : x == 0 ? lowest<float>() : x < 0 ? __builtin_nanf("") : x;
}
TD_INLINE float log1p(float x) {
  const float sum = 1 + x, y = log(sum), mended = y + (x - (sum - 1)) / sum;  // for what the sum has rounded away
  return sum == 1 ? x : (sum > 0) & (sum < 0x1p24f) ? mended : y;
}
// The polynomials fit erf(x) / x - 1 up to 1, and from there the logarithm of erfc(x).
TD_INLINE float erf(float x) {
  const float size = abs(x), beyond = (size > 4 ? 4 : size) - 1;
  const float near = polynomial(x * x, 0.128379166, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194,
    -0.000801885499, 7.88249711e-05);
  const float far = polynomial(beyond, -1.84960551, -2.63896725, -0.843110922, -0.0415442009, 0.0100043647,
    -0.00196865, 0.000269120496, -1.81733614e-05);
  int32_t power;
  const float fraction = reduced_expm1(far, power) + 1;
  return size < 1 ? multiply_add(x, near, x) : copysign(1 - fraction * two_to_the(power), x);
}
template <class T> TD_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// Activations. Both sides of a choice are computed first, since a call inside a branch cannot be vectorized.

template <class T> TD_INLINE T either(bool first, T a, T b) { return first ? a : b; }
template <class T> TD_INLINE T silu(T x) { return x / (1 + exp(-x)); }
template <class T> TD_INLINE T silu_backward(T slope, T x) { return slope * sigmoid(x) * (1 + x * (1 - sigmoid(x))); }
template <class T> TD_INLINE T softplus(T x, T beta, T limit) { return either(x * beta > limit, x, log1p(exp(x * beta)) / beta); }
template <class T> TD_INLINE T softplus_backward(T slope, T x, T beta, T limit) {
  const T power = exp(x * beta);
  return either(x * beta > limit, slope, slope * power / (power + 1));
}
template <class T> TD_INLINE T elu(T x, T alpha, T scale, T input_scale) {
  return either(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
}
template <class T> TD_INLINE T elu_backward(T slope, T alpha, T scale, T input_scale, T is_result, T x) {
  return slope * either(x <= 0, input_scale * (is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale)), scale);
}
template <class T> TD_INLINE T gelu_none(T x) { return x * T(0.5) * (1 + erf(x * T(0.7071067811865476))); }
template <class T> TD_INLINE T gelu_backward_none(T slope, T x) {
  return slope * (T(0.5) * (1 + erf(x * T(0.7071067811865476))) + x * (exp(x * x * T(-0.5)) * T(0.3989422804014327)));
}
template <class T> TD_INLINE T gelu_gate(T x) { return tanh(T(0.7978845608028654) * (x + T(0.044715) * (x * x * x))); }
template <class T> TD_INLINE T gelu_tanh(T x) { return T(0.5) * x * (1 + gelu_gate(x)); }
template <class T> TD_INLINE T gelu_backward_tanh(T slope, T x) {
  const T gate = gelu_gate(x), inner = T(0.7978845608028654) * (1 + T(3 * 0.044715) * (x * x));
  return slope * (T(0.5) * (1 + gate) + T(0.5) * x * (1 - gate * gate) * inner);
}
template <class T> TD_INLINE T logaddexp(T a, T b) {
  return either((a == b) & (abs(a) == highest<T>()), a, max(a, b) + log1p(exp(-abs(a - b))));
}
template <class T> TD_INLINE T times_logarithm(T x, T y, T logarithm) { return (x == 0) & (y == y) ? 0 : x * logarithm; }

// erfinv(x) / x is smooth in w = -log(1 - x * x). The polynomials interpolate it at Chebyshev points, to within 5e-8:
// the first for w up to 5, and the second, in sqrt(w), for all larger w that a double can give.
template <class T> TD_INLINE T erfinv(T x) {
  const T size = abs(x), w = -log((1 - size) * (1 + size));
  const T near = polynomial(w - T(2.5), 1.501409360, 2.466402791e-1, -4.177392875e-3, -1.252726392e-3, 2.183493862e-4,
                            -4.972419688e-6, -3.463985269e-6, 4.681313477e-7, 2.333596730e-8, -8.931925945e-9);
  const T far = polynomial(sqrt(abs(w)) - 4, 3.839783923, 1.009492842, 1.257013379e-3, -8.655246430e-4, 3.313191816e-4,
                           -1.267904570e-4, 4.185897031e-5, -2.205979819e-5, 2.676109213e-5, -1.524924817e-5,
                           1.170348593e-6, 1.558248390e-6, -3.643451673e-7);
  T y = size * (w < 5 ? near : far);
  if constexpr (sizeof(T) == 8) {  // one step of Halley's method gives a double all its digits
    const T error = size < 0.5 ? erf(y) - size : (1 - size) - erfc(y), step = error * exp(y * y) * 0.886226925452758;
    y -= step / (1 + y * step);
  }
  return copysign(size == 1 ? highest<T>() : y, x);
}

// The tails of the normal distribution, in float64.

// exp(x * x) * erfc(x). Beyond 25, where those would leave the range, it follows its asymptotic series.
template <class T> TD_INLINE T special_erfcx(T number) {
  const double x = number, high = same_bits<double>(same_bits<int64_t>(x) & -(1ll << 27));  // whose square is exact
  const double near = exp(high * high) * exp((x - high) * (x + high)) * erfc(x);
  const double far = 0.5641895835477563 / x * polynomial(0.5 / (x * x), 1, -1, 3, -15, 105, -945, 10395, -135135);
  return either(x > 25, far, either(x < -27, highest<double>(), near));
}
template <class T> TD_INLINE T special_log_ndtr(T number) {
  const double t = number * 0.7071067811865476;
  return either(number < -1, log(special_erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2));
}
// From a rough rational guess (Abramowitz and Stegun, 26.2.23), by two steps of Halley's method.
template <class T> TD_INLINE T special_ndtri(T number) {
  const double p = number, tail = p < 0.5 ? p : 1 - p, logarithm = log(tail), t = sqrt(-2 * logarithm);
  double x = either(tail > 0.49, (0.5 - tail) * 2.5066, t - polynomial(t, 2.515517, 0.802853, 0.010328) / polynomial(t, 1, 1.432788, 0.189269, 0.001308));
  TD_UNROLLED for (int i = 0; i < 2; i++) {
    const double y = x * 0.7071067811865476, excess = either(tail > 0.25, 0.5 - tail - erf(y) / 2, erfc(y) / 2 - tail);
    const double step = excess / tail * exp(y * y + logarithm) * 2.5066282746310007;
    x += step / (1 - x * step / 2);
  }
  return copysign(tail == 0 ? highest<double>() : x, p - 0.5);
}

// The logarithm of the gamma function, and its derivatives, in float64. A negative x is reflected to 1 - x. That is
// raised by 10 through the recurrence, which brings it to where Stirling's series is exact.
constexpr double PI = 3.14159265358979323846;

// sin(pi * x) from its Taylor series, for x up to a half in size.
TD_INLINE double sine_of_pi_times(double x) {
  double series = 1;
  TD_UNROLLED for (int n = 22; n > 0; n -= 2) series = multiply_add(series, x * x * (-PI * PI / (n * (n + 1))), 1.);
  return PI * x * series;
}

template <class T> TD_INLINE T lgamma(T number) {
  int sign;
  if constexpr (sizeof(T) == 8) return lgamma_r(number, &sign);  // the series would lose digits near the zeros
  const double x = number, y = x < 0 ? 1 - x : x, z = y + 10, r = 1 / z;
  double product = y * r;
  _Pragma("GCC unroll 9") for (int i = 1; i < 10; i++) product *= (y + i) * r;
  const double series = r * polynomial(r * r, 1. / 12, -1. / 360, 1. / 1260, -1. / 1680, 1. / 1188, -691. / 360360);
  const double rest = (y - 0.5) * log(z) - z + 0.918938533204672742 + series;
  const double logarithm = log(product * either(x < 0, PI / abs(sine_of_pi_times(x - round(x))), 1.));
  return abs(x) == highest<double>() ? abs(x) : (x == 1) | (x == 2) ? 0 : x < 0 ? logarithm - rest : rest - logarithm;
}
template <class T> TD_INLINE T digamma(T number) {
  const double x = number, y = x < 0 ? 1 - x : x, z = y + 10, r = 1 / z;
  double steps = 0;
  _Pragma("GCC unroll 10") for (int i = 0; i < 10; i += 2) steps += (2 * y + (2 * i + 1)) / ((y + i) * (y + (i + 1)));
  const double series = polynomial(r * r, 0, 1. / 12, -1. / 120, 1. / 252, -1. / 240, 1. / 132, -691. / 32760, 1. / 12);
  const double positive = log(z) - 0.5 * r - series - (y > 1e100 ? 0 : steps), fraction = x - round(x);
  const double cotangent = sine_of_pi_times(0.5 - abs(fraction)) / sine_of_pi_times(fraction);
  const double reflected = fraction == 0 ? __builtin_nan("") : positive - PI * cotangent;
  return x < 0 ? reflected : positive;
}
template <class T> TD_INLINE T trigamma(T number) {
  const double x = number, y = x < 0 ? 1 - x : x, r = 1 / (y + 10), angle = PI / sine_of_pi_times(x - round(x));
  double total = r * (0.5 * r + polynomial(r * r, 1, 1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6));
  _Pragma("GCC unroll 10") for (int i = 0; i < 10; i++) total += 1 / ((y + i) * (y + i));
  return x < 0 ? angle * angle - total : total;
}

}  // namespace td
