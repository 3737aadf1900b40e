// `topk`, which only the programs that have one include, since the standard library takes long to compile.
#include <algorithm>

namespace td {

// Among equal elements, torch picks those that the standard library happens to. The same calls pick the same.
template <bool largest, bool sorted, int64_t k, class In> static TD_NOINLINE void order_as_torch(In x, int32_t* order) {
  struct Entry { decltype(sort_key(x(0))) key; int32_t position; } entries[In::rows];
  TD_EACH(i, In::rows) entries[i] = {largest ? ~sort_key(x(i)) : sort_key(x(i)), int32_t(i)};
  auto is_before = [](const Entry& a, const Entry& b) { return a.key < b.key; };
  if constexpr (k * 64 <= In::rows) {
    std::partial_sort(entries, entries + k, entries + In::rows, is_before);
  } else {
    std::nth_element(entries, entries + k - 1, entries + In::rows, is_before);
    if constexpr (sorted) std::sort(entries, entries + k - 1, is_before);
  }
  TD_EACH(i, k) order[i] = entries[i].position;
}

template <bool largest, bool sorted, class Out, class At, class In> TD_INLINE void topk(Out out, At at, In x) {
  int32_t order[In::rows];
  if (!sorted || order_column<largest, smaller(Out::rows + 1, In::rows)>(x, order)) {
    order_as_torch<largest, sorted, Out::rows>(x, order);
  }
  TD_EACH(i, Out::rows) out(i) = x(order[i]), at(i) = order[i];
}

}  // namespace td
