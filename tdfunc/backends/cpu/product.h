// Matrix products whose sizes and strides are known when they are compiled.
//
// The result is made in tiles of a few rows and a few vectors of columns, which stay in registers while the depth is
// summed over. A *panel* is the part of the right factor that one column of tiles reads.
namespace td {

constexpr int MOST_VECTORS = VECTOR_BYTES == 64 || IS_ARM ? 4 : 2;  // a tile must fit into the registers

// Only here may a product and a sum be rounded once. Elsewhere, results are rounded as torch rounds them.
#ifdef __clang__
#define TD_FUSED
#define TD_FUSED_HERE _Pragma("clang fp contract(fast)")
#else
#define TD_FUSED __attribute__((optimize("fp-contract=fast")))
#define TD_FUSED_HERE
#endif

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }

constexpr int64_t power_of_two_within(int64_t count) { return count < 2 ? 1 : 2 * power_of_two_within(count / 2); }

// out = left * panel, or out += left * panel. If the columns do not fill their vectors, the last overlaps the one before.
template <class T, int rows, int columns, int64_t row_step, int64_t depth_step, int64_t panel_step, int64_t out_step>
static TD_NOINLINE TD_FUSED void tile(const T* left, const T* panel, T* out, int64_t depth, bool adds) {
  TD_FUSED_HERE
  constexpr int lanes = smaller(VECTOR_BYTES / sizeof(T), power_of_two_within(columns)), vectors = pieces(columns, lanes);
  typedef typename VectorOf<T, lanes * sizeof(T)>::type Vector;
#define TD_AT(start, j) (*(Vector*)(start + (j == vectors - 1 ? columns - lanes : j * lanes)))
#define TD_EACH_SUM TD_UNROLLED for (int i = 0; i < rows; i++) TD_UNROLLED for (int j = 0; j < vectors; j++)
  Vector sums[rows][vectors] = {};
  _Pragma("GCC unroll 1") for (int64_t k = 0; k < depth; k++, left += depth_step, panel += panel_step) {
    TD_EACH_SUM sums[i][j] += left[i * row_step] * TD_AT(panel, j);
  }
  if (adds) TD_EACH_SUM sums[i][j] += TD_AT(out + i * out_step, j);
  TD_EACH_SUM TD_AT(out + i * out_step, j) = sums[i][j];
}

template <int run, class Vector, int size> TD_INLINE void transpose(Vector (&rows)[size]) {
  if constexpr (run < size) {
    TD_UNROLLED for (int pair = 0; pair < size / 2; pair++) {
      const int i = pair / run * 2 * run + pair % run;
      const Vector a = rows[i], b = rows[i + run];
      rows[i] = runs_of<run, false>(a, b), rows[i + run] = runs_of<run, true>(a, b);
    }
    transpose<2 * run>(rows);
  }
}
template <class T, int size> static TD_NOINLINE void transpose_square(const T* from, int64_t from_step, T* to, int64_t to_step) {
  typedef typename VectorOf<T, size * sizeof(T)>::type Vector;
  Vector rows[size];
  TD_UNROLLED for (int i = 0; i < size; i++) rows[i] = *(const Vector*)(from + i * from_step);
  transpose<1>(rows);
  TD_UNROLLED for (int i = 0; i < size; i++) *(Vector*)(to + i * to_step) = rows[i];
}

// Copies some columns of the right factor, at least `least_depth` deep, into a panel that is `width` wide.
template <class T, int64_t width, int64_t columns, int64_t least_depth, int64_t depth_step, int64_t column_step>
TD_INLINE void pack_panel(const T* __restrict right, T* __restrict panel, int64_t depth) {
  constexpr int64_t size = power_of_two_within(smaller(smaller(columns, least_depth), VECTOR_BYTES / sizeof(T)));
  if constexpr (depth_step == 1 && size >= 4) {
    _Pragma("GCC unroll 1") for (int64_t next = 0; next < columns; next += size) {
      _Pragma("GCC unroll 1") for (int64_t deeper = 0; deeper < depth; deeper += size) {
        const int64_t j = smaller(next, columns - size), k = smaller(deeper, depth - size);
        transpose_square<T, size>(right + j * column_step + k, column_step, panel + k * width + j, width);
      }
    }
  } else {
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < depth; k++) {
      TD_SIMD for (int64_t j = 0; j < columns; j++) panel[k * width + j] = right[k * depth_step + j * column_step];
    }
  }
}

