/* Vectors as wide as the processor's, and the few operations that C has no spelling for. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if defined __AVX2__
#include <immintrin.h>
#elif defined __aarch64__
#include <arm_neon.h>
#endif

#ifndef LANES /* floats in a vector */
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX2__
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if defined __AVX512F__ || defined __aarch64__
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOT_INLINE static __attribute__((noinline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ints){__VA_ARGS__})
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Quad __attribute__((may_alias)); /* four int8 values */
typedef union { float value; uint32_t bits; } Float;

/* A shuffle's indices must be constants. EACH_LANE lists f(lane, h), and EACH_DISTANCE repeats a
 * statement for each power of two h below LANES. */
#define FOUR_LANES(f, i, h) f((i), h), f((i + 1), h), f((i + 2), h), f((i + 3), h)
#define EIGHT_LANES(f, i, h) FOUR_LANES(f, i, h), FOUR_LANES(f, i + 4, h)
#if LANES == 4
#define EACH_LANE(f, h) FOUR_LANES(f, 0, h)
#define EACH_DISTANCE(step) step(2) step(1)
#elif LANES == 8
#define EACH_LANE(f, h) EIGHT_LANES(f, 0, h)
#define EACH_DISTANCE(step) step(4) step(2) step(1)
#else
#define EACH_LANE(f, h) EIGHT_LANES(f, 0, h), EIGHT_LANES(f, 8, h)
#define EACH_DISTANCE(step) step(8) step(4) step(2) step(1)
#endif
#define PARTNER(i, h) (i ^ h)
#define PARTNERS(v, h) SHUFFLE(v, v, EACH_LANE(PARTNER, h)) /* lanes h apart change places */
#define LANE_NUMBERS ((ints){EACH_LANE(PARTNER, 0)})

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec choose(ints mask, vec a, vec b) { return (vec)((mask & (ints)a) | (~mask & (ints)b)); }

/* b, if either is NaN. */
INLINE vec larger(vec a, vec b) {
#if defined __AVX512F__
    return _mm512_max_ps(a, b);
#elif defined __AVX2__
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vec smaller(vec a, vec b) {
#if defined __AVX512F__
    return _mm512_min_ps(a, b);
#elif defined __AVX2__
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

INLINE float sum_of_lanes(vec v) {
#define ADD_PARTNERS(h) v += PARTNERS(v, h);
    EACH_DISTANCE(ADD_PARTNERS)
    return v[0];
}

INLINE float largest_lane(vec v) {
#define KEEP_LARGER(h) v = larger(v, PARTNERS(v, h));
    EACH_DISTANCE(KEEP_LARGER)
    return v[0];
}

INLINE void transpose(vec rows[LANES]) {
#define UPPER(i, h) (i & h ? LANES + i - h : i)
#define LOWER(i, h) (i & h ? LANES + i : i + h)
#define SWAP_CORNERS(h)                                                        \
    UNROLLED for (int r = 0; r < LANES; r++) if (!(r & h)) {                   \
        const vec upper = rows[r], lower = rows[r | h];                        \
        rows[r] = SHUFFLE(upper, lower, EACH_LANE(UPPER, h));                  \
        rows[r | h] = SHUFFLE(upper, lower, EACH_LANE(LOWER, h));              \
    }
    EACH_DISTANCE(SWAP_CORNERS)
}

/* Good to about one part in ten million. Clamped, because denormals are slow. NaN stays NaN. */
INLINE vec exponential(vec x) {
    x = smaller(splat(60), larger(splat(-60), x));
    const vec rounded = x * 1.44269504f + 0x1.8p23f, n = rounded - 0x1.8p23f;
    const vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
    series = (((series * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return series * (vec)(((bits)rounded + 127) << 23);
}

/* cap * tanh(x / cap) */
INLINE vec capped(vec x, float cap) { return cap - 2 * cap / (1 + exponential(x * (2 / cap))); }

INLINE vec from_float16(const void *narrow) {
#if defined __AVX512F__
    return _mm512_cvtph_ps(_mm256_loadu_si256(narrow));
#elif defined __AVX2__
    return _mm256_cvtph_ps(_mm_loadu_si128(narrow));
#elif defined __aarch64__
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(narrow)));
#else
    ints wide;
    UNROLLED for (int i = 0; i < LANES; i++) wide[i] = ((const int16_t *)narrow)[i];
    bits moved = (bits)wide << 13 & 0x8fffffff, not_finite = (bits)((wide & 0x7c00) == 0x7c00);
    return (vec)((bits)((vec)moved * 0x1p112f) | (not_finite & 0x7f800000));
#endif
}

/* dot: each lane adds the dot product of its four int8 weights and inputs. VNNI wants unsigned
 * weights, so it adds DOT_OFFSET to them, and the caller takes that off again.
 *
 * dot_nibbles is the same for weights of 0 to 15. It sums a span of 32 from SPAN_START of some
 * number, in a form that only add_span reads. That adds the sum, which must fit int16, times a step.
 */
#if defined __AVX512VNNI__ || defined __AVXVNNI__
#define DOT_OFFSET 128
#define SPAN_START(number) (number)
/* With the intrinsics, GCC copies every sum to another register and back. */
#ifdef __AVX512VNNI__
#define VNNI(name, sums, a, b) __asm__(name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define VNNI(name, sums, a, b) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif
INLINE ints dot_nibbles(ints sums, ints weights, ints x) {
    VNNI("vpdpbusd", sums, weights, x);
    return sums;
}

INLINE ints dot(ints sums, ints weights, ints x) {
    return dot_nibbles(sums, weights ^ (int32_t)0x80808080, x);
}

INLINE ints add_span(ints totals, ints sums, ints steps) {
    VNNI("vpdpwssd", totals, sums, steps & 0xffff);
    return totals;
}
#elif defined __AVX2__
#define DOT_OFFSET 0
#define SPAN_START(number) (uint16_t)(number) /* a lane holds two sums of 16 bits */
INLINE ints dot(ints sums, ints weights, ints x) {
    const __m256i sizes = _mm256_abs_epi8((__m256i)weights);
    const __m256i signed_x = _mm256_sign_epi8((__m256i)x, (__m256i)weights);
    const __m256i pairs = _mm256_maddubs_epi16(sizes, signed_x); /* too small to overflow */
    return sums + (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

INLINE ints dot_nibbles(ints sums, ints weights, ints x) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
    /* Given the intrinsic, GCC adds in another order, and runs out of registers. */
    __asm__("vpaddw %1, %0, %0" : "+x"(sums) : "x"(pairs));
    return sums;
}

INLINE ints add_span(ints totals, ints sums, ints steps) {
    const __m256i twice = _mm256_blend_epi16((__m256i)steps, (__m256i)((bits)steps << 16), 0xaa);
    return totals + (ints)_mm256_madd_epi16((__m256i)sums, twice);
}
#elif defined __ARM_FEATURE_DOTPROD
#define DOT_OFFSET 0
#define SPAN_START(number) (number)
#define dot_nibbles dot
INLINE ints dot(ints sums, ints weights, ints x) {
    return (ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
}

INLINE ints add_span(ints totals, ints sums, ints steps) { return totals + sums * steps; }
#endif
