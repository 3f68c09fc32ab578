// The simulated GPU's streams and events, and the copy kernel compiled for the host.

#include "simulator.h"

#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

typedef struct Work {
    struct Work *next;
    void (*run)(void *);
    int is_copy;
    _Alignas(16) char argument[];
} Work;

// Neither a stream nor its thread is ever freed.
typedef struct Stream {
    struct Stream *next;
    Work *first, *last;
    uint64_t queued, wanted, done;
    pthread_cond_t changed;
    int has_thread;
} Stream;

typedef struct {
    Stream *stream;
    uint64_t after;
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream default_stream, *streams = &default_stream;
static _Atomic int fault, paused, steps, stalled;
static _Atomic uint64_t launches;

// What tests call to see and to break things.
uint64_t simulator_launches(void) { return launches; }
uint64_t simulator_fault(void) { return fault = ILLEGAL_ADDRESS; }
uint64_t simulator_pause(void) { return paused = 1; }
uint64_t simulator_resume(void) { return paused = 0; }
uint64_t simulator_step(void) { return ++steps; }
uint64_t simulator_stalled(void) { return stalled; }

static Stream *resolve(void *stream) { return (uint64_t)stream <= 2 ? &default_stream : stream; }

static int takes_a_step(void) {
    int left = steps;
    return left > 0 && atomic_compare_exchange_strong(&steps, &left, left - 1);
}

static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first) pthread_cond_wait(&stream->changed, &lock);
        struct timespec late;
        clock_gettime(CLOCK_REALTIME, &late);
        late.tv_nsec += 2000000, late.tv_sec += late.tv_nsec / 1000000000, late.tv_nsec %= 1000000000;
        while (stream->wanted <= stream->done)
            if (pthread_cond_timedwait(&stream->changed, &lock, &late)) stream->wanted = stream->queued;
        Work *work = stream->first;
        pthread_mutex_unlock(&lock);
        for (; paused && work->is_copy && !takes_a_step(); usleep(1000)) stalled = 1;
        if (!fault) work->run(work->argument);
        pthread_mutex_lock(&lock);
        stream->first = work->next;
        free(work);
        stream->done++;
        pthread_cond_broadcast(&stream->changed);
    }
    return NULL;
}

static int append(void *handle, int is_copy, void (*run)(void *), const void *argument, size_t size) {
    Stream *stream = resolve(handle);
    Work *work = calloc(1, sizeof *work + size);
    work->run = run, work->is_copy = is_copy;
    memcpy(work->argument, argument, size);
    pthread_mutex_lock(&lock);
    pthread_t thread;
    if (!stream->has_thread) REQUIRE(!pthread_create(&thread, NULL, serve, stream));
    stream->has_thread = 1;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    pthread_cond_broadcast(&stream->changed);
    pthread_mutex_unlock(&lock);
    return fault;
}

int enqueue(void *stream, void (*run)(void *), const void *argument, size_t size) {
    NEED_CONTEXT();
    return append(stream, 1, run, argument, size);
}

void seize_streams(void) { pthread_mutex_lock(&lock); }

void run_seized_copies(void) {
    for (Stream *stream = streams; stream; stream = stream->next)
        for (Work *work = stream->first; work; work = work->next)
            if (work->is_copy) work->run(work->argument);
}

// Whether the event is yet to happen, in which case its stream now gets on with it. Needs the lock.
static int hurry(Event *event) {
    Stream *stream = event->stream;
    if (stream->wanted < event->after) stream->wanted = event->after, pthread_cond_broadcast(&stream->changed);
    return stream->done < event->after;
}

static Event now(void *stream) {
    pthread_mutex_lock(&lock);
    Event event = {resolve(stream), resolve(stream)->queued};
    pthread_mutex_unlock(&lock);
    return event;
}

static void await(void *argument) {
    Event *event = argument;
    pthread_mutex_lock(&lock);
    while (hurry(event)) pthread_cond_wait(&event->stream->changed, &lock);
    pthread_mutex_unlock(&lock);
}

int cuEventQuery(Event *event) {
    pthread_mutex_lock(&lock);
    int pending = hurry(event);
    pthread_mutex_unlock(&lock);
    return fault ?: pending ? NOT_READY : 0;
}

