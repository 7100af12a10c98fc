/* Runs the kernel with no Python, for sanitisers and emulators. Every array is exactly as large as
 * it must be. It prints the builds that run here, and then a line of logits for each type of
 * weight, on a model that all but int8 and int4 hold exactly. It fails if the logits depend on how
 * the tokens are cut into passes, or on the threads.
 */
#include "kernel.c"

#include <stdio.h>
#ifdef _WIN32
#include <process.h>
__declspec(dllimport) unsigned long __stdcall WaitForSingleObject(void *, unsigned long);
__declspec(dllimport) void *__stdcall LoadLibraryA(const char *);
__declspec(dllimport) void *__stdcall GetProcAddress(void *, const char *);

/* builds.py links no more than Windows' own C library, which lacks these. */
int main(void);

void wWinMainCRTStartup(void) { exit(main()); }

int printf(const char *format, ...) {
    __builtin_va_list values;
    __builtin_va_start(values, format);
    return __stdio_common_vfprintf(0, stdout, format, NULL, values);
}

void __main(void) {} /* the compiler calls it first */
#else
#include <pthread.h>
#endif

enum { HIDDEN = 42, INNER = 576, HEADS = 4, KV_HEADS = 2, WIDTH = 70 };
enum { VOCABULARY = 37, TOKENS = 71, MOST_THREADS = 3 };

typedef void (*Body)(i64, i64, void *);

typedef struct {
    Body body;
    void *context;
    i64 index;
} Task;

static void *run_task(void *given) {
    const Task *task = given;
    task->body(task->index, task->index + 1, task->context);
    return NULL;
}

static int32_t on_threads(i64 begin, i64 end, i64 grain, Body body, void *context) {
    Task tasks[MOST_THREADS];
    for (i64 i = begin; i < end; i++) tasks[i] = (Task){body, context, i};
#ifdef _WIN32
    uintptr_t threads[MOST_THREADS];
    for (i64 i = begin; i < end; i++)
        threads[i] = _beginthreadex(NULL, 0, (void *)run_task, tasks + i, 0, NULL);
    for (i64 i = begin; i < end; i++) WaitForSingleObject((void *)threads[i], -1);
#else
    pthread_t threads[MOST_THREADS];
    for (i64 i = begin; i < end; i++) pthread_create(threads + i, NULL, run_task, tasks + i);
    for (i64 i = begin; i < end; i++) pthread_join(threads[i], NULL);
#endif
    return 0;
}

/* As torch does inside another parallel region. */
static int32_t in_turn(i64 begin, i64 end, i64 grain, Body body, void *context) {
    return body(begin, end, context), 0;
}

static const Pool threaded = {on_threads, MOST_THREADS}, serial = {in_turn, 2};
static int (*forward)(const Pool *, const Model *, const Pass *) = boolang_forward;
static unsigned state;

static int draw(void) { return (int)((state = state * 1103515245 + 12345) >> 16 & 15) - 8; }

static float *vector(i64 size, float middle) {
    float *values = malloc(size * sizeof *values);
    for (i64 i = 0; i < size; i++) values[i] = middle + draw() / 64.f;
    return values;
}

static Matrix matrix(i64 inputs, i64 outputs, int type) {
    const i64 room = ROUND_UP(outputs, PANEL);
    Matrix m = {malloc(bytes_of(room * padded(inputs), type)), .bias = vector(outputs, 0), inputs,
                outputs, type};
    if (type >= INT8)
        m.scales = malloc(room / PANEL * CEIL_DIV(inputs, BLOCK) * block_scales(&m) * sizeof(float));
    if (type == INT4) {
        float *ones = malloc(inputs * sizeof *ones);
        for (i64 i = 0; i < inputs; i++) ones[i] = 1;
        m.balance = ones;
    }
    const float *wide = vector(outputs * inputs, 0);
    uint16_t *narrow = malloc(outputs * inputs * sizeof *narrow);
    for (i64 i = 0; i < outputs * inputs; i++) {
        const uint32_t w = (Float){wide[i]}.bits;
        const uint32_t half = (w >> 16 & 0x8000) | ((w - (112 << 23)) >> 13 & 0x7fff);
        narrow[i] = type == BFLOAT16 ? w >> 16 : w ? half : 0;
    }
    const void *weights = type == BFLOAT16 || type == FLOAT16 ? (const void *)narrow : wide;
    if (!boolang_pack(&serial, &(Source){&m, weights, 0, outputs, inputs, 1})) exit(1);
    return m;
}

