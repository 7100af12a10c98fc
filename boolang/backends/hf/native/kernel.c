/* A whole forward pass over a trie, of layers that are described as data and single products.
 *
 * Weights are read in the width they are stored in. Each sum is taken in one fixed order, so a
 * token's logits do not depend on its company or the thread count. builds.py lists the instruction
 * sets that this is compiled for. Nothing here checks a shape or an index: the Python beside it
 * does that, and mirrors the structs.
 */
#include "vectors.h"
#include "threads.h"
#include "rounding.h"
#include "tiles.h"
#include "nibbles.h"
#include "amx.h"
#include "products.h"
#include "packing.h"
#include "attention.h"
#include "processor.h"

#define STAGES_A_LAYER 20 /* at most */

typedef struct {
    const float *weight, *bias; /* LayerNorm with a bias, RMSNorm without, nothing with neither */
    i64 size;                   /* values that are normalised together */
    double epsilon;
} Norm;

typedef struct {
    const float *frequencies;
    i64 pairs; /* of a head's leading values that it rotates */
    double scale;
} Rope;

/* A family has the norms and matrices that it needs, and the rest are empty. */
typedef struct {
    Norm attention_norm, query_norm, key_norm, attention_out_norm, mlp_norm, mlp_out_norm;
    Matrix qkv[3], attention_out, gate, up, down;
    i64 activation;        /* of the gate, or with none, of `up` */
    i64 rope, window;      /* which of the model's, or -1; 0 for no window */
    double scale, softcap; /* of attention's scores; 0 for no cap */
    double residual_scale; /* of what attention and the MLP add */
} Layer;

typedef struct {
    const Layer *layers;
    const Rope *ropes;
    Matrix embedding, places, head;
    Norm final_norm;
    i64 depth, rope_count, heads, kv_heads, width;
    double embedding_scale, logit_scale, logit_softcap;
} Model;

typedef struct {
    const i64 *tokens, *positions;
    const i64 *paths, *path_starts; /* position p before token t is in slot paths[starts[t] + p] */
    const i64 *reads;               /* the tokens whose logits are wanted, ascending */
    float *const *pages;            /* each [depth, kv heads, 2, PAGE_SLOTS, padded width] */
    float *logits;
    i64 count, read_count;
} Pass;

/* ---- The forward pass ---- */

typedef struct {
    const Model *model;
    const Pass *pass;
    i64 hidden, padded_width, projected;
    float *x, *qkv, *mixed, *inner, *change, *turns; /* each [tokens, its size] */
    Inputs inputs;
} Work;

static void normalise(const Norm *norm, const float *x, float *y) {
    const i64 size = norm->size, whole = size / LANES * LANES;
    vec sums = {0}, squares = {0};
    for (i64 i = 0; norm->bias && i < whole; i += LANES) sums += *(const vec *)(x + i);
    for (i64 i = whole; norm->bias && i < size; i++) sums[0] += x[i];
    const float mean = sum_of_lanes(sums) / size;
    for (i64 i = 0; i < whole; i += LANES) {
        const vec centred = *(const vec *)(x + i) - mean;
        squares += centred * centred;
    }
    for (i64 i = whole; i < size; i++) squares[0] += (x[i] - mean) * (x[i] - mean);
    const float scale = 1 / sqrtf(sum_of_lanes(squares) / size + (float)norm->epsilon);
    for (i64 i = 0; i < size; i++) y[i] = (x[i] - mean) * scale * norm->weight[i];
    for (i64 i = 0; norm->bias && i < size; i++) y[i] += norm->bias[i];
}

/* The inputs of a product with m: the rows of x, once they are finished, and through any norm. */
static Inputs prepare(const Work *w, Worker *worker, const Matrix *m, const Norm *norm,
                      const float *x, i64 rows) {
    /* Rounding the output layer's inputs would nearly double the error under `~`. */
    const i64 type = input_type(m, m != &w->model->head);
    const Inputs in = {w->inputs.slices, w->inputs.roundings, rows, type};
    const int has_norm = norm && norm->weight;
    synchronise(worker);
    FOR_PIECES(r, worker, rows) {
        if (has_norm) normalise(norm, x + r * m->inputs, worker->scratch);
        set_row(&in, r, has_norm ? worker->scratch : x + r * m->inputs, m);
    }
    synchronise(worker);
    return in;
}

