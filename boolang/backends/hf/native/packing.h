/* Putting weights into panels, and reading them out again. */

/* Some whole panels' weights, or the last of them. For int8 and int4 they are float32, with no
 * gaps in a row. Otherwise they are in the matrix's type. */
typedef struct {
    const Matrix *matrix;
    const char *weights;
    i64 first_output, outputs, output_stride, input_stride;
} Source;

/* Transpose the rows of PANEL outputs, four bytes at a time. */
static void copy_groups(char *panel, const char *rows, i64 row_bytes, i64 groups) {
    for (i64 k = 0; k < groups; k += LANES)
        for (i64 column = 0; column < PANEL; column += LANES) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++)
                memcpy(square + i, rows + (column + i) * row_bytes + 4 * k, sizeof(vec));
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                *(vec *)(panel + 4 * ((k + i) * PANEL + column)) = square[i];
        }
}

INLINE void copy_singly(const Source *s, char *panel, const char *rows, i64 count, int type) {
    const i64 size = weight_bytes(type), group = group_of(type), inputs = s->matrix->inputs;
    const i64 output_bytes = s->output_stride * size, input_bytes = s->input_stride * size;
    if (count < PANEL || inputs < padded(inputs)) memset(panel, 0, padded(inputs) * PANEL * size);
    for (i64 k = 0; k < inputs; k++)
        for (i64 column = 0; column < count; column++)
            memcpy(panel + ((k - k % group) * PANEL + column * group + k % group) * size,
                   rows + column * output_bytes + k * input_bytes, size);
}

static void round_panel(const Source *s, i64 panel, const float *rows, i64 count) {
    const Matrix *m = s->matrix;
    for (i64 k = 0; k < m->inputs; k += BLOCK) {
        _Alignas(64) int8_t levels[PANEL][BLOCK];
        _Alignas(64) float blocks[LANES][BLOCK];
        const i64 size = padded(MIN(BLOCK, m->inputs - k));
        char *weights = weights_at(m, panel, k);
        float *scales = scales_at(m, panel, k);
        for (i64 column = 0; column < PANEL; column++) { /* spare columns repeat the last */
            float *block = blocks[column % LANES];
            copy_block(rows + MIN(column, count - 1) * s->output_stride, m->inputs, k, block);
            rotate(block, size);
            if (m->type == INT8) {
                Rounding rounding;
                round_block(block, size, levels[column], &rounding);
                scales[column] = rounding.scale;
            } else if (column % LANES == LANES - 1) {
                const i64 first = column + 1 - LANES;
                round_to_nibbles(blocks, size, weights + 4 * first, scales + first);
            }
        }
        if (m->type == INT8) copy_groups(weights, (const char *)levels, BLOCK, size / 4);
    }
}

static void pack(Worker *worker, const void *source) {
    const Source *s = source;
    const Matrix *m = s->matrix;
    const i64 row_bytes = s->output_stride * weight_bytes(m->scales ? FLOAT32 : m->type);
    const int is_regular =
        s->input_stride == 1 && m->inputs == padded(m->inputs) && m->type != FLOAT16;
    FOR_PIECES(piece, worker, CEIL_DIV(s->outputs, PANEL)) {
        const i64 panel = s->first_output / PANEL + piece;
        const i64 count = MIN(PANEL, s->outputs - piece * PANEL);
        const char *rows = s->weights + piece * PANEL * row_bytes;
        char *to = weights_at(m, panel, 0);
        if (m->scales) round_panel(s, panel, (const float *)rows, count);
        else if (is_regular && count == PANEL)
            copy_groups(to, rows, row_bytes, m->inputs / group_of(m->type));
        else if (m->type == FLOAT32) copy_singly(s, to, rows, count, FLOAT32);
        else if (m->type == FLOAT16) copy_singly(s, to, rows, count, FLOAT16);
        else copy_singly(s, to, rows, count, BFLOAT16);
    }
}

/* Add the weights of one output to y: that is how a packed matrix serves as an embedding. */
static void add_row(const Matrix *m, i64 output, float *y) {
    const i64 panel = output / PANEL, column = output % PANEL;
    for (i64 first = 0; first < m->inputs; first += BLOCK) {
        const i64 count = MIN(BLOCK, m->inputs - first);
        const float scale = m->scales ? scales_at(m, panel, first)[column] : 1;
        const char *weights = weights_at(m, panel, first);
        _Alignas(64) char unpacked[PANEL * BLOCK];
        if (m->type == INT4) {
            unpack_nibbles(weights, scales_at(m, panel, first), 0, padded(count), unpacked);
            weights = unpacked;
        }
        float block[BLOCK];
        for (i64 k = 0; k < padded(count); k++)
            block[k] = widen(weights, k, column / LANES, MIN(m->type, INT8))[column % LANES];
        if (m->scales) rotate_back(block, padded(count));
        for (i64 k = 0; m->balance && k < count; k++) block[k] *= m->balance[first + k];
        for (i64 k = 0; k < count; k++) y[first + k] += block[k] * scale;
        for (i64 k = first; m->shift && k < first + count; k++) y[k] += m->shift[k];
    }
}
