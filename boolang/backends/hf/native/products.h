/* Matrix products: the inputs are laid out for the tiles, and the work is cut to fit the caches. */
#define BLOCK_ROWS 192 /* that use a tile's weights while they are in the L1 cache */
#define MAX_PANELS 8   /* that use those rows' inputs while they are in the L2 cache */
#define FEW_ROWS 4     /* whose integer products are as quick without the matrix unit */
#define PRODUCT_SCRATCH (MAX_PANELS * BLOCK_ROWS * PANEL * sizeof(float))

typedef struct {
    char *weights;             /* [panels, padded inputs / group, PANEL, group] */
    float *scales;             /* for int8: [panels, blocks, PANEL]. int4's hold its steps too. */
    const float *shift;        /* [inputs] that were taken off each output's weights, or null */
    const float *balance;      /* [inputs] that they were divided by, or null */
    const float *bias;         /* [outputs], or null */
    i64 inputs, outputs, type; /* with no outputs, there is no such matrix */
} Matrix;

/* Rows of inputs, in the type that a product computes with. */
typedef struct {
    char *slices;        /* [slices, parts, rows, SLICE] */
    Rounding *roundings; /* for int8: [slices, rows] */
    i64 rows, type;
} Inputs;

enum { IDENTITY, SILU, GELU }; /* GELU is the one by tanh */
enum { STORE, ADD, MULTIPLY };

/* What becomes of a product's result r: y, y + or y * is activation(capped(r * scale)). */
typedef struct {
    int action, activation;
    float scale, softcap; /* 0 for no cap */
} Ending;

static const Ending STORED = {STORE, IDENTITY, 1};

INLINE i64 padded(i64 inputs) { return ROUND_UP(inputs, 64); }

INLINE i64 parts_of(i64 type) { return type == BFLOAT16 ? PARTS : 1; }

/* Rounding turns the least difference in an input into a large one. So only a caller whose inputs
 * are the same bits in any company may ask for it. */
static i64 input_type(const Matrix *m, int may_round) {
#ifdef __AMX_TILE__
    if (m->type == BFLOAT16) return BFLOAT16;
#endif
#ifdef DOT_OFFSET
    if (m->scales && may_round) return INT8;
#endif
    return FLOAT32;
}

static int take_same_inputs(const Matrix *a, const Matrix *b) {
    return a->type == b->type && a->balance == b->balance;
}

/* Room for the slices, in any type. */
static i64 slice_bytes(i64 rows, i64 size) {
    return (rows * CEIL_DIV(size, BLOCK) * 2 * PARTS + AMX_ROWS) * SLICE;
}

/* A block of a row from `first` on, padded with zeros. Returns its size. */
static i64 copy_block(const float *row, i64 size, i64 first, float block[BLOCK]) {
    const i64 count = MIN(BLOCK, size - first);
    memcpy(block, row + first, count * sizeof *row);
    memset(block + count, 0, (padded(count) - count) * sizeof *row);
    return padded(count);
}

/* Take the leading bfloat16 values out of x. */
static void split_off(float *restrict x, i64 count, uint16_t *restrict part) {
    for (i64 i = 0; i < count; i++) {
        const Float leading = {.bits = (Float){x[i]}.bits & 0xffff0000};
        part[i] = leading.bits >> 16, x[i] -= leading.value;
    }
}

static void set_row(const Inputs *in, i64 row, const float *x, const Matrix *m) {
    const i64 terms = SLICE / weight_bytes(in->type), parts = parts_of(in->type);
    for (i64 first = 0; first < m->inputs; first += BLOCK) {
        _Alignas(64) float block[BLOCK];
        const i64 size = copy_block(x, m->inputs, first, block);
        for (i64 k = 0; m->balance && k < MIN(BLOCK, m->inputs - first); k++)
            block[k] *= m->balance[first + k];
        if (m->scales) rotate(block, size);
        for (i64 k = 0; k < size; k += terms)
            for (i64 part = 0, count = MIN(terms, size - k); part < parts; part++) {
                const i64 at = ((first + k) / terms * parts + part) * in->rows + row;
                void *slice = in->slices + at * SLICE;
                if (in->type == INT8) round_block(block, size, slice, in->roundings + at);
                else if (in->type == BFLOAT16) split_off(block + k, count, slice);
                else memcpy(slice, block + k, count * sizeof *block);
                if (in->type == INT8 && m->type == INT4) find_starts(slice, size, in->roundings + at);
            }
    }
}