static i64 keys_in_page(const Work *w, i64 layer, i64 kv_head) {
    return (layer * w->model->kv_heads + kv_head) * 2 * PAGE_SLOTS * w->padded_width;
}

/* A token's cosines under one RoPE, and then its sines. */
static float *turns_of(const Work *w, i64 token, i64 rope) {
    return w->turns + (token * w->model->rope_count + rope) * w->model->width;
}

static void embed(const Work *w, Worker *worker) {
    const Model *model = w->model;
    FOR_PIECES(t, worker, w->pass->count) {
        float *x = memset(w->x + t * w->hidden, 0, w->hidden * sizeof *x);
        add_row(&model->embedding, w->pass->tokens[t], x);
        for (i64 i = 0; i < w->hidden; i++) x[i] *= (float)model->embedding_scale;
        if (model->places.outputs) add_row(&model->places, w->pass->positions[t], x);
        for (i64 r = 0; r < model->rope_count; r++) {
            const Rope *rope = model->ropes + r;
            float *cosines = turns_of(w, t, r), *sines = cosines + rope->pairs;
            for (i64 i = 0; i < rope->pairs; i++) {
                const float angle = (float)w->pass->positions[t] * rope->frequencies[i];
                cosines[i] = cosf(angle) * (float)rope->scale;
                sines[i] = sinf(angle) * (float)rope->scale;
            }
        }
    }
}

static void normalise_heads(const Norm *norm, float *heads, i64 size) {
    for (i64 i = 0; norm->weight && i < size; i += norm->size) normalise(norm, heads + i, heads + i);
}

static void rotate_head(float *head, const float *turns, i64 pairs) {
    for (i64 i = 0; i < pairs; i++) {
        const float a = head[i], b = head[pairs + i], cosine = turns[i], sine = turns[pairs + i];
        head[i] = a * cosine - b * sine;
        head[pairs + i] = b * cosine + a * sine;
    }
}

/* Normalise and rotate the queries and keys in place, and cache the keys and values. */
static void prepare_heads(const Work *w, Worker *worker, i64 index) {
    const Model *model = w->model;
    const Layer *layer = model->layers + index;
    const i64 width = model->width, heads = model->heads, kv_heads = model->kv_heads;
    synchronise(worker);
    FOR_PIECES(t, worker, w->pass->count) {
        float *queries = w->qkv + t * w->projected, *keys = queries + heads * width;
        normalise_heads(&layer->query_norm, queries, heads * width);
        normalise_heads(&layer->key_norm, keys, kv_heads * width);
        for (i64 h = 0, r = layer->rope; r >= 0 && h < heads + kv_heads; h++)
            rotate_head(queries + h * width, turns_of(w, t, r), model->ropes[r].pairs);
        const i64 slot = w->pass->paths[w->pass->path_starts[t] + w->pass->positions[t]];
        for (i64 h = 0; h < kv_heads; h++) {
            float *key = w->pass->pages[slot / PAGE_SLOTS] + keys_in_page(w, index, h) +
                         slot % PAGE_SLOTS * w->padded_width;
            float *value = key + PAGE_SLOTS * w->padded_width;
            memcpy(key, keys + h * width, width * sizeof *key);
            memcpy(value, keys + (kv_heads + h) * width, width * sizeof *value);
        }
    }
}

