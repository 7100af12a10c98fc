/* Rounding weights and inputs to int8, a block at a time.
 *
 * One large value would leave the rest of its block few levels. So weights and inputs are first
 * turned by the same rotation, which spreads that value over the block and changes no dot product
 * (as in QuaRot, by Ashkboos et al., 2024). It is random signs, and then a Hadamard transform.
 */
#define BLOCK 512 /* values with one scale. The last block of a row may be any multiple of 64. */
#define SPAN 32   /* weights with one step, in int4 */

typedef struct {
    float scale;
    int32_t sum;                  /* of the levels */
    int32_t starts[BLOCK / SPAN]; /* for int4 weights: what takes the 8 off a span's nibbles */
} Rounding;

static void flip_signs(float *x, i64 size) {
    for (i64 i = 0; i < size; i += LANES) {
        const bits place = (bits)LANE_NUMBERS + (uint32_t)i;
        *(bits *)(x + i) ^= place * place * 0x9e3779b1 & 0x80000000;
    }
}

/* n is a power of two. It is its own inverse. */
static void hadamard(float *x, i64 n) {
    vec *v = (vec *)x;
    const float scale = 1 / sqrtf(n);
#define SIGN(i, h) (i & h ? -1.f : 1.f)
#define BUTTERFLY(h) u = u * (vec){EACH_LANE(SIGN, h)} + PARTNERS(u, h);
    for (i64 i = 0; i < n / LANES; i++) {
        vec u = v[i] * scale;
        EACH_DISTANCE(BUTTERFLY)
        v[i] = u;
    }
    for (i64 h = 1; h < n / LANES; h *= 2)
        for (i64 i = 0; i < n / LANES; i = (i + h + 1) & ~h) {
            const vec a = v[i], b = v[i + h];
            v[i] = a + b, v[i + h] = a - b;
        }
}

INLINE i64 power_of_two_in(i64 size) { return 1 << (31 - __builtin_clz(size)); }

/* A size that is no power of two takes two rotations that overlap. */
static void rotate(float *x, i64 size) {
    const i64 n = power_of_two_in(size);
    flip_signs(x, n), hadamard(x, n);
    if (n < size) flip_signs(x + size - n, n), hadamard(x + size - n, n);
}

static void rotate_back(float *x, i64 size) {
    const i64 n = power_of_two_in(size);
    if (n < size) hadamard(x + size - n, n), flip_signs(x + size - n, n);
    hadamard(x, n), flip_signs(x, n);
}

/* It is never 0. Compared as integers, NaN is the largest, and so spoils a scale as it should. */
static float largest_size(const float *x, i64 size) {
    int32_t top = 0;
    for (i64 i = 0; i < size; i++) top = MAX(top, (int32_t)((Float){x[i]}.bits & 0x7fffffff));
    return MAX(1e-30f, (Float){.bits = top}.value);
}

static void round_block(const float *restrict x, i64 size, int8_t *restrict levels, Rounding *r) {
    const float scale = largest_size(x, size) / 127, inverse = 1 / scale;
    int32_t sum = 0;
    for (i64 i = 0; i < size; i++) sum += levels[i] = (Float){x[i] * inverse + 0x1.8p23f}.bits;
    r->scale = scale, r->sum = sum;
}

static void find_starts(const int8_t *levels, i64 size, Rounding *r) {
#ifdef SPAN_START
    for (i64 span = 0; span < size / SPAN; span++) {
        int16_t sum = 0;
        for (int k = 0; k < SPAN; k++) sum += levels[span * SPAN + k];
        r->starts[span] = SPAN_START(-8 * sum);
    }
#endif
}
