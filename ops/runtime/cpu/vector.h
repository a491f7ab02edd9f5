// Vectors of the widest size that the compiler's flags allow. Arithmetic and comparisons come from the
// compiler's vector extension; this file adds the rest, and is the only one with intrinsics.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace weightsvc::cpu::WEIGHTSVC_LEVEL {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kCacheLineBytes = 64;

template <typename T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

template <typename T>
using Vector = typename VectorOf<T>::type;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T>
constexpr T kInfinity = static_cast<T>(__builtin_inf());

template <typename T>
constexpr T kNan = static_cast<T>(__builtin_nan(""));

// One bit for each lane, the first lane lowest.
using LaneMask = uint32_t;

template <typename T>
constexpr LaneMask kAllLanes = (LaneMask{1} << kLanes<T>)-1;

inline int count_bits(uint32_t mask) { return __builtin_popcount(mask); }
inline int lowest_bit(uint32_t mask) { return __builtin_ctz(mask); }

// Both work on scalars and vectors, and return `b` where `a` is NaN.
template <typename V>
V min(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
V max(V a, V b) {
  return a > b ? a : b;
}

template <typename T>
Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

template <typename T>
Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename T>
void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Folds a vector's lanes into one value, half onto half.
template <typename T, int kBytes = kVectorBytes, typename V, typename Combine>
T reduce(V vector, Combine combine) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return combine(vector[0], vector[1]);
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    std::memcpy(halves, &vector, kBytes);
    return reduce<T, kBytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <typename T>
T sum_of_lanes(Vector<T> vector) {
  return reduce<T>(vector, [](auto a, auto b) { return a + b; });
}

template <typename T>
T lowest_lane(Vector<T> vector) {
  return reduce<T>(vector, [](auto a, auto b) { return min(a, b); });
}

template <typename T>
T highest_lane(Vector<T> vector) {
  return reduce<T>(vector, [](auto a, auto b) { return max(a, b); });
}

#if defined(__AVX512F__)
inline Vector<float> square_root(Vector<float> a) { return _mm512_maskz_sqrt_ps(kAllLanes<float>, a); }
inline Vector<double> square_root(Vector<double> a) { return _mm512_maskz_sqrt_pd(kAllLanes<double>, a); }
#elif defined(__AVX2__)
inline Vector<float> square_root(Vector<float> a) { return _mm256_sqrt_ps(a); }
inline Vector<double> square_root(Vector<double> a) { return _mm256_sqrt_pd(a); }
#else
template <typename V>
V square_root(V a) {
  for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane) a[lane] = __builtin_sqrt(a[lane]);
  return a;
}
#endif

// Each level below defines:
//   less, less_equal       comparisons, as a LaneMask; false where either side is NaN
//   count_if_less          adds one to the counts of the lanes where a < b
//   store_selected         packs the lanes of a mask together; may overwrite a whole vector at `to`
//   load_first             reads only the first `count` lanes; the others are zero
//   store_first            writes only the first `count` lanes

#if defined(__AVX512F__)

