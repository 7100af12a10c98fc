/* Weights in four bits. A weight is (nibble - 8) * step * scale.
 *
 * An output has a scale for each block, as in int8, and a step for each span of 32 inputs. A step
 * is a whole number, 8 to 15 or -9 to -15, so (nibble - 8) * step is an int8 level. A product may
 * therefore unpack the weights and run int8's tiles, or read them as they are: the sums are equal.
 *
 * An output's four bytes hold eight inputs, the first four in their low halves. A block's steps
 * take four bits each, and follow its scales: [1 + STEP_WORDS, PANEL].
 */
#define STEP_WORDS (BLOCK / SPAN / 8)
#define LOW_HALVES 0x0f0f0f0f

INLINE ints steps_of(const float *scales, i64 span, int v) {
    const bits word = ((const bits *)(scales + (1 + span / 8) * PANEL))[v];
    return (ints)(word << (uint32_t)(28 - span % 8 * 4)) >> 28 ^ 8;
}

/* ---- Rounding. Each lane is an output. ---- */

INLINE vec nearest_level(vec x) {
    x = smaller(splat(7), larger(splat(-8), x));
    return x + 0x1.8p23f - 0x1.8p23f;
}

/* The step that loses least of a span, which is in units of its scale. */
static vec best_step(const vec x[SPAN]) {
    vec best = splat(15), least = splat(INFINITY);
    for (int code = -7; code < 8; code++) {
        const float step = code ^ 8, inverse = 1 / step;
        vec errors[4] = {0};
        UNROLLED for (int k = 0; k < SPAN; k++) {
            const vec error = x[k] - nearest_level(x[k] * inverse) * step;
            errors[k % 4] += error * error;
        }
        const vec error = errors[0] + errors[1] + errors[2] + errors[3];
        best = choose(error < least, splat(step), best), least = smaller(error, least);
    }
    return best;
}

/* Round a block of LANES outputs, whose weights and scales start at these places in a panel. */
static void round_to_nibbles(float rows[LANES][BLOCK], i64 size, char *weights, float *scales) {
    for (int i = 0; i < LANES; i++) scales[i] = largest_size(rows[i], size) / 120;
    for (int word = 1; word <= STEP_WORDS; word++) *(bits *)(scales + word * PANEL) = (bits){0};
    const vec inverse = 1 / *(const vec *)scales;
    for (i64 span = 0; span < size / SPAN; span++) {
        vec x[SPAN];
        for (int k = 0; k < SPAN; k += LANES) {
            for (int i = 0; i < LANES; i++) x[k + i] = *(const vec *)(rows[i] + span * SPAN + k);
            transpose(x + k);
        }
        for (int k = 0; k < SPAN; k++) x[k] *= inverse;
        const vec step = best_step(x), per_step = 1 / step;
        const bits code = ((bits)__builtin_convertvector(step, ints) ^ 8) & 15;
        *(bits *)(scales + (1 + span / 8) * PANEL) |= code << (uint32_t)(span % 8 * 4);
        for (int k = 0; k < SPAN; k += 8) {
            bits word = {0};
            UNROLLED for (int j = 0; j < 8; j++) {
                const vec nibble = nearest_level(x[k + j] * per_step) + 8;
                word |= ((bits)(nibble + 0x1.8p23f) & 15) << (j % 4 * 8 + j / 4 * 4);
            }
            *(bits *)(weights + (span * SPAN + k) * PANEL / 2) = word;
        }
    }
}

/* ---- Products ---- */

/* A panel's weights for `terms` inputs, from the block's input `first` on, as int8 holds them. */
static void unpack_nibbles(const char *weights, const float *scales, i64 first, i64 terms,
                           char *levels) {
    for (i64 k = 0; k < terms; k += SPAN)
        UNROLLED for (int v = 0; v < PANEL / LANES; v++) {
            /* With 128 added no level is negative, so one product serves all four bytes. */
            const bits step = (bits)steps_of(scales, (first + k) / SPAN, v);
            const bits offset = 0x80808080 - 0x08080808 * step;
            UNROLLED for (int j = 0; j < SPAN; j += 4) {
                const bits word = ((const bits *)(weights + (k + j / 8 * 8) * PANEL / 2))[v];
                const bits sums = (word >> j % 8 & LOW_HALVES) * step + offset;
                ((bits *)(levels + (k + j) * PANEL))[v] = sums ^ 0x80808080;
            }
        }
}

#ifdef DOT_OFFSET
#define NIBBLE_ROWS (REGISTERS == 32 ? 8 : 4)
/* From this many rows on, unpacking pays. With AVX2 alone, nibbles are the quicker to multiply. */
#define UNPACKING_ROWS (REGISTERS == 16 && !DOT_OFFSET ? INT64_MAX : 25)

INLINE void sum_nibbles(const Tile *tile, int rows) {
    const int vectors = tile_vectors(rows);
    const Tile own = *tile;
    ints totals[2 * NIBBLE_ROWS];
    UNROLLED for (int i = 0; i < rows * vectors; i++) totals[i] = (ints){0};
    for (i64 k = 0, span = 0; k < own.terms; k += SPAN, span++) {
        const bits(*weights)[PANEL / LANES] = (const void *)(own.weights + k * PANEL / 2);
        fetch_ahead(&own, k, SPAN * vectors * LANES / 2);
        ints sums[2 * NIBBLE_ROWS];
        UNROLLED for (int i = 0; i < rows * vectors; i++)
            sums[i] = (ints){0} + own.roundings[i / vectors].starts[span];
        UNROLLED for (int j = 0; j < SPAN / 4; j++)
            UNROLLED for (int i = 0; i < rows * vectors; i++) {
                const bits nibbles = weights[j / 2][i % vectors] >> j % 2 * 4 & LOW_HALVES;
                const int32_t x = ((const Quad *)(own.x + i / vectors * SLICE + k))[j];
                sums[i] = dot_nibbles(sums[i], (ints)nibbles, (ints){0} + x);
            }
        UNROLLED for (int i = 0; i < rows * vectors; i++)
            totals[i] = add_span(totals[i], sums[i], steps_of(own.scales, span, i % vectors));
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++)
        add_scaled(&own, i / vectors, i % vectors, totals[i]);
}

#define NIBBLES(n) case n: if (n <= NIBBLE_ROWS) sum_nibbles(tile, n); break;
NOT_INLINE void nibble_tile(const Tile *tile) {
    switch (tile->rows) { EACH_HEIGHT(NIBBLES) }
}
#endif
