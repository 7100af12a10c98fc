/* The inner loops of a matrix product. A tile is a few rows of inputs times one panel of weights,
 * over as many inputs as fill SLICE bytes of a row. Its sums stay in registers.
 *
 * A panel holds the weights of 32 outputs as [inputs / group, 32, group]. A group is one input for
 * float32 and float16, two for bfloat16 and four for int8, as the dot product instructions want.
 * nibbles.h has int4.
 */
#define PANEL 32
#define SLICE 512          /* so the weights of a tile fit the L1 cache */
#define STRIP (2 * LANES)  /* outputs that a tile sums together, at the least */

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 };

typedef struct {
    const char *x, *weights; /* the rows of x are SLICE apart */
    const Rounding *roundings; /* of each row, where x is int8 */
    const float *scales;       /* of each output, where the weights are */
    vec (*sums)[PANEL / LANES];
    i64 rows, terms, part_bytes;
    uintptr_t ahead; /* term k fetches the weights at ahead + k * pace */
    i64 pace, is_alone; /* whether no other tile uses these weights */
} Tile;

/* TILE_ROWS is what fills the registers. NEON multiplies by a lane, so it loads inputs four at a
 * time, and keeps a register for each row's. */
#ifdef __aarch64__
#define TILE_ROWS 8
#define AT_ONCE 4
typedef vec Floats;
typedef ints Levels;
#define INPUTS(type, address) (*(const type *)(address))
#else
#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)
#define AT_ONCE 1
typedef const float *Floats;
typedef const Quad *Levels;
#define INPUTS(type, address) ((type)(address))
#endif

INLINE i64 weight_bytes(int type) { return type == FLOAT32 ? 4 : type == INT8 ? 1 : 2; }

INLINE i64 bytes_of(i64 count, int type) {
    return type == INT4 ? count / 2 : count * weight_bytes(type);
}

INLINE int group_of(int type) { return type == FLOAT16 ? 1 : 32 / bytes_of(8, type); }

/* Vector v of input k's weights. */
INLINE vec widen(const char *weights, i64 k, int v, int type) {
    if (type == FLOAT16) return from_float16(weights + 2 * (k * PANEL + v * LANES));
    const bits groups = ((const bits *)(weights + k / group_of(type) * 4 * PANEL))[v];
    if (type == BFLOAT16 && k % 2) return (vec)(groups & 0xffff0000);
    if (type == BFLOAT16) return (vec)(groups << 16);
    if (type == INT8) return __builtin_convertvector((ints)(groups << (24 - k % 4 * 8)) >> 24, vec);
    return (vec)groups;
}

/* Few rows take several strips at once, to have enough independent sums in flight. */
INLINE int tile_vectors(i64 rows) { return 2 * MIN(PANEL / STRIP, rows <= 2 ? 4 / rows : 1); }

/* Intel's servers read memory a third faster from several pages by turns than from one. */
#ifdef __AMX_TILE__
#define PAGES 4
#else
#define PAGES 1
#endif
#define RUN 256              /* bytes from one page before the next has its turn */
#define AHEAD (4096 * PAGES) /* bytes of weights are fetched before they are needed, at least */

INLINE void fetch(const Tile *tile, uintptr_t at, int bytes) {
    if (PAGES > 1 && tile->is_alone)
        at = at / AHEAD * AHEAD + at / RUN % PAGES * 4096 + at % AHEAD / (RUN * PAGES) * RUN +
             at % RUN;
    UNROLLED for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch((const void *)(at + line));
}

INLINE void fetch_ahead(const Tile *tile, i64 k, int bytes) {
    fetch(tile, tile->ahead + k * tile->pace, bytes);
}

#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer)) /* the compiler forgets its value */

/* ---- float32 arithmetic, on weights of any type ---- */