/* Attention for `rows` tokens: those listed, or with no list, all. */
static void attend(const Work *w, Worker *worker, i64 index, const i64 *tokens, i64 rows) {
    const Model *model = w->model;
    const Layer *layer = model->layers + index;
    const i64 width = model->width, group = model->heads / model->kv_heads, total = rows * group;
    const i64 for_threads = MIN(total, CEIL_DIV(2 * worker->call->threads, model->kv_heads));
    const i64 blocks = MAX(CEIL_DIV(total, QUERIES), for_threads); /* of one key head's queries */
    synchronise(worker);
    FOR_PIECES(piece, worker, model->kv_heads * blocks) {
        const i64 kv_head = piece / blocks, first = total * (piece % blocks) / blocks;
        const i64 count = total * (piece % blocks + 1) / blocks - first;
        const Attention a =
            new_attention(worker->scratch, w->pass->pages, keys_in_page(w, index, kv_head),
                          w->padded_width, count, layer->softcap);
        float *outputs[QUERIES];
        for (i64 i = 0; i < count; i++) {
            const i64 row = (first + i) / group, head = kv_head * group + (first + i) % group;
            const i64 t = tokens ? tokens[row] : row, to = w->pass->positions[t] + 1;
            const float *query = w->qkv + t * w->projected + head * width;
            for (i64 d = 0; d < width; d++)
                a.vectors[i * a.width + d] = query[d] * (float)layer->scale;
            outputs[i] = w->mixed + (row * model->heads + head) * width;
            const i64 *path = w->pass->paths + w->pass->path_starts[t];
            const i64 from = layer->window ? MAX(0, to - layer->window) : 0;
            a.queries[i] = (Query){.top = -INFINITY, .path = path, .from = from, .to = to};
        }
        run_attention(&a);
        for (i64 i = 0; i < count; i++) {
            const float sum = sum_of_lanes(a.queries[i].total);
            for (i64 d = 0; d < width; d++) outputs[i][d] = a.mixed[i * a.width + d] / sum;
        }
    }
}

static void project(const Work *w, Worker *worker, const Layer *layer, i64 rows) {
    Inputs in;
    float *y = w->qkv;
    for (const Matrix *m = layer->qkv; m < layer->qkv + 3 && m->outputs; y += m++->outputs) {
        if (m == layer->qkv || !take_same_inputs(m, m - 1))
            in = prepare(w, worker, m, &layer->attention_norm, w->x, rows);
        multiply(worker, m, &in, y, w->projected, STORED);
    }
}

/* Add to the residual stream the product of m and `inputs`, through any norm. */
static void add_product(const Work *w, Worker *worker, const Layer *layer, const Matrix *m,
                        const Norm *norm, const float *inputs, i64 rows) {
    const float scale = layer->residual_scale;
    const Inputs in = prepare(w, worker, m, NULL, inputs, rows);
    if (!norm->weight)
        return multiply(worker, m, &in, w->x, w->hidden, (Ending){ADD, IDENTITY, scale});
    multiply(worker, m, &in, w->change, w->hidden, STORED);
    synchronise(worker);
    FOR_PIECES(r, worker, rows) {
        float *x = w->x + r * w->hidden, *change = w->change + r * w->hidden;
        normalise(norm, change, change);
        for (i64 i = 0; i < w->hidden; i++) x[i] += change[i] * scale;
    }
}

static void run_mlp(const Work *w, Worker *worker, const Layer *layer, i64 rows) {
    const Matrix *up = &layer->up, *first = layer->gate.outputs ? &layer->gate : up;
    Inputs in = prepare(w, worker, first, &layer->mlp_norm, w->x, rows);
    multiply(worker, first, &in, w->inner, up->outputs, (Ending){STORE, layer->activation, 1});
    if (first != up) {
        if (!take_same_inputs(up, first)) in = prepare(w, worker, up, &layer->mlp_norm, w->x, rows);
        synchronise(worker);
        multiply(worker, up, &in, w->inner, up->outputs, (Ending){MULTIPLY, IDENTITY, 1});
    }
    add_product(w, worker, layer, &layer->down, &layer->mlp_out_norm, w->inner, rows);
}

