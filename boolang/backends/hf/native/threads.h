/* Sharing a call among torch's threads. The kernel has none of its own.
 *
 * Every thread runs the whole call, and takes pieces of each stage until none is left. A thread
 * waits only for pieces that another has begun, so the call ends even if they run one at a time.
 */
#ifdef _WIN32
__declspec(dllimport) int __stdcall SwitchToThread(void);
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

#define SPINS 2000 /* before a waiting thread offers its core to one that has work */

typedef struct {
    /* torch_parallel_for, from torch's stable C interface */
    int32_t (*parallel_for)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void *), void *);
    i64 threads;
} Pool;

typedef struct Worker Worker;

typedef struct {
    void (*work)(Worker *, const void *);
    const void *arguments;
    i64 threads, stages, scratch_bytes;
    i64 *taken; /* [threads, stages]: how many pieces of each thread's share are taken */
    char *scratch;
    _Alignas(64) i64 finished; /* pieces, of all stages so far */
} Call;

struct Worker {
    Call *call;
    void *scratch; /* this thread's own */
    i64 thread, stage, helped, finished, expected;
};

/* The next of a stage's pieces, or -1. A thread goes through its own share and then helps with the
 * others', since cores are seldom equally quick. */
static i64 take(Worker *worker, i64 count) {
    const Call *call = worker->call;
    for (; worker->helped < call->threads; worker->helped++) {
        const i64 owner = (worker->thread + worker->helped) % call->threads;
        i64 *taken = call->taken + owner * call->stages + worker->stage;
        const i64 piece =
            count * owner / call->threads + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
        if (piece < count * (owner + 1) / call->threads) return worker->finished++, piece;
    }
    worker->helped = 0, worker->stage++, worker->expected += count;
    return -1;
}

#define FOR_PIECES(piece, worker, count) for (i64 piece; (piece = take(worker, count)) >= 0;)

/* Until every piece of the stages so far is finished. */
static void synchronise(Worker *worker) {
    i64 *finished = &worker->call->finished;
    if (worker->finished) __atomic_fetch_add(finished, worker->finished, __ATOMIC_RELEASE);
    worker->finished = 0;
    for (i64 spins = 0; __atomic_load_n(finished, __ATOMIC_ACQUIRE) < worker->expected; spins++) {
        if (spins >= SPINS) sched_yield();
#if defined __x86_64__
        __asm__ volatile("pause");
#elif defined __aarch64__
        __asm__ volatile("yield");
#endif
    }
}

static void run_workers(i64 begin, i64 end, void *context) {
    Call *call = context;
    for (i64 thread = begin; thread < end; thread++) {
        Worker worker = {call, call->scratch + thread * call->scratch_bytes, thread};
        call->work(&worker, call->arguments);
    }
}

/* Several arrays from one allocation, each on a cache line of its own. Free what it returns. */
static void *allocate(int count, void *arrays[], const i64 bytes[]) {
    i64 total = 64;
    for (int i = 0; i < count; i++) total += ROUND_UP(bytes[i], 64);
    char *memory = malloc(total);
    for (i64 i = 0, at = -(uintptr_t)memory % 64; memory && i < count; i++)
        arrays[i] = memory + at, at += ROUND_UP(bytes[i], 64);
    return memory;
}

/* `stages` may be more than there are. Returns 0 if there was no memory. */
static int run_in_parallel(const Pool *pool, void (*work)(Worker *, const void *),
                           const void *arguments, i64 stages, i64 scratch_bytes) {
    Call call = {work, arguments, pool->threads, ROUND_UP(stages, 16), ROUND_UP(scratch_bytes, 64)};
    const i64 bytes[] = {call.threads * call.stages * sizeof(i64),
                         call.threads * call.scratch_bytes};
    void *arrays[2], *memory = allocate(2, arrays, bytes);
    if (!memory) return 0;
    call.taken = memset(arrays[0], 0, bytes[0]), call.scratch = arrays[1];
    const int32_t has_failed = pool->parallel_for(0, call.threads, 1, run_workers, &call);
    free(memory);
    return !has_failed;
}
