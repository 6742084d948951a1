/* Run a grid. Each thread, then each warp, gets as far ahead of the others as its barriers allow,
   which is the order most likely to expose a barrier that is missing.

   Blocks are resident a few at a time. They start in order and stop at their first barrier, and then the
   last to start runs first, so a block that needs an earlier one's result really has to wait for it. */
#include <stdlib.h>

#include "runtime.h"

#define POISON 0xff
/* No other thread runs meanwhile, so one that goes this far without a meeting is taken to be spinning. */
#define PATIENCE (1 << 28)
#define RESIDENT 4
#define MOST_TURNS 1000 /* that a block may sleep through */

static u64 nth(const Launch *launch, u64 i, u64 count) { return launch->reverse ? count - 1 - i : i; }
static bool has_faulted(const Thread *thread) { return thread->state < RUNNING; }

/* The functions that return a thread return the one at fault, or NULL. */
static Thread *blame(Thread *thread, State fault) {
    thread->state = fault;
    return thread;
}

static void run_thread(Thread *thread) {
    const Step *step = thread->step;
    u64 *registers = thread->registers;
    for (int left = PATIENCE; left; left--) {
        bool skipped = (registers[step->guard] & 1) == step->negated;
        const Step *next = skipped ? step + 1 : step->handler(step, registers, thread);
        if (!next) {
            thread->step = step;
            return;
        }
        step = next;
    }
    thread->step = step;
    thread->state = DEADLOCK;
}

/* Release the lanes that `waiter` names, once all that are alive wait at the same kind of instruction. */
static Thread *meet_warp(Thread *lanes, int count, Thread *waiter) {
    if (!(waiter->members >> (waiter - lanes) & 1)) return blame(waiter, ABSENT_LANE);
    u32 voters = 0, votes = 0;
    for (int i = 0; i < count; i++) {
        Thread *lane = &lanes[i];
        if (!(waiter->members >> i & 1) || lane->state == EXITED) continue;
        if (lane->state != AT_WARP || lane->members != waiter->members) return NULL;
        if (lane->step->handler != waiter->step->handler) return NULL;
        voters |= 1u << i;
        votes |= (lane->offer & 1) << i;
    }
    for (int i = 0; i < count; i++) {
        Thread *lane = &lanes[i];
        if (!(voters >> i & 1)) continue;
        if (!(voters >> lane->source & 1)) return blame(lane, ABSENT_LANE);
        lane->received = lanes[lane->source].offer;
        lane->votes = votes;
        lane->voters = voters;
        lane->state = RELEASED;
    }
    return NULL;
}

static Thread *first_that_is(State state, Thread *threads, u64 count) {
    for (u64 i = 0; i < count; i++)
        if (threads[i].state == state) return &threads[i];
    return NULL;
}

/* Run until every lane has exited, sleeps, or waits for one that does or for the block. */
static Thread *run_warp(const Launch *launch, Thread *lanes, int count) {
    for (bool moved = true; moved;) {
        moved = false;
        for (int i = 0; i < count; i++) {
            Thread *lane = &lanes[nth(launch, i, count)];
            if (lane->state != RUNNING && lane->state != RELEASED) continue;
            run_thread(lane);
            if (has_faulted(lane)) return lane;
            moved = true;
        }
        for (int i = 0; i < count; i++) {
            Thread *culprit = lanes[i].state == AT_WARP ? meet_warp(lanes, count, &lanes[i]) : NULL;
            if (culprit) return culprit;
        }
    }
    Thread *waiter = first_that_is(AT_WARP, lanes, count);
    return waiter && !first_that_is(ASLEEP, lanes, count) ? blame(waiter, DEADLOCK) : NULL;
}