INLINE char *weights_at(const Matrix *m, i64 panel, i64 k) {
    return m->weights + bytes_of((panel * padded(m->inputs) + k) * PANEL, m->type);
}

INLINE i64 block_scales(const Matrix *m) { return PANEL * (m->type == INT4 ? 1 + STEP_WORDS : 1); }

INLINE float *scales_at(const Matrix *m, i64 panel, i64 k) {
    return m->scales + (panel * CEIL_DIV(m->inputs, BLOCK) + k / BLOCK) * block_scales(m);
}

/* What a thread takes at a time. */
typedef struct {
    i64 panel, panels, row, rows;
} Piece;

typedef vec Sums[BLOCK_ROWS][PANEL / LANES];

/* How a piece is summed. Integer sums are the same bits every way. Others have no choice. */
typedef struct {
    enum { FLOAT_TILES, INTEGER_TILES, NIBBLE_TILES, AMX_TILES } kind;
    i64 rows, type; /* the most that a tile takes; of the weights as it reads them */
} Tiling;

static Tiling choose_tiling(const Matrix *m, i64 input_type, i64 rows) {
    const i64 type = m->type == INT4 ? INT8 : m->type;
    if (AMX_ROWS > 1 && (input_type == BFLOAT16 || (input_type == INT8 && rows > FEW_ROWS)))
        return (Tiling){AMX_TILES, AMX_ROWS, type};
#ifdef DOT_OFFSET
    if (input_type == INT8 && m->type == INT4 && rows < UNPACKING_ROWS)
        return (Tiling){NIBBLE_TILES, NIBBLE_ROWS, INT4};
    if (input_type == INT8) return (Tiling){INTEGER_TILES, INTEGER_ROWS, INT8};
#endif
    return (Tiling){FLOAT_TILES, TILE_ROWS, type};
}

INLINE void run_tile(const Tile *tile, Tiling tiling) {
#ifdef __AMX_TILE__
    if (tiling.kind == AMX_TILES) return amx_tile(tile, tiling.type);
#endif
#ifdef DOT_OFFSET
    if (tiling.kind == NIBBLE_TILES) return nibble_tile(tile);
    if (tiling.kind == INTEGER_TILES) return integer_tile(tile);
#endif
    float_tile(tile, tiling.type);
}

static void sum_piece(const Matrix *m, const Inputs *in, Piece piece, Sums *sums) {
    const Tiling tiling = choose_tiling(m, in->type, piece.rows);
    const int is_amx = tiling.kind == AMX_TILES;
#ifdef __AMX_TILE__
    if (is_amx) configure_amx(piece.rows);
#endif
    const i64 tiles = CEIL_DIV(piece.rows, tiling.rows);
    const i64 terms = SLICE / weight_bytes(in->type), inputs = padded(m->inputs);
    const i64 widest = is_amx ? PANEL : LANES * tile_vectors(piece.rows);
    _Alignas(64) char unpacked[PANEL * BLOCK];
    for (i64 p = 0; p < piece.panels; p++)
        memset(sums[p], 0, (is_amx ? ROUND_UP(piece.rows, 16) : piece.rows) * sizeof **sums);
    /* The tiles that share some weights each fetch a part of the next, so memory never rests. */
    Tile tile = {.part_bytes = in->rows * SLICE, .pace = CEIL_DIV(bytes_of(widest, m->type), tiles),
                 .is_alone = tiles == 1 && widest == PANEL};
    for (i64 k = 0; k < inputs; k += terms)
        for (i64 p = 0, panel = piece.panel; p < piece.panels; p++, panel++) {
            const i64 slice = k / terms * parts_of(in->type) * in->rows + piece.row;
            i64 next_panel = panel + 1, next_k = k;
            if (p + 1 == piece.panels && k + terms < inputs) next_panel = piece.panel, next_k += terms;
            else if (p + 1 == piece.panels) next_k = 0;
            const char *weights = weights_at(m, panel, k);
            const float *scales = m->scales ? scales_at(m, panel, k) : NULL;
            for (i64 i = 0; scales && i < block_scales(m); i += 16)
                __builtin_prefetch(scales_at(m, next_panel, next_k) + i);
            tile.terms = MIN(terms, inputs - k);
            tile.ahead = tile.is_alone ? (uintptr_t)weights + AHEAD
                                       : (uintptr_t)weights_at(m, next_panel, next_k);
            if (tiling.type != m->type) {
                unpack_nibbles(weights, scales, k % BLOCK, tile.terms, unpacked);
                weights = unpacked;
            }
            for (i64 t = 0, row = 0; t < tiles; t++, row += tile.rows) {
                const i64 left = piece.rows - row;
                tile.rows = is_amx ? MIN(AMX_ROWS, left) : CEIL_DIV(left, tiles - t);
                tile.x = in->slices + (slice + row) * SLICE;
                if (in->type == INT8) tile.roundings = in->roundings + slice + row;
                const i64 width = is_amx ? PANEL : LANES * tile_vectors(tile.rows);
                for (i64 column = 0; column < PANEL; column += width) {
                    tile.weights = weights + bytes_of(column * group_of(tiling.type), tiling.type);
                    if (scales) tile.scales = scales + column;
                    tile.sums = (void *)(sums[p][row] + column / LANES);
                    run_tile(&tile, tiling);
                    tile.ahead += tile.terms * tile.pace;
                }
            }
        }
}

