// The simulated GPU's identity and context.

#include "simulator.h"

static __thread void *stack[32];
static __thread int depth, capture_mode;

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int has_context(void) { return depth > 0; }

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : setting("SIMULATOR_INIT", SUCCESS); }
int cuDriverGetVersion(int *version) { return *version = setting("SIMULATOR_VERSION", 12090), 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = 0, ordinal ? INVALID_DEVICE : 0; }
int cuDeviceGetName(char *name, int len) { return snprintf(name, len, "Simulated GPU"), 0; }
int cuDeviceGetUuid(char *uuid) { return memset(uuid, 7, 16), 0; }
int cuDeviceGetUuid_v2(char *uuid) { return cuDeviceGetUuid(uuid); }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = TOTAL_BYTES, 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { UNIFIED_ADDRESSING = 41, COMPUTE_MAJOR = 75, MEMORY_POOLS = 115 };
    *value = attribute == COMPUTE_MAJOR ? 9 : attribute == UNIFIED_ADDRESSING || attribute == MEMORY_POOLS;
    return 0;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
            : status == NO_DEVICE   ? "CUDA_ERROR_NO_DEVICE"
                                    : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuGetErrorString(int status, const char **text) {
    static __thread char number[32];
    snprintf(number, sizeof number, "error %d", status);
    return *text = number, 0;
}

static _Atomic int retained;

int cuDevicePrimaryCtxRetain(void **context) {
    retained++;
    return *context = CONTEXT, 0;
}

int cuDevicePrimaryCtxRelease_v2(void) {
    retained--;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = retained > 0, device ? INVALID_DEVICE : 0;
}

int cuCtxPushCurrent_v2(void *context) {
    REQUIRE(context == CONTEXT && depth < 32);
    return stack[depth++] = context, 0;
}

int cuCtxPopCurrent_v2(void **context) {
    REQUIRE(depth > 0);
    depth--;
    if (context) *context = stack[depth];
    return 0;
}

int cuCtxSetCurrent(void *context) {
    if (depth) depth--;
    return context ? cuCtxPushCurrent_v2(context) : 0;
}

int cuCtxGetCurrent(void **context) { return *context = depth ? CONTEXT : NULL, 0; }
int cuCtxGetDevice(int *device) { return *device = 0, depth ? 0 : INVALID_CONTEXT; }
int cuCtxGetFlags(unsigned *flags) { return *flags = 0, 0; }
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, context || depth ? 0 : INVALID_CONTEXT; }

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    NEED_CONTEXT();
    return *least = 0, *greatest = -5, 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int earlier = capture_mode;
    return capture_mode = *mode, *mode = earlier, 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    (void)name, (void)version, (void)flags;
    if (found) *found = 1;
    return *function = NULL, NOT_FOUND;
}

// UCX's CUDA module links to these, and works without them.
#define ABSENT(name) \
    int name(void) { return NOT_SUPPORTED; }
ABSENT(cuMemAllocManaged)
ABSENT(cuMemExportToShareableHandle)
ABSENT(cuMemImportFromShareableHandle)
ABSENT(cuMemPoolDestroy)
ABSENT(cuMemPoolExportPointer)
ABSENT(cuMemPoolExportToShareableHandle)
ABSENT(cuMemPoolImportFromShareableHandle)
ABSENT(cuMemPoolImportPointer)
ABSENT(cuMemPoolSetAccess)
ABSENT(cuMemRangeGetAttribute)

// The library stands in for libnvidia-ml.so.1 too. With no NVML, UCX finds no NVLink.
const char *nvmlErrorString(void) { return "simulated"; }
