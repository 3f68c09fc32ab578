// The simulated GPU's memory.
//
// Every process that maps an allocation holds a shared lock on its file, so the allocation counts
// as used until the last of them has let go or died.

#include "simulator.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef enum { UNUSED, DEVICE, STREAM_ORDERED, VIRTUAL, IMPORTED, HOST, REGISTERED } Kind;

typedef struct {
    int pid, serial;
    char unused[56];
} Handle;

typedef struct {
    Kind kind;
    uint64_t address;
    size_t len;
    char *bytes;
    int opens;
    Handle handle;
} Range;

enum { MAX_RANGES = 1024 };
static Range ranges[MAX_RANGES];
static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
static _Atomic int serial;

void hold_memory(void) { pthread_rwlock_rdlock(&table); }
void release_memory(void) { pthread_rwlock_unlock(&table); }

static int holds(const Range *range, uint64_t address) {
    return range->kind && address - range->address < range->len;
}

static Range *find(uint64_t address) {
    static __thread Range *recent[4] = {ranges, ranges, ranges, ranges};
    static __thread unsigned turn;
    for (int i = 0; i < 4; i++)
        if (holds(recent[i], address)) return recent[i];
    for (int i = 0; i < MAX_RANGES; i++)
        if (holds(&ranges[i], address)) return recent[turn++ % 4] = &ranges[i];
    return NULL;
}

static Range look_up(uint64_t address) {
    hold_memory();
    Range *found = find(address), copy = found ? *found : (Range){0};
    release_memory();
    return copy;
}

char *translate(uint64_t address, size_t len) {
    Range *range = find(address);
    if (!range) return NULL;
    REQUIRE(address - range->address + len <= range->len);
    return range->bytes + (address - range->address);
}

Span span_around(uint64_t address) {
    Range *range = find(address);
    REQUIRE(range);
    return (Span){range->address, range->len, range->bytes};
}

static void add(Range range) {
    pthread_rwlock_wrlock(&table);
    int i = 0;
    while (i < MAX_RANGES && ranges[i].kind) i++;
    REQUIRE(i < MAX_RANGES);
    ranges[i] = range;
    pthread_rwlock_unlock(&table);
}

static const char *path(Handle handle, const char *suffix) {
    static __thread char paths[2][4096];
    char *text = paths[*suffix != 0];
    snprintf(text, sizeof paths[0], "%s/%d-%d%s", getenv("SIMULATOR_FOLDER"), handle.pid, handle.serial, suffix);
    return text;
}

// Device addresses that are free again. CUDA may give one to the next allocation, and the kernel
// sees no munmap in between, so here neither is left to chance. An allocation takes only another's
// address, since a mapping of the same size may be closed at any moment.
static Range vacant[MAX_RANGES];
static int vacancies;