INLINE void finish_row(const vec *sums, const float *bias, i64 size, float *y, Ending e) {
    vec before[PANEL / LANES] = {0}, after[PANEL / LANES] = {0};
    if (bias) memcpy(after, bias, size * sizeof *y);
    if (e.action != STORE) memcpy(before, y, size * sizeof *y);
    for (int v = 0; v < PANEL / LANES; v++) {
        vec r = (sums[v] + after[v]) * e.scale;
        if (e.softcap) r = capped(r, e.softcap);
        if (e.activation == SILU) r /= 1 + exponential(-r);
        if (e.activation == GELU) r /= 1 + exponential(-1.59576912f * r * (1 + 0.044715f * r * r));
        after[v] = e.action == MULTIPLY ? r * before[v] : r + before[v];
    }
    memcpy(y, after, size * sizeof *y);
}

/* One stage. The rows of y are `stride` apart. */
static void multiply(Worker *worker, const Matrix *m, const Inputs *in, float *y, i64 stride,
                     Ending ending) {
    const i64 panels = CEIL_DIV(m->outputs, PANEL), blocks = CEIL_DIV(in->rows, BLOCK_ROWS);
    const i64 height = ROUND_UP(CEIL_DIV(in->rows, blocks), blocks > 1 ? AMX_ROWS : 1);
    /* Pieces are wider where their inputs are many, as long as each thread still gets several. */
    const i64 wanted = MIN(height * m->inputs >> 15, panels * blocks / (4 * worker->call->threads));
    const i64 span = height <= 32 ? 1 : MAX(1, MIN(MAX_PANELS, wanted));
    const i64 spans = CEIL_DIV(panels, span);
    Sums *sums = worker->scratch;
#ifdef __AMX_TILE__
    const AmxShapes before = amx_shapes(); /* llama.cpp shares these threads, and sets them once */
#endif
    FOR_PIECES(number, worker, CEIL_DIV(in->rows, height) * spans) {
        const i64 panel = number % spans * span, row = number / spans * height;
        const Piece piece = {panel, MIN(span, panels - panel), row, MIN(height, in->rows - row)};
        sum_piece(m, in, piece, sums);
        for (i64 r = 0; r < piece.rows; r++)
            for (i64 p = 0; p < piece.panels; p++) {
                const i64 first = (panel + p) * PANEL, left = m->outputs - first;
                const float *bias = m->bias ? m->bias + first : NULL;
                float *to = y + (row + r) * stride + first;
                if (left >= PANEL) finish_row(sums[p][r], bias, PANEL, to, ending);
                else finish_row(sums[p][r], bias, left, to, ending);
            }
    }
#ifdef __AMX_TILE__
    set_amx_shapes(before);
#endif
}
