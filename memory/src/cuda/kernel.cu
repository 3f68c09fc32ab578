// Copies the bytes of one selection of blocks to another, in one launch.
//
// The bytes are cut into tiles, and each tile belongs to a group of `lanes` neighbouring threads.
// A group works out its addresses from block ids and strides, so the host sends four bytes for a
// block however many runs it has. Threads share nothing and never wait for each other.
//
// This is also C: the tests' simulated driver includes it and runs the threads one by one.
// After a change, run scripts/update-kernel.py.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
#define FUNCTION static __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(256)
#define AT(type, address) (*(type *)(address))
#endif

// `Side` and `Plan` match the structures in plan.rs.
typedef struct {
    u64 regions; // where the regions' addresses are
    u64 ids;     // where the block ids are, or 0 if they count up from `first_id`
    u64 first_id;
    u64 block_stride, part_stride, region_parts;
    u64 first_part, parts;
    u64 offset, run, stride, runs;
    u64 skip; // selected bytes of the first block that come before the copy
    // If not 0, the side is instead a list of `runs` runs: `regions` has their addresses, and this
    // has the position in the copy at which each ends.
    u64 ends;
} Side;

typedef struct {
    Side source, target;
    u64 len, tile;
    u64 lane_bits; // a group has 2 to this power threads
} Plan;

typedef struct {
    u64 address, len;
} Run;

FUNCTION Run search(const Side *side, u64 position) {
    u64 low = 0, high = side->runs - 1;
    while (low < high) {
        const u64 middle = (low + high) / 2;
        if (AT(const u64, side->ends + 8 * middle) > position) high = middle;
        else low = middle + 1;
    }
    const u64 start = low ? AT(const u64, side->ends + 8 * (low - 1)) : 0;

    Run found;
    found.address = AT(const u64, side->regions + 8 * low) + (position - start);
    found.len = AT(const u64, side->ends + 8 * low) - position;
    return found;
}

// The rest of the run that holds byte `position` of the copy.
FUNCTION Run locate(const Side *side, u64 position) {
    if (side->ends) return search(side, position);
    u64 byte = side->skip + position;
    u64 run = byte / side->run;
    u64 part = run / side->runs;
    u64 block = part / side->parts;
    byte -= run * side->run;
    run -= part * side->runs;
    part += side->first_part - block * side->parts;
    u64 region = part / side->region_parts;
    part -= region * side->region_parts;
    u64 id = side->ids ? AT(const u32, side->ids + 4 * block) : side->first_id + block;

    Run found;
    found.address = AT(const u64, side->regions + 8 * region) + id * side->block_stride +
                    part * side->part_stride + side->offset + run * side->stride + byte;
    found.len = side->run - byte;
    return found;
}

// One lane's share of `len` bytes whose two addresses are equally far from a multiple of the
// word's size. Four loads go out before the first store, to hide the memory's latency.
#define DEFINE_MOVE(name, Word)                                                                    \
    FUNCTION void name(u64 to, u64 from, u32 len, u32 lane, u32 lanes) {                           \
        const u32 size = sizeof(Word), step = lanes * size;                                        \
        u32 head = (u32)(0 - to) % size;                                                           \
        if (head > len) head = len;                                                                \
        const u32 tail = len - (len - head) % size;                                                \
        u32 at = head + lane * size;                                                               \
        for (; at + 3 * step < tail; at += 4 * step) {                                             \
            Word a = AT(const Word, from + at);                                                    \
            Word b = AT(const Word, from + at + step);                                             \
            Word c = AT(const Word, from + at + 2 * step);                                         \
            Word d = AT(const Word, from + at + 3 * step);                                         \
            AT(Word, to + at) = a;                                                                 \
            AT(Word, to + at + step) = b;                                                          \
            AT(Word, to + at + 2 * step) = c;                                                      \
            AT(Word, to + at + 3 * step) = d;                                                      \
        }                                                                                          \
        for (; at < tail; at += step) AT(Word, to + at) = AT(const Word, from + at);               \
        for (at = lane; at < head; at += lanes) AT(u8, to + at) = AT(const u8, from + at);         \
        for (at = tail + lane; at < len; at += lanes) AT(u8, to + at) = AT(const u8, from + at);   \
    }

DEFINE_MOVE(move16, uint4)
DEFINE_MOVE(move4, u32)
DEFINE_MOVE(move2, u16)
DEFINE_MOVE(move1, u8)

KERNEL void xferguard_copy(const Plan plan) {
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    const u64 groups = (u64)gridDim.x * blockDim.x >> plan.lane_bits;
    const u32 lanes = 1u << plan.lane_bits, lane = (u32)thread & (lanes - 1);

    for (u64 tile = thread >> plan.lane_bits; tile * plan.tile < plan.len; tile += groups) {
        u64 position = tile * plan.tile;
        const u64 end = plan.len - position < plan.tile ? plan.len : position + plan.tile;
        while (position < end) {
            const Run from = locate(&plan.source, position), to = locate(&plan.target, position);
            u64 len = end - position;
            if (len > from.len) len = from.len;
            if (len > to.len) len = to.len;

            const u64 skew = from.address ^ to.address;
            if (skew % 16 == 0) move16(to.address, from.address, (u32)len, lane, lanes);
            else if (skew % 4 == 0) move4(to.address, from.address, (u32)len, lane, lanes);
            else if (skew % 2 == 0) move2(to.address, from.address, (u32)len, lane, lanes);
            else move1(to.address, from.address, (u32)len, lane, lanes);
            position += len;
        }
    }
}