static Norm norm(i64 size, int has_bias) {
    const float *weight = vector(size, 1);
    return (Norm){weight, has_bias ? vector(size, 0) : NULL, size, 1e-5};
}

static Model model_in(int type) {
    Layer *layers = calloc(2, sizeof *layers);
    state = 0;
    for (int i = 0; i < 2; i++) { /* one of each kind */
        Layer *layer = layers + i;
        layer->attention_norm = norm(HIDDEN, i), layer->mlp_norm = norm(HIDDEN, i);
        layer->scale = 0.1, layer->residual_scale = 1, layer->activation = i ? GELU : SILU;
        for (int j = 0; j < 3; j++)
            layer->qkv[j] = matrix(HIDDEN, (j ? KV_HEADS : HEADS) * WIDTH, type);
        layer->attention_out = matrix(HEADS * WIDTH, HIDDEN, type);
        layer->up = matrix(HIDDEN, INNER, type), layer->down = matrix(INNER, HIDDEN, type);
        if (i) continue;
        layer->gate = matrix(HIDDEN, INNER, type), layer->window = 33;
        layer->query_norm = norm(WIDTH, 0), layer->key_norm = norm(KV_HEADS * WIDTH, 0);
        layer->mlp_out_norm = norm(HIDDEN, 0), layer->softcap = 2, layer->rope = 1;
    }
    Rope *ropes = malloc(2 * sizeof *ropes);
    for (int i = 0; i < 2; i++) ropes[i] = (Rope){vector(WIDTH / 2 - i, 0.2), WIDTH / 2 - i, 1};
    Model model = {layers, ropes, .depth = 2, 2, HEADS, KV_HEADS, WIDTH, 1, 1, 30};
    model.head = model.embedding = matrix(HIDDEN, VOCABULARY, type);
    model.places = matrix(HIDDEN, TOKENS, type);
    model.final_norm = norm(HIDDEN, 1);
    return model;
}

/* The last token's logits, with the tokens fed in passes of these sizes. */
static const float *logits_after(const Model *model, const Pool *pool, const i64 *counts) {
    i64 tokens[TOKENS], positions[TOKENS], path[TOKENS], starts[TOKENS] = {0}, reads = 0;
    for (i64 t = 0; t < TOKENS; t++)
        tokens[t] = t * 5 % VOCABULARY, positions[t] = t, path[t] = 127 - t;
    float *pages[2], *logits = NULL;
    for (int i = 0; i < 2; i++)
        pages[i] = calloc(2 * KV_HEADS * 2 * PAGE_SLOTS, ROUND_UP(WIDTH, LANES) * sizeof(float));
    for (i64 i = 0, first = 0; first < TOKENS; first += counts[i++]) {
        reads = MIN(5 * i, counts[i]);
        logits = malloc((reads ? reads * VOCABULARY : 1) * sizeof *logits);
        const Pass pass = {tokens + first, positions + first, path, starts,
                           positions + counts[i] - reads, pages, logits, counts[i], reads};
        if (!forward(pool, model, &pass)) exit(1);
    }
    return logits + (reads - 1) * VOCABULARY;
}

int main(void) {
#ifdef _WIN32 /* the library that a wheel would hold, which is linked in a way of its own */
    if (!(forward = GetProcAddress(LoadLibraryA("kernel.dll"), "boolang_forward"))) return 4;
#endif
    for (int build = GENERIC; build <= AMX; build++) printf("%d ", boolang_runs_here(build));
#ifdef __AMX_TILE__
    configure_amx(3); /* as another library on this thread might */
#endif
    for (int type = FLOAT32; type <= INT4; type++) {
        const Model model = model_in(type);
        const i64 small[] = {1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 13, 1}, large[] = {9, 12, 50};
        const float *logits = logits_after(&model, &threaded, small);
        const float *again = logits_after(&model, &serial, large);
        if (memcmp(logits, again, VOCABULARY * sizeof *logits)) return 2;
        for (int i = 0; i < VOCABULARY; i++) printf("%c%f", i ? ' ' : '\n', logits[i]);
    }
#ifdef __AMX_TILE__
    if (amx_shapes().rows[0] != 3) return 3;
#endif
    return 0;
}