inline LaneMask less(Vector<float> a, Vector<float> b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
inline LaneMask less(Vector<double> a, Vector<double> b) { return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ); }
inline LaneMask less_equal(Vector<float> a, Vector<float> b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
inline LaneMask less_equal(Vector<double> a, Vector<double> b) {
  return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
}

template <typename Counts, typename V>
Counts count_if_less(Counts counts, V a, V b) {
  const auto old = (__m512i)counts;
  if constexpr (sizeof(counts[0]) == 4) {
    return (Counts)_mm512_mask_add_epi32(old, less(a, b), old, _mm512_set1_epi32(1));
  } else {
    return (Counts)_mm512_mask_add_epi64(old, less(a, b), old, _mm512_set1_epi64(1));
  }
}

// Compressing into a register first, because AMD's compressing store is very slow.
template <typename T>
void store_selected(T* to, Vector<T> vector, LaneMask mask) {
  const auto bits = (__m512i)vector;
  if constexpr (sizeof(T) == 4) {
    _mm512_storeu_si512(to, _mm512_mask_compress_epi32(bits, mask, bits));
  } else {
    _mm512_storeu_si512(to, _mm512_mask_compress_epi64(bits, mask, bits));
  }
}

template <typename T>
__mmask16 first_words(int count) {
  return (1u << (count * sizeof(T) / 4)) - 1;
}

template <typename T>
Vector<T> load_first(const T* from, int count) {
  return (Vector<T>)_mm512_maskz_loadu_epi32(first_words<T>(count), from);
}

template <typename T>
void store_first(T* to, Vector<T> vector, int count) {
  _mm512_mask_storeu_epi32(to, first_words<T>(count), (__m512i)vector);
}

#else

template <typename Comparison>
LaneMask to_mask(Comparison lanes) {
#if defined(__AVX2__)
  return sizeof(lanes[0]) == 4 ? _mm256_movemask_ps((__m256)lanes) : _mm256_movemask_pd((__m256d)lanes);
#elif defined(__SSE2__)
  return sizeof(lanes[0]) == 4 ? _mm_movemask_ps((__m128)lanes) : _mm_movemask_pd((__m128d)lanes);
#else
  LaneMask mask = 0;
  for (unsigned lane = 0; lane < kVectorBytes / sizeof(lanes[0]); ++lane) mask |= lanes[lane] & (1 << lane);
  return mask;
#endif
}

template <typename V>
LaneMask less(V a, V b) {
  return to_mask(a < b);
}

template <typename V>
LaneMask less_equal(V a, V b) {
  return to_mask(a <= b);
}

template <typename Counts, typename V>
Counts count_if_less(Counts counts, V a, V b) {
  return counts - (Counts)(a < b);  // a true lane is -1
}

#if defined(__AVX2__)

// For each mask, the 32-bit words of the selected lanes, in order.
template <int kWordsPerLane>
struct PackingTable {
  static constexpr int kWords = 8;
  static constexpr int kMasks = 1 << (kWords / kWordsPerLane);

  constexpr PackingTable() {
    for (int mask = 0; mask < kMasks; ++mask) {
      int count = 0;
      for (int word = 0; word < kWords; ++word) {
        if (mask >> (word / kWordsPerLane) & 1) words[mask][count++] = word;
      }
    }
  }

  uint8_t words[kMasks][kWords] = {};
};

template <typename T>
void store_selected(T* to, Vector<T> vector, LaneMask mask) {
  static constexpr PackingTable<sizeof(T) / 4> kTable;
  const __m256i order = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)kTable.words[mask]));
  _mm256_storeu_si256((__m256i*)to, _mm256_permutevar8x32_epi32((__m256i)vector, order));
}

template <typename T>
__m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * sizeof(T) / 4),
                            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

template <typename T>
Vector<T> load_first(const T* from, int count) {
  return (Vector<T>)_mm256_maskload_epi32((const int*)from, first_words<T>(count));
}

template <typename T>
void store_first(T* to, Vector<T> vector, int count) {
  _mm256_maskstore_epi32((int*)to, first_words<T>(count), (__m256i)vector);
}

#else

template <typename T>
void store_selected(T* to, Vector<T> vector, LaneMask mask) {
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    const T value = vector[lane];
    std::memcpy(to, &value, sizeof value);
    to += mask >> lane & 1;
  }
}

template <typename T>
Vector<T> load_first(const T* from, int count) {
  Vector<T> vector{};
  for (int lane = 0; lane < kLanes<T>; ++lane) vector[lane] = lane < count ? from[lane] : T{0};
  return vector;
}

template <typename T>
void store_first(T* to, Vector<T> vector, int count) {
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = vector[lane];
  }
}

#endif
#endif

// The entries of a table at some positions, which lie below `count`. It may read two vectors beyond those.
template <typename T, typename Positions>
Vector<T> look_up(const T* table, [[maybe_unused]] int count, Positions positions) {
  Vector<T> entries{};
#if defined(__AVX512F__)
  for (int first = 0; first < count; first += 2 * kLanes<T>) {
    const auto low = (__m512i)load(table + first), high = (__m512i)load(table + first + kLanes<T>);
    const auto found = sizeof(T) == 4 ? _mm512_permutex2var_epi32(low, (__m512i)positions, high)
                                      : _mm512_permutex2var_epi64(low, (__m512i)positions, high);
    entries = positions >= first ? (Vector<T>)found : entries;
  }
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) entries[lane] = table[positions[lane]];
#endif
  return entries;
}

// The number of lanes in a mask. Plain x86-64 has no instruction for it, but only four lanes.
inline int count_lanes(LaneMask mask) {
  if constexpr (kVectorBytes > 16) return count_bits(mask);
  constexpr uint64_t kCountOfEachNibble = 0x4332'3221'3221'2110;
  return kCountOfEachNibble >> (4 * mask) & 0xf;
}

}  // namespace weightsvc::cpu::WEIGHTSVC_LEVEL
