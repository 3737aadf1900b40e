// Operations on one small matrix or column at a time, with torch's results. Each takes its results first.
namespace td {

template <class T, int64_t R, int64_t C, int64_t row_step, int64_t column_step> struct Matrix {
  typedef T Element;
  static constexpr int64_t rows = R, columns = C;
  static constexpr bool is_contiguous = row_step == 1;  // each of its columns
  T* start;
  TD_METHOD T& operator()(int64_t i, int64_t j = 0) const { return start[i * row_step + j * column_step]; }
};
#define TD_EACH(i, count) for (int64_t i = 0; i < count; i++)

// Running totals. Those of float32 are kept in float64.

template <class T> struct Wider { typedef T Type; };
template <> struct Wider<float> { typedef double Type; };

template <class Out, class In> TD_INLINE void cumsum(Out out, In x) {
  typename Wider<typename In::Element>::Type total = 0;
  TD_EACH(i, In::rows) out(i) = total += x(i);
}
template <class Out, class In> TD_INLINE void cumprod(Out out, In x) {
  typename Wider<typename In::Element>::Type total = 1;
  TD_EACH(i, In::rows) out(i) = total *= x(i);
}
template <class Out, class In> TD_INLINE void logcumsumexp(Out out, In x) {
  double total = lowest<double>();
  TD_EACH(i, In::rows) {
    const double high = max<double>(total, x(i)), low = min<double>(total, x(i));
    out(i) = total = high == low && abs(high) == highest<double>() ? high : high + log1p(exp(low - high));
  }
}
// Of equal elements the last counts, and a NaN stays.
template <bool largest, class Out, class At, class In> TD_INLINE void running_extreme(Out out, At at, In x) {
  auto best = x(0);
  int64_t where = 0;
  TD_EACH(i, In::rows) {
    if (x(i) != x(i) || (largest ? x(i) >= best : x(i) <= best)) best = x(i), where = i;
    out(i) = best, at(i) = where;
  }
}
template <class Out, class At, class In> TD_INLINE void cummax(Out out, At at, In x) { running_extreme<true>(out, at, x); }
template <class Out, class At, class In> TD_INLINE void cummin(Out out, At at, In x) { running_extreme<false>(out, at, x); }

// Sorting. Each number becomes an integer in the same order, in which NaN is the largest and both zeros are equal.

template <class T> TD_INLINE auto sort_key(T x) {
  if constexpr (is_float<T>) {
    typedef decltype(same_width_integer(x)) Key;
    const Key bits = same_bits<Key>(abs(x));
    return x != x ? highest<Key>() : x < 0 ? Key(-bits) : bits;
  } else {
    return x + 0;
  }
}

// Fills `order` with the positions of the keys, from the least on. Equal keys keep their order.
template <int64_t size, class Key> TD_NOINLINE static void order_of(const Key* keys, int32_t* order) {
  if constexpr (size <= 256) {  // counting the keys before each one takes few vector operations
    Key ranks[size] = {};
    TD_EACH(j, size) {
      const Key other = keys[j];
      TD_SIMD for (Key i = 0; i < size; i++) ranks[i] += (other < keys[i]) | (other == keys[i]) & (Key(j) < i);
    }
    TD_EACH(i, size) order[ranks[i]] = i;
  } else {  // a byte at a time, from the lowest
    int32_t spare[size], *from = order, *to = spare;
    TD_EACH(i, size) order[i] = i;
    TD_EACH(byte, int64_t(sizeof(Key))) {
      auto digit = [&](int32_t i) { return uint8_t(keys[i] >> 8 * byte) ^ (byte == sizeof(Key) - 1 ? 128 : 0); };
      int32_t starts[257] = {};
      TD_EACH(i, size) starts[digit(i) + 1]++;
      TD_EACH(i, 256) starts[i + 1] += starts[i];
      TD_EACH(i, size) to[starts[digit(from[i])]++] = from[i];
      trade(from, to);
    }
  }
}

// Fills `order` with the positions of the `wanted` least keys, from the least on.
template <int64_t size, int64_t wanted, class Key> TD_INLINE void order_of_few(const Key* keys, int32_t* order) {
  // At least `wanted` keys are at or below the bound, which is found from the least key in each of some groups.
  constexpr int64_t groups = wanted <= 10 ? 16 : 32;
  Key least[groups], best[wanted];
  TD_EACH(j, groups) least[j] = highest<Key>();
  TD_EACH(round, size / groups) {
    TD_SIMD TD_EACH(j, groups) least[j] = min(least[j], keys[round * groups + j]);
  }
  int32_t ranking[groups];
  order_of<groups>(least, ranking);
  const Key bound = least[ranking[wanted - 1]];
  int32_t candidates[size], count = 0;
  _Pragma("GCC unroll 4") TD_EACH(i, size) candidates[count] = i, count += keys[i] <= bound;
  for (int64_t next = 0, found = 0; next < count; next++) {
    const Key own = keys[candidates[next]];
    if (found == wanted && own >= best[wanted - 1]) continue;
    int64_t j = found < wanted ? found++ : wanted - 1;
    for (; j > 0 && best[j - 1] > own; j--) best[j] = best[j - 1], order[j] = order[j - 1];
    best[j] = own, order[j] = candidates[next];
  }
}

// Fills `order`, at least up to `wanted`, with the positions in the sorted column. Tells whether any of those are equal.
template <bool descending, int64_t wanted, class In> TD_INLINE bool order_column(In x, int32_t* order) {
  typename In::Element copy[In::rows];
  const auto* column = In::is_contiguous ? x.start : copy;
  decltype(sort_key(x(0))) keys[In::rows];
  if (!In::is_contiguous) TD_EACH(i, In::rows) copy[i] = x(i);
  TD_SIMD TD_EACH(i, In::rows) keys[i] = descending ? ~sort_key(column[i]) : sort_key(column[i]);
  if constexpr (wanted <= 32 && In::rows > 64) order_of_few<In::rows, wanted>(keys, order);
  else order_of<In::rows>(keys, order);
  bool has_ties = false;
  TD_EACH(i, wanted - 1) has_ties |= keys[order[i]] == keys[order[i + 1]];
  return has_ties;
}

// The elements from number `first` on of the sorted column. A median is NaN if any element is.
template <bool descending, int64_t first, bool is_median, class Out, class At, class In> TD_INLINE void sort(Out out, At at, In x) {
  int32_t order[In::rows];
  order_column<descending, first + Out::rows>(x, order);
  for (int64_t i = In::rows - 1; is_median && i >= 0; i--) order[first] = x(i) != x(i) ? i : order[first];
  TD_EACH(i, Out::rows) out(i) = x(order[first + i]), at(i) = order[first + i];
}

// Bisection. Only a sequence that is known to be in order may be looked at in other places than torch does.
template <bool right, class Out, class Sequence, class In> TD_INLINE void search(Out out, Sequence sequence, In x) {
  constexpr int64_t size = Sequence::rows, group = In::rows < 8 ? In::rows : 8;
  auto is_after = [&](int64_t i, auto value) { return !(right ? sequence(i) > value : sequence(i) >= value); };
  bool is_in_order = size <= 32 * In::rows;
  for (int64_t i = 1; is_in_order && i < size; i++) is_in_order = sequence(i - 1) <= sequence(i);
  for (int64_t next = 0; is_in_order && next < In::rows; next += group) {  // several at once, without branches
    const int64_t first = min(next, In::rows - group);
    int64_t starts[group] = {};
    _Pragma("GCC unroll 1") for (int64_t left = size; left > 1; left -= left / 2) {
      TD_UNROLLED TD_EACH(i, group) starts[i] += left / 2 & -int64_t(is_after(starts[i] + left / 2, x(first + i)));
    }
    TD_UNROLLED TD_EACH(i, group) out(first + i) = starts[i] + is_after(starts[i], x(first + i));
  }
  for (int64_t i = 0; !is_in_order && i < In::rows; i++) {
    int64_t start = 0;
    for (int64_t end = size; start < end;) {
      const int64_t middle = (start + end) / 2;
      if (is_after(middle, x(i))) start = middle + 1;
      else end = middle;
    }
    out(i) = start;
  }
}

// Linear algebra, with LAPACK's conventions: pivots count from 1, and `info` is the first step that has failed, or 0.

template <class LU, class Pivots, class Info, class In> TD_INLINE void lu_factor(LU lu, Pivots pivots, Info info, In x) {
  constexpr int64_t n = In::rows;
  typename In::Element a[n][n];
  TD_EACH(i, n) TD_EACH(j, n) a[i][j] = x(i, j);
  info(0) = 0;
  TD_EACH(k, n) {
    int64_t pivot = k;
    for (int64_t i = k + 1; i < n; i++) pivot = abs(a[i][k]) > abs(a[pivot][k]) ? i : pivot;
    pivots(k) = pivot + 1;
    TD_EACH(j, n) trade(a[k][j], a[pivot][j]);
    if (a[k][k] == 0) {
      info(0) = info(0) ? info(0) : k + 1;
      continue;
    }
    for (int64_t i = k + 1; i < n; i++) {
      const auto factor = a[i][k] /= a[k][k];
      _Pragma("omp simd if(simd: n > 8)") for (int64_t j = k + 1; j < n; j++) a[i][j] -= factor * a[k][j];
    }
  }
  TD_EACH(i, n) TD_EACH(j, n) lu(i, j) = a[i][j];
}

// The width of the pieces in which rows of this length are worked on: a power of two that fills up to four vectors.
template <class T> constexpr int64_t piece_of(int64_t length) {
  return smaller(power_of_two_within(2 * length - 1), 4 * VECTOR_BYTES / sizeof(T));
}

// Takes `factor(k)` times row `k` from row `i`, for each `k` from `first` to `last`, in `width` columns from `column` on.
template <int64_t width, class T, int64_t n, int64_t length, class Factor>
TD_INLINE void eliminate(T (&x)[n][length], int64_t i, int64_t column, int64_t first, int64_t last, Factor factor) {
  constexpr int lanes = smaller(width, VECTOR_BYTES / sizeof(T)), count = width / lanes;
  typedef typename VectorOf<T, lanes * sizeof(T)>::type Vector;
  Vector rest[count];
  TD_UNROLLED TD_EACH(j, count) rest[j] = ((Vector*)(x[i] + column))[j];
  for (int64_t k = first; k < last; k++) {
    const T times = factor(k);
    TD_UNROLLED TD_EACH(j, count) rest[j] -= times * ((Vector*)(x[k] + column))[j];
  }
  TD_UNROLLED TD_EACH(j, count) ((Vector*)(x[i] + column))[j] = rest[j];
}

// Solves with one triangle of `a`, or of its transpose, in place.
template <bool upper, bool unit, bool turned, class A, class T, int64_t n, int64_t width> TD_INLINE void substitute(A a, T (&x)[n][width]) {
  TD_EACH(step, n) {
    const int64_t i = upper ? n - 1 - step : step;
    eliminate<width>(x, i, 0, upper ? i + 1 : 0, upper ? n : i, [&](int64_t k) { return turned ? a(k, i) : a(i, k); });
    const T diagonal = unit ? 1 : a(i, i);
    TD_SIMD TD_EACH(j, width) x[i][j] /= diagonal;
  }
}

// The same for one column. Each unknown is taken from all others at once, so that no sum waits for its last term.
template <bool upper, bool unit, bool turned, class A, class T, int64_t n> TD_INLINE void substitute(A a, T (&x)[n][1]) {
  TD_EACH(step, n) {
    const int64_t k = upper ? n - 1 - step : step;
    const T known = unit ? x[k][0] : x[k][0] /= a(k, k);
    for (int64_t i = upper ? 0 : k + 1; i < (upper ? k : n); i++) x[i][0] -= known * (turned ? a(k, i) : a(i, k));
  }
}

// Calls `solve` on a copy of a few columns at a time. The last few may overlap those before.
template <class Out, class In, class Solve> TD_INLINE void by_columns(Out out, In b, Solve solve) {
  constexpr int64_t width = piece_of<typename Out::Element>(Out::columns), count = smaller(width, Out::columns);
  for (int64_t next = 0; next < Out::columns; next += count) {
    const int64_t first = min(next, Out::columns - count);
    alignas(64) typename Out::Element x[Out::rows][width];
    TD_EACH(i, Out::rows) {
      TD_SIMD TD_EACH(j, width) x[i][j] = 0;
      TD_SIMD TD_EACH(j, count) x[i][j] = b(i, first + j);
    }
    solve(x);
    TD_EACH(i, Out::rows) {
      TD_SIMD TD_EACH(j, count) out(i, first + j) = x[i][j];
    }
  }
}

template <bool upper, bool unit, class Out, class A, class In> TD_INLINE void triangular_solve(Out out, A a, In b) {
  by_columns(out, b, [&](auto& x) { substitute<upper, unit, false>(a, x); });
}

template <bool turned, class Out, class LU, class Pivots, class In> TD_INLINE void lu_solve(Out out, LU lu, Pivots pivots, In b) {
  by_columns(out, b, [&](auto& x) {
    auto exchange = [&](int64_t k) { TD_EACH(j, int64_t(sizeof(x[0]) / sizeof(x[0][0]))) trade(x[k][j], x[pivots(k) - 1][j]); };
    if (!turned) TD_EACH(k, LU::rows) exchange(k);
    substitute<false, !turned, turned>(lu, x);
    substitute<true, turned, turned>(lu, x);
    if (turned) TD_EACH(k, LU::rows) exchange(LU::rows - 1 - k);
  });
}

template <class Out, class LU, class Pivots> TD_INLINE void det(Out out, LU lu, Pivots pivots) {
  typename LU::Element product = 1;
  TD_EACH(k, LU::rows) product *= pivots(k) == k + 1 ? lu(k, k) : -lu(k, k);
  out(0) = product;
}
template <class Sign, class Out, class LU, class Pivots> TD_INLINE void slogdet(Sign signs, Out out, LU lu, Pivots pivots) {
  typename LU::Element product = 1, total = 0;
  TD_EACH(k, LU::rows) product *= sign(pivots(k) == k + 1 ? lu(k, k) : -lu(k, k)), total += log(abs(lu(k, k)));
  signs(0) = product, out(0) = total;
}

template <class Out, class Info, class In> TD_INLINE void cholesky(Out out, Info info, In x) {
  typedef typename In::Element T;
  constexpr int64_t n = In::rows, width = n <= 4 ? 1 : piece_of<T>(n), length = pieces(n, width) * width;
  alignas(64) T a[n][length] = {};  // the transpose, so that each update runs along a row
  TD_EACH(j, n) for (int64_t i = j; i < n; i++) a[j][i] = x(i, j);
  info(0) = 0;
  TD_EACH(j, n) {
    const int64_t first = j / width * width;  // what lies before the diagonal is computed too, but never used
    for (int64_t i = first; i < n; i += width) eliminate<width>(a, j, i, 0, j, [&](int64_t k) { return a[k][j]; });
    if (!(a[j][j] > 0)) {
      info(0) = j + 1;
      break;
    }
    const T root = sqrt(a[j][j]);
    for (int64_t i = first; i < n; i += width) {
      TD_SIMD TD_EACH(k, width) a[j][i + k] /= root;
    }
    a[j][j] = root;
  }
  TD_EACH(j, n) TD_EACH(i, n) out(i, j) = i < j ? 0 : a[j][i];
}

}  // namespace td
