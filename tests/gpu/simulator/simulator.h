// A stand-in for libcuda.so.1, for testing on a machine with no GPU. It says nothing about speed,
// nor about what NVIDIA's driver really does.
//
// It is strict where a mistake would otherwise go unseen. The host cannot touch device memory.
// A call without a current context fails, as does one that cuda.h does not promise to take. Work
// starts only after a query has found it unfinished, or 2 ms late. An access that is misaligned or
// outside an allocation aborts. Freeing unmaps nothing, and the next allocation of that size gets
// the same address.
//
// Where a driver has a choice, the environment makes it:
//   SIMULATOR_NO_WAIT      freeing and unmapping wait for no stream, where otherwise they wait for all
//   SIMULATOR_STRICT_FREE  freeing memory that another process has mapped aborts
//   SIMULATOR_NO_IPC       no handle opens
//
// Allocations are files in $SIMULATOR_FOLDER, which is how processes share one "GPU".

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
    NOT_SUPPORTED = 801,
};

#define TOTAL_BYTES ((size_t)8 << 30)
#define CONTEXT ((void *)0xc0)
#define NEED_CONTEXT() \
    if (!has_context()) return INVALID_CONTEXT
#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "simulated GPU: %s: not %s\n", __func__, #condition), abort()

int has_context(void);

// Where the host finds `len` bytes that the GPU addresses as `address`, or null.
char *translate(uint64_t address, size_t len);
typedef struct {
    uint64_t address, len;
    char *bytes;
} Span;
// The same for the whole allocation around `address`, which must exist.
Span span_around(uint64_t address);
// Keeps every allocation in place between the two calls.
void hold_memory(void);
void release_memory(void);

// Runs the copy `work` on a copy of `argument`, after all that is already on `stream`.
int enqueue(void *stream, void (*work)(void *), const void *argument, size_t size);
int cuStreamSynchronize(void *stream);
int cuCtxSynchronize(void);

// Holds every stream, which must be paused, where it is. Then runs their copies on this thread.
void seize_streams(void);
void run_seized_copies(void);