INLINE void sum_floats(const Tile *tile, int rows, int type) {
    const int vectors = tile_vectors(rows), step = MAX(AT_ONCE, group_of(type));
    vec sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < rows * vectors; i++) sums[i] = (vec){0};
    const char *inputs = tile->x, *weights = tile->weights;
    const Tile own = *tile;
    for (i64 k = 0; k < own.terms; k += step) {
        fetch_ahead(&own, k, step * vectors * LANES * weight_bytes(type));
        Floats x[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) x[r] = INPUTS(Floats, inputs + r * SLICE);
        UNROLLED for (int j = 0; j < step; j++) {
            /* With no register to keep a group in, make the compiler load it again. */
            if (REGISTERS == 16 && rows > 4) OPAQUE(weights);
            UNROLLED for (int v = 0; v < vectors; v += 2) {
                const vec low = widen(weights, j, v, type), high = widen(weights, j, v + 1, type);
                UNROLLED for (int r = 0; r < rows; r++) {
                    sums[r * vectors + v] += low * x[r][j];
                    sums[r * vectors + v + 1] += high * x[r][j];
                }
            }
        }
        inputs += 4 * step, weights += step * PANEL * weight_bytes(type);
        OPAQUE(inputs); /* or GCC spends an instruction on each row's address */
    }
    vec(*totals)[PANEL / LANES] = tile->sums;
    const vec *scales = (const vec *)tile->scales;
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        if (type == INT8) totals[i / vectors][i % vectors] += sums[i] * scales[i % vectors];
        else totals[i / vectors][i % vectors] += sums[i];
    }
}

/* A copy of the loop for each row count, so that its sums stay in registers. */
#define EACH_HEIGHT(f) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12)

#define TYPED(n, t) case 4 * n + t: if (n <= TILE_ROWS) sum_floats(tile, n, t); break;
#define FLOATS(n) TYPED(n, FLOAT32) TYPED(n, BFLOAT16) TYPED(n, FLOAT16) TYPED(n, INT8)
NOT_INLINE void float_tile(const Tile *tile, i64 type) {
    switch (4 * tile->rows + type) { EACH_HEIGHT(FLOATS) }
}

/* ---- Integer arithmetic, on int8 weights and inputs ---- */

#ifdef DOT_OFFSET
#define INTEGER_ROWS (REGISTERS == 16 && !DOT_OFFSET ? 4 : TILE_ROWS)

INLINE void add_scaled(const Tile *tile, i64 row, int v, ints sums) {
    const vec scales = ((const vec *)tile->scales)[v] * tile->roundings[row].scale;
    tile->sums[row][v] += __builtin_convertvector(sums, vec) * scales;
}

INLINE void sum_integers(const Tile *tile, int rows) {
    const int vectors = tile_vectors(rows);
    ints sums[2 * TILE_ROWS];
    UNROLLED for (int i = 0; i < rows * vectors; i++)
        sums[i] = (ints){0} - DOT_OFFSET * tile->roundings[i / vectors].sum;
    for (i64 k = 0; k < tile->terms; k += 4 * AT_ONCE) {
        const ints(*weights)[PANEL / LANES] = (const void *)(tile->weights + k * PANEL);
        fetch_ahead(tile, k, 4 * AT_ONCE * vectors * LANES);
        Levels x[TILE_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) x[r] = INPUTS(Levels, tile->x + r * SLICE + k);
        UNROLLED for (int j = 0; j < AT_ONCE; j++)
            UNROLLED for (int i = 0; i < rows * vectors; i++)
                sums[i] = dot(sums[i], weights[j][i % vectors], (ints){0} + x[i / vectors][j]);
    }
    const Tile own = *tile; /* or its fields would be loaded again after every store */
    UNROLLED for (int i = 0; i < rows * vectors; i++)
        add_scaled(&own, i / vectors, i % vectors, sums[i]);
}

#define INTEGERS(n) case n: if (n <= INTEGER_ROWS) sum_integers(tile, n); break;
NOT_INLINE void integer_tile(const Tile *tile) {
    switch (tile->rows) { EACH_HEIGHT(INTEGERS) }
}
#endif