int cuEventCreate(Event **event) {
    NEED_CONTEXT();
    return *event = malloc(sizeof **event), **event = (Event){&default_stream, 0}, 0;
}

int cuEventRecord(Event *event, void *stream) { return *event = now(stream), 0; }
int cuEventDestroy_v2(Event *event) { return event->stream = NULL, free(event), 0; }
int cuStreamDestroy_v2(void) { return 0; }

int cuStreamWaitEvent(void *stream, Event *event) {
    NEED_CONTEXT();
    return append(stream, 0, await, event, sizeof *event);
}

int cuStreamCreate(Stream **stream) {
    NEED_CONTEXT();
    *stream = calloc(1, sizeof **stream);
    pthread_mutex_lock(&lock);
    (*stream)->next = streams;
    streams = *stream;
    pthread_mutex_unlock(&lock);
    return 0;
}

int cuStreamCreateWithPriority(Stream **stream) { return cuStreamCreate(stream); }

int cuStreamQuery(void *stream) {
    NEED_CONTEXT();
    Event end = now(stream);
    return cuEventQuery(&end);
}

int cuStreamSynchronize(void *stream) {
    Event end = now(stream);
    return await(&end), fault;
}

int cuCtxSynchronize(void) {
    pthread_mutex_lock(&lock);
    Stream *stream = streams;
    pthread_mutex_unlock(&lock);
    for (; stream; stream = stream->next) cuStreamSynchronize(stream);
    return fault;
}

typedef struct {
    void *function, *stream, *data;
} Call;

static void call_function(void *argument) {
    Call *call = argument;
    ((void (*)(void *))call->function)(call->data);
}

static void call_back(void *argument) {
    Call *call = argument;
    ((void (*)(void *, int, void *))call->function)(call->stream, 0, call->data);
}

int cuLaunchHostFunc(void *stream, void *function, void *data) {
    NEED_CONTEXT();
    return append(stream, 0, call_function, &(Call){function, stream, data}, sizeof(Call));
}

// UCX calls this from threads that have no context.
int cuStreamAddCallback(void *stream, void *function, void *data) {
    return append(stream, 0, call_back, &(Call){function, stream, data}, sizeof(Call));
}

// Kernels run one at a time, so that the check of each access needs no thread-local storage.
static pthread_mutex_t one_kernel = PTHREAD_MUTEX_INITIALIZER;
// The allocations that it has used: its table, its source and its target, or more for many regions.
static Span used[4];

static __attribute__((noinline)) void *checked(uint64_t address, size_t size) {
    static unsigned turn;
    Span *span = used;
    while (span < used + 4 && address - span->address >= span->len) span++;
    if (span == used + 4) span = &used[turn++ % 4], *span = span_around(address);
    REQUIRE(address - span->address + size <= span->len && !(address & (size - 1)));
    return span->bytes + (address - span->address);
}

typedef struct {
    uint32_t words[4];
} uint4;
static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

#define FUNCTION static inline
#define KERNEL static
#define AT(type, address) (*(type *)checked(address, sizeof(type)))
#include "../../../memory/src/cuda/kernel.cu"

typedef struct {
    Plan plan;
    unsigned grid, block;
} Launch;

static void run_kernel(void *argument) {
    Launch *launch = argument;
    pthread_mutex_lock(&one_kernel);
    memset(used, 0, sizeof used);
    gridDim.x = launch->grid, blockDim.x = launch->block;
    hold_memory();
    for (blockIdx.x = gridDim.x; blockIdx.x--;)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) xferguard_copy(launch->plan);
    release_memory();
    pthread_mutex_unlock(&one_kernel);
}

int cuModuleLoadData(const char **module, const char *image) {
    NEED_CONTEXT();
    return *module = image, strstr(image, ".version") ? 0 : INVALID_PTX;
}

int cuModuleGetFunction(void **function, const char *module, const char *name) {
    NEED_CONTEXT();
    return *function = xferguard_copy, strstr(module, name) ? 0 : NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **arguments, void **extra) {
    REQUIRE(function == xferguard_copy && grid > 0 && block > 0 && block <= 256);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra);
    launches++;
    return enqueue(stream, run_kernel, &(Launch){*(Plan *)arguments[0], grid, block}, sizeof(Launch));
}