static void run_pass(Worker *worker, const void *work) {
    const Work *w = work;
    const Model *model = w->model;
    const i64 hidden = w->hidden, *tokens = NULL;
    i64 rows = w->pass->count;
    embed(w, worker);
    for (i64 index = 0; index < model->depth; index++) {
        const Layer *layer = model->layers + index;
        project(w, worker, layer, rows);
        prepare_heads(w, worker, index);
        if (index == model->depth - 1) { /* from here on, only the tokens that are read matter */
            tokens = w->pass->reads, rows = w->pass->read_count;
            if (!rows) return;
            FOR_PIECES(only, worker, 1) /* in place, since they ascend */
                for (i64 r = 0; r < rows; r++)
                    memmove(w->x + r * hidden, w->x + tokens[r] * hidden, hidden * sizeof *w->x);
        }
        attend(w, worker, index, tokens, rows);
        add_product(w, worker, layer, &layer->attention_out, &layer->attention_out_norm, w->mixed,
                    rows);
        run_mlp(w, worker, layer, rows);
    }
    const Inputs in = prepare(w, worker, &model->head, &model->final_norm, w->x, rows);
    const Ending ending = {STORE, IDENTITY, model->logit_scale, model->logit_softcap};
    multiply(worker, &model->head, &in, w->pass->logits, model->head.outputs, ending);
}

/* ---- One product ---- */

typedef struct {
    const Matrix *matrix;
    const float *x;
    float *y;
    Inputs inputs;
} Linear;

static void run_linear(Worker *worker, const void *linear) {
    const Linear *l = linear;
    const Matrix *m = l->matrix;
    FOR_PIECES(r, worker, l->inputs.rows) set_row(&l->inputs, r, l->x + r * m->inputs, m);
    synchronise(worker);
    multiply(worker, m, &l->inputs, l->y, m->outputs, STORED);
}

/* ---- What Python calls. Those that take a pool return 0 if there was no memory. ---- */

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int DllMainCRTStartup(void) { return 1; } /* there is nothing to set up */
#else
#define EXPORT
#endif

EXPORT const uint32_t boolang_lanes = LANES, boolang_page_slots = PAGE_SLOTS;
EXPORT const uint32_t boolang_source = SOURCE_CRC;

EXPORT int boolang_runs_here(int build) { return runs_here(build); }

EXPORT void boolang_add_rows(const Matrix *m, const i64 *outputs, i64 count, float *y) {
    for (i64 i = 0; i < count; i++) add_row(m, outputs[i], y + i * m->inputs);
}

EXPORT int boolang_pack(const Pool *pool, const Source *source) {
    return run_in_parallel(pool, pack, source, 1, 0);
}

EXPORT int boolang_linear(const Pool *pool, const Matrix *m, const float *x, i64 rows, float *y) {
    if (!rows) return 1;
    void *slices, *memory = allocate(1, &slices, (i64[]){slice_bytes(rows, m->inputs)});
    if (!memory) return 0;
    const Linear linear = {m, x, y, {slices, NULL, rows, input_type(m, 0)}};
    const int has_run = run_in_parallel(pool, run_linear, &linear, 2, PRODUCT_SCRATCH);
    free(memory);
    return has_run;
}

EXPORT int boolang_forward(const Pool *pool, const Model *model, const Pass *pass) {
    const i64 hidden = model->head.inputs, mixed = model->heads * model->width, n = pass->count;
    const i64 projected = mixed + 2 * model->kv_heads * model->width, floats = n * sizeof(float);
    i64 inner = 0;
    for (i64 i = 0; i < model->depth; i++) inner = MAX(inner, model->layers[i].up.outputs);
    const i64 widest = MAX(inner, MAX(hidden, mixed)), width = ROUND_UP(model->width, LANES);
    const i64 bytes[] = {floats * hidden, floats * projected, floats * mixed, floats * inner,
                         floats * hidden, floats * model->rope_count * model->width,
                         slice_bytes(n, widest), n * CEIL_DIV(widest, BLOCK) * sizeof(Rounding)};
    void *a[8], *memory = allocate(8, a, bytes);
    if (!memory) return 0;
    const Work work = {model, pass, hidden, width, projected,
                       a[0], a[1], a[2], a[3], a[4], a[5], {a[6], a[7]}};
    const i64 scratch = MAX(MAX(PRODUCT_SCRATCH, hidden * sizeof(float)), attention_scratch(width));
    const int has_run =
        run_in_parallel(pool, run_pass, &work, STAGES_A_LAYER * (model->depth + 1), scratch);
    free(memory);
    return has_run;
}
