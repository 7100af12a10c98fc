/* Attention over a trie. A query reads only the slots on its own path, so there is no mask.
 *
 * Positions are taken a chunk at a time, with a running softmax. Queries whose paths agree in a
 * chunk read it from memory once.
 */
#define PAGE_SLOTS 64 /* tokens in a page of the KV cache */
#define CHUNK 64      /* positions whose keys or values stay in the L1 cache */
#define QUERIES 128   /* that read a chunk while it is there */
#define QUERY_ROWS 6  /* with COLUMNS vectors of sums each, they fill the registers */
#define COLUMNS (REGISTERS == 32 ? 4 : 2)

typedef struct {
    vec total; /* of its weights so far, which are relative to `top` */
    float top;
    const i64 *path;
    i64 from, to; /* the positions that it sees */
} Query;

/* Queries of one key head. Their vectors are padded to `width`, a multiple of LANES. */
typedef struct {
    float *const *pages;
    i64 offset, width, count; /* the head's keys, and then its values, are there in a page */
    Query *queries;
    float *vectors, *mixed; /* [count, width] */
    float *scores, *keys;   /* a chunk's: [count, CHUNK] and [width, CHUNK] */
    const float **key_rows;
    float softcap; /* of the scores, or 0 */
} Attention;

static i64 attention_scratch(i64 width) {
    const i64 floats = QUERIES * (2 * width + CHUNK) + width * CHUNK;
    return QUERIES * sizeof(Query) + floats * sizeof(float) + width * sizeof(float *);
}

static Attention new_attention(float *scratch, float *const *pages, i64 offset, i64 width,
                               i64 count, float softcap) {
    Attention a = {pages, offset, width, count, .vectors = scratch, .softcap = softcap};
    memset(scratch, 0, 2 * count * width * sizeof *scratch);
    a.mixed = a.vectors + count * width, a.scores = a.mixed + count * width;
    a.keys = a.scores + count * CHUNK, a.key_rows = (const float **)(a.keys + width * CHUNK);
    a.queries = (Query *)(a.key_rows + width);
    for (i64 d = 0; d < width; d++) a.key_rows[d] = a.keys + d * CHUNK;
    return a;
}

/* y[r] += the sum over i of x[r][i] * entries[i]. It both scores keys and mixes values. */
typedef struct {
    const float *x, *const *entries;
    float *y;
    i64 x_stride, y_stride, terms, columns;
} Combination;

INLINE void combine_columns(const Combination *c, int rows, i64 column, int vectors) {
    vec sums[QUERY_ROWS][COLUMNS];
    float *y = c->y + column;
    const i64 stride = c->y_stride;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = ((vec *)(y + r * stride))[v];
    for (i64 i = 0; i < c->terms; i++)
        UNROLLED for (int r = 0; r < rows; r++) {
            const vec *entry = (const vec *)(c->entries[i] + column);
            const float x = c->x[r * c->x_stride + i];
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += entry[v] * x;
        }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) ((vec *)(y + r * stride))[v] = sums[r][v];
}

INLINE void combine_rows(const Combination *c, int rows) {
    i64 column = 0;
    for (; column + COLUMNS * LANES <= c->columns; column += COLUMNS * LANES)
        combine_columns(c, rows, column, COLUMNS);
    for (; column < c->columns; column += LANES) combine_columns(c, rows, column, 1);
}

#define COMBINE(n) case n: if (n <= QUERY_ROWS) combine_rows(c, n); break;
NOT_INLINE void combine(const Combination *c, i64 rows) {
    switch (rows) { EACH_HEIGHT(COMBINE) }
}

INLINE const float *key_in(const Attention *a, uint64_t slot) {
    return a->pages[slot / PAGE_SLOTS] + a->offset + slot % PAGE_SLOTS * a->width;
}

INLINE void fetch_entry(const Attention *a, const float *entry) {
    for (i64 d = 0; d < a->width; d += 16) __builtin_prefetch(entry + d, 0, 2);
}

/* Transpose the keys of `count` slots, and list their values. */
static void read_chunk(const Attention *a, const i64 *slots, i64 count, const float **values) {
    for (i64 at = 0; at < count; at += LANES) {
        const float *keys[LANES];
        for (i64 i = 0; i < LANES; i++) {
            keys[i] = key_in(a, slots[MIN(at + i, count - 1)]);
            fetch_entry(a, values[at + i] = keys[i] + PAGE_SLOTS * a->width);
        }
        for (i64 d = 0; d < a->width; d += LANES) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = *(const vec *)(keys[i] + d);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++)
                *(vec *)(a->keys + (d + i) * CHUNK + at) = square[i];
        }
    }
}