static void *reserve(Kind kind, size_t len) {
    void *address = NULL;
    pthread_rwlock_wrlock(&table);
    for (int i = vacancies - 1; i >= 0 && !address; i--) {
        if (vacant[i].len != len || (vacant[i].kind == IMPORTED) != (kind == IMPORTED)) continue;
        address = (void *)vacant[i].address;
        vacant[i] = vacant[--vacancies];
    }
    pthread_rwlock_unlock(&table);
    return address ?: mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void vacate(Range range) {
    pthread_rwlock_wrlock(&table);
    if (vacancies < MAX_RANGES) vacant[vacancies++] = range;
    pthread_rwlock_unlock(&table);
}

static Range map(Kind kind, Handle handle, int file) {
    struct stat status;
    REQUIRE(!flock(file, LOCK_SH) && !fstat(file, &status));
    size_t len = status.st_size;
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    void *address = reserve(kind, len);
    REQUIRE(bytes != MAP_FAILED && address != MAP_FAILED);
    // The mapping keeps the lock.
    close(file);
    Range range = {kind, (uint64_t)address, len, bytes, 1, handle};
    add(range);
    return range;
}

static int allocate(Kind kind, uint64_t *address, size_t len) {
    NEED_CONTEXT();
    if (len == 0 || len > TOTAL_BYTES) return len ? OUT_OF_MEMORY : INVALID_VALUE;
    Handle handle = {getpid(), ++serial, {0}};
    int file = open(path(handle, ""), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    REQUIRE(file >= 0 && !ftruncate(file, len));
    Range range = map(kind, handle, file);
    memset(range.bytes, 0xa5, len < 4096 ? len : 4096);
    return *address = range.address, 0;
}

static int release(Kind kind, uint64_t address) {
    NEED_CONTEXT();
    if (!getenv("SIMULATOR_NO_WAIT")) cuCtxSynchronize();
    pthread_rwlock_wrlock(&table);
    Range *range = find(address);
    REQUIRE(range && range->address == address && range->kind == kind);
    Range gone = *range;
    int last = --range->opens == 0;
    if (last) range->kind = UNUSED;
    pthread_rwlock_unlock(&table);
    if (!last || kind == REGISTERED) return 0;

    munmap(gone.bytes, gone.len);
    if (kind == HOST) return 0;
    if (kind != IMPORTED) rename(path(gone.handle, ""), path(gone.handle, "-freed"));
    if (kind == DEVICE && getenv("SIMULATOR_STRICT_FREE")) {
        int file = open(path(gone.handle, "-freed"), O_RDONLY | O_CLOEXEC);
        int nobody_maps_it = !flock(file, LOCK_EX | LOCK_NB);
        REQUIRE(nobody_maps_it && !close(file));
    }
    return vacate(gone), 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t len) { return allocate(DEVICE, address, len); }
int cuMemAllocAsync(uint64_t *address, size_t len) { return allocate(STREAM_ORDERED, address, len); }
int cuMemFreeHost(void *start) { return release(HOST, (uint64_t)start); }
int cuIpcCloseMemHandle(uint64_t address) { return release(IMPORTED, address); }

static _Atomic int frees;

// What tests call to see how many calls that free device memory are under way.
uint64_t simulator_frees(void) { return frees; }

static int counted_release(Kind kind, uint64_t address) {
    frees++;
    int status = release(kind, address);
    frees--;
    return status;
}

int cuMemFree_v2(uint64_t address) { return counted_release(DEVICE, address); }
int cuMemFreeAsync(uint64_t address) { return counted_release(STREAM_ORDERED, address); }

// Virtual memory management. A reservation is one range, and each granule of it an allocation.
enum { GRANULE = 2 << 20 };

int cuMemGetAllocationGranularity(size_t *len) { return *len = GRANULE, 0; }
int cuMemCreate(uint64_t *handle, size_t len) { return *handle = ++serial, len == GRANULE ? 0 : NOT_SUPPORTED; }
int cuMemRelease(void) { return 0; }
int cuMemAddressFree(uint64_t address) { return release(VIRTUAL, address); }

static int protect(uint64_t address, size_t len, int access) {
    Range range = look_up(address);
    if (range.kind != VIRTUAL || (address - range.address) % GRANULE || len % GRANULE) return INVALID_VALUE;
    return mprotect(range.bytes + (address - range.address), len, access);
}

int cuMemAddressReserve(uint64_t *address, size_t len) {
    return allocate(VIRTUAL, address, len) ?: protect(*address, len, PROT_NONE);
}

int cuMemMap(uint64_t address, size_t len) { return protect(address, len, PROT_NONE); }
int cuMemUnmap(uint64_t address, size_t len) { return protect(address, len, PROT_NONE); }
int cuMemSetAccess(uint64_t address, size_t len) { return protect(address, len, PROT_READ | PROT_WRITE); }

int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    return *handle = address, look_up(address).kind == VIRTUAL ? 0 : INVALID_VALUE;
}

int cuMemGetAllocationPropertiesFromHandle(int properties[8]) {
    enum { PINNED = 1, NO_HANDLES = 0, ON_DEVICE = 1 };
    return memcpy(properties, (int[8]){PINNED, NO_HANDLES, ON_DEVICE}, sizeof(int[8])), 0;
}

__attribute__((destructor)) static void tear_down(void) { REQUIRE(frees == 0); }

int cuMemHostAlloc(void **start, size_t len) {
    NEED_CONTEXT();
    *start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return add((Range){.kind = HOST, (uint64_t)*start, len, *start, .opens = 1}), 0;
}

int cuMemHostRegister_v2(void *start, size_t len) {
    NEED_CONTEXT();
    if (look_up((uint64_t)start).kind || look_up((uint64_t)start + len - 1).kind) return ALREADY_REGISTERED;
    return add((Range){.kind = REGISTERED, (uint64_t)start, len, start, .opens = 1}), 0;
}

int cuMemHostUnregister(void *start) {
    NEED_CONTEXT();
    unsigned char resident;
    int still_mapped = !mincore((void *)((uint64_t)start & -(uint64_t)getpagesize()), 1, &resident);
    REQUIRE(still_mapped);
    return release(REGISTERED, (uint64_t)start);
}

int cuMemHostGetDevicePointer_v2(uint64_t *address, void *start) {
    NEED_CONTEXT();
    return *address = (uint64_t)start, look_up(*address).kind >= HOST ? 0 : INVALID_VALUE;
}

// UCX's CUDA module counts on more than cuda.h promises, and real drivers are tested with it.
static int is_ucx(void *caller) {
    Dl_info found;
    return dladdr(caller, &found) && strstr(found.dli_fname, "libuct_cuda");
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *len, uint64_t address) {
    NEED_CONTEXT();
    Range range = look_up(address);
    if (range.kind != DEVICE && !is_ucx(__builtin_return_address(0))) return NOT_FOUND;
    if (range.kind == VIRTUAL) range.address = address - (address - range.address) % GRANULE, range.len = GRANULE;
    if (base) *base = range.address;
    if (len) *len = range.len;
    return range.kind ? 0 : NOT_FOUND;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    NEED_CONTEXT();
    *free_bytes = *total = TOTAL_BYTES;
    DIR *folder = opendir(getenv("SIMULATOR_FOLDER"));
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        int file = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) && !fstat(file, &status)) *free_bytes -= status.st_size;
        if (file >= 0) close(file);
    }
    return closedir(folder);
}