// out[m * OM + n] = sum over k of left[m * LM + k * LK] * right[k * RK + n * RN].
template <class T, int64_t M, int64_t N, int64_t K, int64_t LM, int64_t LK, int64_t RK, int64_t RN, int64_t OM>
struct Product {
  static constexpr int64_t LANES = VECTOR_BYTES / sizeof(T);
  static constexpr int64_t VECTORS = smaller(MOST_VECTORS, pieces(N, LANES)), WIDTH = VECTORS * LANES;
  // The rows are shared evenly among the tiles: the first TALL ones have one row more than ROWS.
  static constexpr int64_t TILES = pieces(M, VECTORS == 1 && (N & (N - 1)) == 0 ? 12 : VECTORS <= 3 && MOST_VECTORS == 4 ? 8 : 6), ROWS = M / TILES, TALL = M % TILES;
  // A panel of this depth stays in the first cache, and a band of tiles keeps its part of the left factor in the second.
  static constexpr int64_t DEPTH = pieces(K, pieces(K, WIDTH * sizeof(T) > 128 ? 128 : 16384 / (WIDTH * sizeof(T))));
  static constexpr int64_t BAND = pieces(TILES, pieces(TILES, 200000 / ((ROWS + 1) * DEPTH * sizeof(T))));
  // Far-apart rows would evict each other from the caches, so a factor that has them is copied first.
  static constexpr bool PACKS_LEFT = N > 2 * WIDTH && LK * sizeof(T) >= 512 && DEPTH * LK * sizeof(T) > 32768;
  static constexpr bool PACKS_RIGHT = RN != 1 || (TILES > 2 && DEPTH * RK * sizeof(T) > 16384 && RK != WIDTH);
  static constexpr int64_t PACKED_ROWS = ROWS + (TALL > 0);

  TD_INLINE int64_t first_row(int64_t tile) { return tile * ROWS + smaller(tile, TALL); }

  template <int rows, int64_t columns, int64_t panel_step>
  TD_INLINE void one_tile(const T* left, const T* panel, T* out, int64_t depth, bool adds) {
    constexpr int64_t row_step = PACKS_LEFT ? 1 : LM, depth_step = PACKS_LEFT ? PACKED_ROWS : LK;
    tile<T, rows, columns, row_step, depth_step, panel_step, OM>(left, panel, out, depth, adds);
  }

  // The tiles from `first` to `last` in one column of tiles.
  template <int64_t columns>
  TD_INLINE void one_panel(const T* left, const T* right, T* out, int64_t first, int64_t last, int64_t depth, bool adds) {
    constexpr int64_t width = pieces(columns, LANES) * LANES, panel_step = PACKS_RIGHT ? width : RK;
    alignas(64) T packed[PACKS_RIGHT ? DEPTH * width : 1];
    if constexpr (PACKS_RIGHT) pack_panel<T, width, columns, (K - 1) % DEPTH + 1, RK, RN>(right, packed, depth);
    const T* panel = PACKS_RIGHT ? packed : right;
    _Pragma("GCC unroll 1") for (int64_t t = first; t < last; t++) {
      const T* rows = PACKS_LEFT ? left + (t - first) * DEPTH * PACKED_ROWS : left + first_row(t) * LM;
      if (TALL && t < TALL) one_tile<PACKED_ROWS, columns, panel_step>(rows, panel, out + first_row(t) * OM, depth, adds);
      else one_tile<ROWS, columns, panel_step>(rows, panel, out + first_row(t) * OM, depth, adds);
    }
  }

  TD_INLINE void pack_left(const T* __restrict left, T* __restrict packed, int64_t first, int64_t last, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
      for (int64_t t = first; t < last; t++) {
        const T* from = left + first_row(t) * LM + k * LK;
        T* to = packed + ((t - first) * DEPTH + k) * PACKED_ROWS;
        TD_UNROLLED for (int i = 0; i < ROWS; i++) to[i] = from[i * LM];
        if (t < TALL) to[PACKED_ROWS - 1] = from[ROWS * LM];
      }
    }
  }

  // One band of tiles, in the columns from `start` to `stop`.
  TD_INLINE void one_band(const T* left, const T* right, T* out, int64_t first, int64_t last, int64_t start, int64_t stop) {
    alignas(64) T packed[PACKS_LEFT ? BAND * DEPTH * PACKED_ROWS : 1];
    _Pragma("GCC unroll 1") for (int64_t k = 0; k < K; k += DEPTH) {
      const int64_t depth = smaller(DEPTH, K - k);
      if constexpr (PACKS_LEFT) pack_left(left + k * LK, packed, first, last, depth);
      const T* rows = PACKS_LEFT ? packed : left + k * LK;
      _Pragma("GCC unroll 1") for (int64_t n = start; n < stop; n += WIDTH) {
        const T* columns = right + k * RK + n * RN;
        if constexpr (N % WIDTH != 0) {
          if (n + WIDTH > N) {
            one_panel<N % WIDTH>(rows, columns, out + n, first, last, depth, k > 0);
            break;
          }
        }
        if constexpr (N >= WIDTH) one_panel<WIDTH>(rows, columns, out + n, first, last, depth, k > 0);
      }
    }
  }

  TD_INLINE void rectangle(const T* left, const T* right, T* out, int64_t first, int64_t last, int64_t start, int64_t stop) {
    _Pragma("GCC unroll 1") for (; first < last; first += BAND) one_band(left, right, out, first, smaller(first + BAND, last), start, stop);
  }

  static TD_NOINLINE void whole(const T* left, const T* right, T* out) { rectangle(left, right, out, 0, TILES, 0, N); }

  // One of several parts. The longer side is divided, so that the smaller factor is the one that each part reads whole.
  static TD_NOINLINE void part(const T* left, const T* right, T* out, int64_t number, int64_t parts) {
    constexpr int64_t count = M > N ? TILES : pieces(N, WIDTH);
    const int64_t from = count * number / parts, to = count * (number + 1) / parts;
    if constexpr (M > N) rectangle(left, right, out, from, to, 0, N);
    else rectangle(left, right, out, 0, TILES, from * WIDTH, to * WIDTH);
  }
};

}  // namespace td