/* Run until the block has ended, has passed `barriers` barriers, or is held up by a thread that sleeps. */
static Thread *run_block(const Launch *launch, Thread *threads, u64 barriers) {
    u64 count = launch->block, warps = (count + 31) / 32;
    for (u64 i = 0; i < count; i++)
        if (threads[i].state == ASLEEP) threads[i].state = RELEASED;
    while (barriers--) {
        for (u64 i = 0; i < warps; i++) {
            u64 first = 32 * nth(launch, i, warps);
            Thread *culprit = run_warp(launch, threads + first, OP_min(32, count - first));
            if (culprit) return culprit;
        }
        if (first_that_is(ASLEEP, threads, count)) return NULL;
        Thread *waiter = threads;
        while (waiter->state == EXITED)
            if (++waiter == threads + count) return NULL;
        /* Stricter than hardware, which excuses threads that have exited: all must reach one barrier. */
        u32 votes = 0;
        for (u64 i = 0; i < count; i++) {
            if (threads[i].step != waiter->step) return blame(waiter, DIVERGENT_BARRIER);
            votes += threads[i].offer;
        }
        for (u64 i = 0; i < count; i++) {
            threads[i].votes = votes;
            threads[i].voters = count;
            threads[i].state = RELEASED;
        }
    }
    return NULL;
}

/* Run `blocks` resident blocks, whose threads lie end to end. */
static Thread *run_resident(const Launch *launch, Thread *threads, u64 blocks) {
    Thread *culprit = NULL, *sleeper = NULL;
    for (u64 b = 0; b < blocks && !culprit; b++) culprit = run_block(launch, threads + b * launch->block, 1);
    for (int turn = 0; turn < MOST_TURNS; turn++) {
        for (u64 b = blocks; b-- && !culprit;) culprit = run_block(launch, threads + b * launch->block, -1);
        sleeper = first_that_is(ASLEEP, threads, blocks * launch->block);
        if (culprit || !sleeper) return culprit;
    }
    return blame(sleeper, DEADLOCK);
}

static void start_thread(Thread *thread, u64 block, u64 index) {
    const Launch *launch = thread->launch;
    u64 *registers = memcpy(thread->registers, launch->registers, launch->register_count * sizeof(u64));
    registers[TID] = index;
    registers[CTAID] = block;
    registers[NTID] = launch->block;
    registers[NCTAID] = launch->grid;
    registers[LANEID] = index % 32;
    registers[WARPID] = index / 32;
    memset(thread->local, POISON, launch->local_bytes);
    thread->step = launch->steps;
    thread->state = RUNNING;
}

/* Returns 0, or a fault whose place is then recorded in `launch`. */
int run_grid(Launch *launch) {
    u64 seats = OP_min(RESIDENT, launch->grid) * launch->block;
    Thread *threads = calloc(seats, sizeof(Thread));
    u64 *registers = malloc(seats * launch->register_count * sizeof(u64));
    u64 local_stride = (launch->local_bytes + 16) & ~15ull, shared_stride = (launch->shared_bytes + 16) & ~15ull;
    char *locals = malloc(seats * local_stride), *shared = malloc(RESIDENT * shared_stride);
    int fault = threads && registers && locals && shared ? 0 : NO_MEMORY;
    for (u64 first = 0; first < launch->grid && !fault; first += RESIDENT) {
        u64 blocks = OP_min(RESIDENT, launch->grid - first);
        memset(shared, POISON, blocks * shared_stride);
        for (u64 t = 0; t < blocks * launch->block; t++) {
            u64 b = t / launch->block;
            threads[t] = (Thread){.launch = launch, .registers = registers + t * launch->register_count,
                                  .shared = shared + b * shared_stride, .local = locals + t * local_stride};
            start_thread(&threads[t], nth(launch, first + b, launch->grid), t % launch->block);
        }
        Thread *culprit = run_resident(launch, threads, blocks);
        if (culprit) {
            fault = culprit->state;
            launch->fault_block = nth(launch, first + (culprit - threads) / launch->block, launch->grid);
            launch->fault_thread = (culprit - threads) % launch->block;
            launch->fault_step = culprit->step - launch->steps;
        }
    }
    free(threads);
    free(registers);
    free(locals);
    free(shared);
    return fault;
}
