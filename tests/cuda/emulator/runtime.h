/* The machine's state, and how an instruction reaches memory and other threads.
   The structures and the faults are mirrored in program.py, the windows and registers in linker.py. */
#include "numerics.h"

typedef struct Step Step;
typedef struct Thread Thread;

/* Returns the next step, or NULL after recording in `thread` why it cannot go on. */
typedef const Step *Handler(const Step *step, u64 *registers, Thread *thread);

struct Step {
    Handler *handler;
    u32 guard, negated, operands[6];
};

typedef struct {
    u64 address, nbytes, writable;
} Region;

typedef struct {
    const Step *steps;
    const u64 *registers;
    const Region *regions;
    char *statics;
    u64 register_count, region_count, shared_bytes, local_bytes, grid, block, reverse;
    u64 fault_block, fault_thread, fault_step, fault_address;
} Launch;

typedef enum {
    OUT_OF_BOUNDS = 1, READ_ONLY, MISALIGNED, DEADLOCK, DIVERGENT_BARRIER, ABSENT_LANE, TRAP, NO_MEMORY,
    RUNNING, RELEASED, AT_WARP, AT_BLOCK, ASLEEP, EXITED
} State;

struct Thread {
    State state;
    const Step *step;
    Launch *launch;
    u64 *registers;
    char *shared, *local;
    u32 members, offer, source; /* what it brings to a meeting */
    u32 received, votes, voters; /* what it takes away: lane masks from a warp, counts from a block */
};

enum { TID, CTAID, NTID, NCTAID, LANEID, WARPID };
#define R(i) registers[step->operands[i]]
#define LANE ((int)registers[LANEID])

/* Constants, parameters and module tables go by their generic addresses in every instruction. */
#define WINDOW_generic 0
#define WINDOW_global 0
#define WINDOW_const 0
#define WINDOW_param 0
#define WINDOW_shared (2ull << 56)
#define WINDOW_local (3ull << 56)

static inline void *stop(Thread *thread, State state) {
    thread->state = state;
    return NULL;
}

/* The host memory behind an access, or NULL after a fault. */
static __attribute__((noinline, unused)) void *
locate(Thread *thread, u64 window, u64 address, u64 nbytes, bool writing) {
    Launch *launch = thread->launch;
    /* Shared pointers may live in 32-bit registers, whose upper bits here mean nothing. */
    address = window + (window == WINDOW_shared ? (u32)address : address);
    launch->fault_address = address;
    State fault = OUT_OF_BOUNDS;
    for (u64 i = 0; i < launch->region_count; i++) {
        const Region *region = &launch->regions[i];
        if (nbytes > region->nbytes || address - region->address > region->nbytes - nbytes) continue;
        if (address & (nbytes - 1)) return stop(thread, MISALIGNED);
        if (writing && !region->writable) {
            fault = READ_ONLY; /* unless a writable view overlaps this one */
            continue;
        }
        char *bases[] = {NULL, launch->statics, thread->shared, thread->local};
        return (void *)((u64)bases[address >> 56] + (address & low_bits(56)));
    }
    return stop(thread, fault);
}

#define ACCESS(T, count, window, at, writing) \
    T *memory = locate(thread, window, R(at) + R(at + 1), count * sizeof(T), writing); \
    if (!memory) return NULL
#define LOAD(T, count, window) \
    ACCESS(T, count, window, count, false); \
    for (int i = 0; i < count; i++) R(i) = memory[i]
#define STORE(T, count, window) \
    ACCESS(T, count, window, 0, true); \
    for (int i = 0; i < count; i++) memory[i] = R(2 + i)
#define ATOMIC(T, window, at, update) \
    ACCESS(T, 1, window, at, true); \
    T old = *memory; \
    *memory = update
#define UNPACK(T, count) \
    u64 whole = R(count); \
    for (int i = 0; i < count; i++) R(i) = (T)(whole >> 8 * sizeof(T) * i)

/* An instruction that meets other threads runs twice: once to wait, and again when they have all come. */
#define MEET(place, value) \
    thread->offer = value; \
    if (thread->state != RELEASED) return stop(thread, place); \
    thread->state = RUNNING
#define SLEEP() MEET(ASLEEP, 0)
#define MEET_BLOCK(vote) MEET(AT_BLOCK, vote)
#define MEET_WARP(mask, value, source_lane) \
    thread->members = mask; \
    thread->source = source_lane; \
    MEET(AT_WARP, value)

#define VOTE_ballot(votes, voters) (votes)
#define VOTE_any(votes, voters) (votes != 0)
#define VOTE_all(votes, voters) (votes == voters)
#define VOTE_uni(votes, voters) (votes == 0 || votes == voters)

enum { SHUFFLE_up, SHUFFLE_down, SHUFFLE_bfly, SHUFFLE_idx };

/* The lane to read, or -1 if it lies beyond the segment, in which case a lane keeps its own value. */
static inline int shuffle_source(int mode, int lane, int operand, int control) {
    int segment = control >> 8 & 31, first = lane & segment, bound = first | (control & 31 & ~segment);
    if (mode == SHUFFLE_up) return lane - operand >= bound ? lane - operand : -1;
    int source = mode == SHUFFLE_down ? lane + operand
               : mode == SHUFFLE_bfly ? lane ^ operand
                                      : first | (operand & ~segment);
    return source <= bound ? source : -1;
}

#define SHUFFLE(mode, at) \
    int source = shuffle_source(mode, LANE, R(at + 1) & 31, R(at + 2)); \
    MEET_WARP(R(at + 3), R(at), source < 0 ? LANE : source); \
    R(0) = thread->received
