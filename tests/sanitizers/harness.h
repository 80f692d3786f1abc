/* What the ThreadSanitizer harnesses share. Ranks are threads. A harness takes an optional seed as its
 * argument, and exits 1 on a wrong value. */
#ifndef SANITIZERS_HARNESS_H
#define SANITIZERS_HARNESS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MOST_RANKS = 4 };

static unsigned seed = 1;

#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

static void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: with seed %u, expected %s\n", file, line, seed, condition);
    _exit(1);
}

static size_t below(unsigned *state, size_t limit) { return (size_t)rand_r(state) % limit; }

/* Counts how often a path is taken. It is relaxed, so it orders nothing and hides no race. */
static void count(atomic_int *tally, bool is_taken) {
    atomic_fetch_add_explicit(tally, is_taken, memory_order_relaxed);
}

static void run_ranks(int size, void *(*run_rank)(void *), void *ranks, size_t rank_bytes) {
    pthread_t threads[MOST_RANKS];
    for (int rank = 0; rank < size; rank++)
        EXPECT(!pthread_create(&threads[rank], NULL, run_rank, (char *)ranks + (size_t)rank * rank_bytes));
    for (int rank = 0; rank < size; rank++)
        pthread_join(threads[rank], NULL);
}

static atomic_int pulls, refusals;
static _Thread_local bool is_refused;           /* the system refuses this thread's pulls */
static _Thread_local void (*before_pull)(void); /* or NULL */

void __tsan_read_range(void *address, unsigned long nbytes);
void __tsan_write_range(void *address, unsigned long nbytes);

/* Stands in for the C library's function, and shows ThreadSanitizer what the kernel reads and writes. */
ssize_t process_vm_readv(pid_t process, const struct iovec *here, unsigned long n_here, const struct iovec *there,
                         unsigned long n_there, unsigned long flags) {
    count(&refusals, is_refused);
    if (is_refused)
        return -1;
    if (before_pull)
        before_pull();
    __tsan_read_range(there->iov_base, there->iov_len);
    __tsan_write_range(here->iov_base, here->iov_len);
    ssize_t moved = syscall(SYS_process_vm_readv, process, here, n_here, there, n_there, flags);
    count(&pulls, moved > 0);
    return moved;
}

#endif