/* Turn a query's scores in a chunk into weights, and shrink earlier ones if the top has risen. */
INLINE void weigh(const Attention *a, i64 index, i64 chunk) {
    Query *q = a->queries + index;
    vec *scores = (vec *)(a->scores + index * CHUNK), *mixed = (vec *)(a->mixed + index * a->width);
    const int32_t from = MAX(0, q->from - chunk), to = MIN(CHUNK, q->to - chunk);
    const int vectors = CEIL_DIV(to, LANES);
    vec tops = splat(q->top), total = q->total;
    for (int v = 0; v < vectors && a->softcap; v++) scores[v] = capped(scores[v], a->softcap);
    for (int v = 0; v < vectors && to - from < CHUNK; v++) {
        const ints at = LANE_NUMBERS + v * LANES;
        scores[v] = choose((at >= from) & (at < to), scores[v], splat(-INFINITY));
    }
    for (int v = 0; v < vectors; v++) tops = larger(tops, scores[v]);
    const float top = largest_lane(tops);
    if (top != q->top) {
        const vec factor = exponential(splat(q->top - top));
        for (i64 v = 0; v < a->width / LANES; v++) mixed[v] *= factor;
        total *= factor;
    }
    for (int v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - top);
    q->top = top, q->total = total;
}

/* The queries from `first` to `end` share a chunk with `longest`, as far as each sees. */
static void attend_chunk(const Attention *a, i64 first, i64 end, const Query *longest, i64 chunk) {
    const i64 width = a->width, count = MIN(CHUNK, longest->to - chunk);
    const float *values[CHUNK];
    read_chunk(a, longest->path + chunk, count, values);
    memset(a->scores + first * CHUNK, 0, (end - first) * CHUNK * sizeof *a->scores);
    for (i64 i = first; i < end; i += QUERY_ROWS) {
        const Combination scoring = {a->vectors + i * width, a->key_rows, a->scores + i * CHUNK,
                                     width, CHUNK, width, ROUND_UP(count, LANES)};
        combine(&scoring, MIN(QUERY_ROWS, end - i));
    }
    const i64 last = MIN(longest->to, chunk + 2 * CHUNK), pace = CEIL_DIV(CHUNK, end - first);
    for (i64 i = first, next = chunk + CHUNK; i < end; i++) {
        weigh(a, i, chunk);
        for (const i64 stop = MIN(last, next + pace); next < stop; next++)
            fetch_entry(a, key_in(a, longest->path[next]));
    }
    /* No query touches a value that it does not see: a weight of 0 would not stop a NaN. */
    for (i64 i = first, n; i < end; i += n) {
        const Query *q = a->queries + i;
        const i64 from = MAX(q->from, chunk), to = MIN(q->to, chunk + CHUNK);
        for (n = 1; n < QUERY_ROWS && i + n < end; n++)
            if (MAX(q[n].from, chunk) != from || MIN(q[n].to, chunk + CHUNK) != to) break;
        const Combination mixing = {a->scores + i * CHUNK + from - chunk, values + from - chunk,
                                    a->mixed + i * width, CHUNK, width, to - from, width};
        combine(&mixing, n);
    }
}

INLINE int sees(const Query *q, i64 chunk) { return q->to > chunk && q->from < chunk + CHUNK; }

/* Leaves each query's mixed values, short of their division by the sum of its `total`. */
static void run_attention(const Attention *a) {
    i64 from = INT64_MAX, to = 0;
    for (const Query *q = a->queries; q < a->queries + a->count; q++)
        from = MIN(from, q->from), to = MAX(to, q->to);
    for (i64 chunk = from / CHUNK * CHUNK; chunk < to; chunk += CHUNK)
        for (i64 first = 0, end; first < a->count; first = end) {
            const Query *longest = a->queries + first;
            end = first + 1;
            if (!sees(longest, chunk)) continue;
            for (const Query *q = longest + 1; end < a->count && sees(q, chunk); q++, end++) {
                /* In a trie, a slot fixes all that come before it. */
                const i64 last = MIN(chunk + CHUNK, MIN(q->to, longest->to)) - 1;
                if (q->path[last] != longest->path[last]) break;
                if (q->to > longest->to) longest = q;
            }
            attend_chunk(a, first, end, longest, chunk);
        }
}