int cuIpcGetMemHandle(Handle *handle, uint64_t address) {
    NEED_CONTEXT();
    Range range = look_up(address);
    if (range.address != address && !is_ucx(__builtin_return_address(0))) return INVALID_VALUE;
    return *handle = range.handle, range.kind == DEVICE ? 0 : INVALID_VALUE;
}

static _Atomic int refuses_ipc;

// What tests call so that no more handles open.
uint64_t simulator_refuse_ipc(void) { return refuses_ipc = 1; }

int cuIpcOpenMemHandle_v2(uint64_t *address, Handle handle, unsigned flags) {
    NEED_CONTEXT();
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (flags != 1 || refuses_ipc || getenv("SIMULATOR_NO_IPC")) return INVALID_VALUE;
    *address = 0;
    pthread_rwlock_wrlock(&table);
    for (Range *range = ranges; range < ranges + MAX_RANGES; range++)
        if (range->kind == IMPORTED && !memcmp(&range->handle, &handle, sizeof handle))
            range->opens++, *address = range->address;
    pthread_rwlock_unlock(&table);
    if (*address) return 0;

    int file = kill(handle.pid, 0) ? -1 : open(path(handle, ""), O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_VALUE;
    return *address = map(IMPORTED, handle, file).address, 0;
}

static void describe(Range range, int attribute, void *value) {
    enum { CONTEXT_OF = 1, TYPE = 2, BUFFER_ID = 7, IPC_CAPABLE = 10, START = 11, SIZE = 12, HANDLE_TYPES = 14, POOL = 17 };
    switch (attribute) {
    case CONTEXT_OF: *(void **)value = range.kind && range.kind != STREAM_ORDERED && range.kind != VIRTUAL ? CONTEXT : NULL; break;
    case TYPE: *(int *)value = !range.kind ? 0 : range.kind >= HOST ? 1 : 2; break;
    case BUFFER_ID: *(uint64_t *)value = range.handle.serial; break;
    case IPC_CAPABLE: *(int *)value = range.kind == DEVICE; break;
    case START: *(uint64_t *)value = range.address; break;
    case SIZE: *(uint64_t *)value = range.len; break;
    case HANDLE_TYPES:
    case POOL: *(uint64_t *)value = 0; break;
    default: *(int *)value = 0;
    }
}

int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
    Range range = look_up(address);
    return range.kind ? describe(range, attribute, value), 0 : INVALID_VALUE;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, uint64_t address) {
    for (unsigned i = 0; i < count; i++) describe(look_up(address), attributes[i], values[i]);
    return 0;
}

int cuPointerSetAttribute(void) { return 0; }

typedef struct {
    uint64_t target, source;
    size_t len;
    int byte;
} Move;

static _Atomic uint64_t bytes_over_bus;

// What tests call to see how much cuMemcpy has moved between the host and the device.
uint64_t simulator_bytes_over_bus(void) { return bytes_over_bus; }

static int on_device(uint64_t address) {
    Kind kind = look_up(address).kind;
    return kind && kind < HOST;
}

static void move(void *argument) {
    Move *job = argument;
    if (job->source && on_device(job->source) != on_device(job->target)) bytes_over_bus += job->len;
    hold_memory();
    char *target = translate(job->target, job->len) ?: (char *)job->target;
    char *source = translate(job->source, job->len) ?: (char *)job->source;
    if (source) memcpy(target, source, job->len);
    else if (job->byte || madvise(target, job->len & -(size_t)getpagesize(), MADV_REMOVE) || job->len % getpagesize())
        memset(target, job->byte, job->len);
    release_memory();
}

int cuMemcpyAsync(uint64_t target, uint64_t source, size_t len, void *stream) {
    return enqueue(stream, move, &(Move){target, source, len, 0}, sizeof(Move));
}

int cuMemcpyBatchAsync_v2(uint64_t *targets, uint64_t *sources, size_t *lens, size_t count, void *attributes,
                          size_t *first_copies, size_t attribute_count, void *stream) {
    REQUIRE(attributes && first_copies && attribute_count > 0);
    int status = 0;
    for (size_t i = 0; i < count && !status; i++) status = cuMemcpyAsync(targets[i], sources[i], lens[i], stream);
    return status;
}

int cuMemsetD8Async(uint64_t target, unsigned char byte, size_t len, void *stream) {
    return enqueue(stream, move, &(Move){target, 0, len, byte}, sizeof(Move));
}

#define LIKE_MEMCPY(name) \
    int name(uint64_t target, uint64_t source, size_t len, void *stream) { return cuMemcpyAsync(target, source, len, stream); }
LIKE_MEMCPY(cuMemcpyHtoDAsync_v2)
LIKE_MEMCPY(cuMemcpyDtoHAsync_v2)
LIKE_MEMCPY(cuMemcpyDtoDAsync_v2)

int cuMemcpyHtoD_v2(uint64_t target, uint64_t source, size_t len) {
    return cuMemcpyAsync(target, source, len, NULL) ?: cuStreamSynchronize(NULL);
}

int cuMemcpyDtoH_v2(uint64_t target, uint64_t source, size_t len) { return cuMemcpyHtoD_v2(target, source, len); }
