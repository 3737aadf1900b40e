// Operations on one small matrix or column at a time, with torch's results. Each takes its results first.
namespace td {

template <class T, int64_t R, int64_t C, int64_t row_step, int64_t column_step> struct Matrix {
  typedef T Element;
  static constexpr int64_t rows = R, columns = C;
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
      _Pragma("omp simd") for (Key i = 0; i < size; i++) ranks[i] += (other < keys[i]) | (other == keys[i]) & (Key(j) < i);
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
      swap(from, to);
    }
  }
}

// The elements from number `first` on of the sorted column. A median is NaN if any element is.
template <bool descending, int64_t first, bool is_median, class Out, class At, class In> TD_INLINE void sort(Out out, At at, In x) {
  constexpr int64_t size = In::rows, wanted = first + Out::rows;
  auto key = [&](int64_t i) { return descending ? ~sort_key(x(i)) : sort_key(x(i)); };
  constexpr bool is_few = wanted <= 16 && size > 16 * wanted;
  decltype(key(0)) keys[is_few ? wanted : size];
  int32_t order[is_few ? wanted : size];
  if constexpr (is_few) {  // keep the best so far in order
    TD_EACH(i, size) {
      const auto own = key(i);
      if (i >= wanted && own >= keys[wanted - 1]) continue;
      int64_t j = min(i, wanted - 1);
      for (; j > 0 && keys[j - 1] > own; j--) keys[j] = keys[j - 1], order[j] = order[j - 1];
      keys[j] = own, order[j] = i;
    }
  } else {
    _Pragma("omp simd") TD_EACH(i, size) keys[i] = key(i);
    order_of<size>(keys, order);
  }
  for (int64_t i = size - 1; is_median && i >= 0; i--) order[first] = x(i) != x(i) ? i : order[first];
  TD_EACH(i, Out::rows) out(i) = x(order[first + i]), at(i) = order[first + i];
}

// Bisects for many values at once, and looks at the same elements as torch, so that NaN gives the same position.
template <bool right, class Out, class Sequence, class In> TD_INLINE void search(Out out, Sequence sequence, In x) {
  for (int64_t first = 0; first < In::rows; first += 64) {
    const int64_t count = min<int64_t>(64, In::rows - first);
    int32_t starts[64], ends[64];
    TD_EACH(i, 64) starts[i] = 0, ends[i] = Sequence::rows;
    for (int64_t left = Sequence::rows; left; left /= 2) {
      _Pragma("omp simd") TD_EACH(i, count) {
        const int32_t start = starts[i], end = ends[i], middle = (start + end) >> 1;
        const auto there = sequence(min<int32_t>(middle, Sequence::rows - 1)), value = x(first + i);
        const bool is_before = right ? there > value : there >= value;
        starts[i] = is_before | (start == end) ? start : middle + 1;
        ends[i] = is_before ? middle : end;
      }
    }
    TD_EACH(i, count) out(first + i) = starts[i];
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
    TD_EACH(j, n) swap(a[k][j], a[pivot][j]);
    if (a[k][k] == 0) {
      info(0) = info(0) ? info(0) : k + 1;
      continue;
    }
    for (int64_t i = k + 1; i < n; i++) {
      const auto factor = a[i][k] /= a[k][k];
      for (int64_t j = k + 1; j < n; j++) a[i][j] -= factor * a[k][j];
    }
  }
  TD_EACH(i, n) TD_EACH(j, n) lu(i, j) = a[i][j];
}

// Solves with one triangle of `a`, or of its transpose, in place.
template <bool upper, bool unit, bool turned, class A, class T, int64_t n, int64_t width> TD_INLINE void substitute(A a, T (&x)[n][width]) {
  TD_EACH(step, n) {
    const int64_t i = upper ? n - 1 - step : step;
    for (int64_t k = upper ? i + 1 : 0; k < (upper ? n : i); k++) {
      const T factor = turned ? a(k, i) : a(i, k);
      TD_EACH(j, width) x[i][j] -= factor * x[k][j];
    }
    if (!unit) TD_EACH(j, width) x[i][j] /= a(i, i);
  }
}

// Calls `solve` on a copy of a few columns at a time. The last few may overlap those before.
template <class Out, class In, class Solve> TD_INLINE void by_columns(Out out, In b, Solve solve) {
  constexpr int64_t width = Out::columns < 16 ? Out::columns : 16;
  for (int64_t next = 0; next < Out::columns; next += width) {
    const int64_t first = min(next, Out::columns - width);
    typename Out::Element x[Out::rows][width];
    TD_EACH(i, Out::rows) TD_EACH(j, width) x[i][j] = b(i, first + j);
    solve(x);
    TD_EACH(i, Out::rows) TD_EACH(j, width) out(i, first + j) = x[i][j];
  }
}

template <bool upper, bool unit, class Out, class A, class In> TD_INLINE void triangular_solve(Out out, A a, In b) {
  by_columns(out, b, [&](auto& x) { substitute<upper, unit, false>(a, x); });
}

template <bool turned, class Out, class LU, class Pivots, class In> TD_INLINE void lu_solve(Out out, LU lu, Pivots pivots, In b) {
  by_columns(out, b, [&](auto& x) {
    auto exchange = [&](int64_t k) { TD_EACH(j, int64_t(sizeof(x[0]) / sizeof(x[0][0]))) swap(x[k][j], x[pivots(k) - 1][j]); };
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
  constexpr int64_t n = In::rows;
  typename In::Element a[n][n];  // the transpose, so that each update runs along a row
  TD_EACH(j, n) TD_EACH(i, n) a[j][i] = i < j ? 0 : x(i, j);
  info(0) = 0;
  TD_EACH(j, n) {
    TD_EACH(k, j) for (int64_t i = j; i < n; i++) a[j][i] -= a[k][j] * a[k][i];
    if (!(a[j][j] > 0)) {
      info(0) = j + 1;
      break;
    }
    a[j][j] = sqrt(a[j][j]);
    for (int64_t i = j + 1; i < n; i++) a[j][i] /= a[j][j];
  }
  TD_EACH(j, n) TD_EACH(i, n) out(i, j) = a[j][i];
}

}  // namespace td
