/* Stands in for libcufile and libcudart, so that NIXL's GDS and GDS_MT plugins run on host memory
 * with no GPU. A batch takes some polls, and the later that it was submitted the more. Misuse of
 * a batch aborts. While the file that CUFILE_STALL names exists, a poll gives it one byte and
 * blocks. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { READ = 0, COMPLETE = 0x10, FAILED = 0x40 };

typedef struct { int error, cuda_error; } Status;
typedef struct { int type; union { int fd; void *handle; }; } Descriptor;
typedef struct {
    int mode;
    char *base;
    off_t file_offset, offset;
    size_t size;
    void *file;
    int opcode;
    void *cookie;
} Entry;
typedef struct { void *cookie; int status; size_t result; } Event;
typedef struct { unsigned capacity, count, polls_left; Entry *entries; } Batch;

static const Status SUCCESS;
static unsigned running;

static void require(int condition, const char *misuse) {
    if (!condition) {
        fprintf(stderr, "cuFile: %s\n", misuse);
        abort();
    }
}

/* A handle is its descriptor plus one, since null is no handle. */
static int descriptor(void *file) { return (int)(intptr_t)file - 1; }

int cudaSetDevice(int device) { return 0; }
const char *cudaGetErrorString(int error) { return "simulated"; }
Status cuFileDriverOpen(void) { return SUCCESS; }
Status cuFileDriverClose_v2(void) { return SUCCESS; }
Status cuFileBufRegister(const void *base, size_t size, int flags) { return SUCCESS; }
Status cuFileBufDeregister(const void *base) { return SUCCESS; }
void cuFileHandleDeregister(void *file) {}

Status cuFileHandleRegister(void **file, Descriptor *described) {
    *file = (void *)(intptr_t)(described->fd + 1);
    return SUCCESS;
}

ssize_t cuFileRead(void *file, char *base, size_t size, off_t file_offset, off_t offset) {
    return pread(descriptor(file), base + offset, size, file_offset);
}

ssize_t cuFileWrite(void *file, char *base, size_t size, off_t file_offset, off_t offset) {
    return pwrite(descriptor(file), base + offset, size, file_offset);
}

Status cuFileBatchIOSetUp(Batch **batch, unsigned capacity) {
    *batch = calloc(1, sizeof(Batch));
    (*batch)->capacity = capacity;
    return SUCCESS;
}

Status cuFileBatchIOSubmit(Batch *batch, unsigned count, Entry *entries, unsigned flags) {
    require(batch->count == 0, "a batch was submitted while it ran");
    require(count <= batch->capacity, "a batch was overfilled");
    running++;
    *batch = (Batch){batch->capacity, count, 8 * running, entries};
    return SUCCESS;
}

Status cuFileBatchIOGetStatus(Batch *batch, unsigned least, unsigned *count, Event *events,
                              void *timeout) {
    const char *stall = getenv("CUFILE_STALL");
    while (stall && truncate(stall, 1) == 0) usleep(1000);
    require(batch->count > 0, "a batch was polled after it had finished");
    *count = --batch->polls_left > 0 ? 0 : batch->count;
    for (unsigned index = 0; index < *count; index++) {
        Entry *entry = &batch->entries[index];
        ssize_t result = (entry->opcode == READ ? cuFileRead : cuFileWrite)(
            entry->file, entry->base, entry->size, entry->file_offset, entry->offset);
        events[index] = (Event){entry->cookie, result < 0 ? FAILED : COMPLETE, result};
    }
    batch->count -= *count;
    running -= *count > 0;
    return SUCCESS;
}

Status cuFileBatchIOCancel(Batch *batch) {
    running -= batch->count > 0;
    batch->count = 0;
    return SUCCESS;
}

void cuFileBatchIODestroy(Batch *batch) { free(batch); }
