/* A queue of bytes in shared memory, from one writer to one reader.
 *
 * It is a ring with two counters that only grow: `written` by the writer, and `read` by the reader. The
 * bytes between them belong to the reader, and the rest of the ring to the writer. Each side moves its
 * counter with a release store once it is done with those bytes, and reads the other's with an acquire load.
 * tests/models/queues.pml checks this, and the transport's protocol above it. */
#ifndef SHM_QUEUE_H
#define SHM_QUEUE_H

#include <stdatomic.h>

#include "shm/copy_for_reader.h"

typedef struct {
    _Alignas(LINE_PAIR) _Atomic uint64_t written;
    _Alignas(LINE_PAIR) _Atomic uint64_t read;
} QueueCounters;

/* One side's private view. */
typedef struct {
    QueueCounters *counters;
    char *ring;
    size_t capacity; /* a power of two */
    uint64_t mine;   /* this side's counter, which the writer publishes later */
    uint64_t theirs; /* the other side's, when last seen */
} Queue;

static inline char *queue_address(const Queue *queue, size_t offset) {
    return queue->ring + ((queue->mine + offset) & (queue->capacity - 1));
}

/* How many of the `nbytes` from `offset` on come before the ring wraps. */
static inline size_t queue_unbroken(const Queue *queue, size_t offset, size_t nbytes) {
    return least(nbytes, (size_t)(queue->ring + queue->capacity - queue_address(queue, offset)));
}

/* The writer's side. */

static inline bool queue_has_room(Queue *queue, size_t nbytes) {
    if (queue->mine + nbytes - queue->theirs > queue->capacity)
        queue->theirs = atomic_load_explicit(&queue->counters->read, memory_order_acquire);
    return queue->mine + nbytes - queue->theirs <= queue->capacity;
}

static inline void queue_put(Queue *queue, const void *from, size_t nbytes) {
    size_t first = queue_unbroken(queue, 0, nbytes);
    copy_for_reader(queue_address(queue, 0), from, first);
    if (first < nbytes)
        copy_for_reader(queue->ring, (const char *)from + first, nbytes - first);
    queue->mine += nbytes;
}

static inline void queue_publish(Queue *queue) {
    atomic_store_explicit(&queue->counters->written, queue->mine, memory_order_release);
}

/* A record is what the reader takes in one go. It ends at a cache line, which the next one does not share. */
static inline size_t record_bytes(size_t nbytes) { return round_up(nbytes, CACHE_LINE); }

static inline void queue_end_record(Queue *queue) {
    queue->mine = record_bytes(queue->mine);
    queue_publish(queue);
}

/* The reader's side. */

static inline bool queue_holds(Queue *queue, size_t nbytes) {
    if (queue->theirs - queue->mine < nbytes)
        queue->theirs = atomic_load_explicit(&queue->counters->written, memory_order_acquire);
    return queue->theirs - queue->mine >= nbytes;
}

static inline void queue_peek(const Queue *queue, size_t offset, void *to, size_t nbytes) {
    size_t first = queue_unbroken(queue, offset, nbytes);
    copy(to, queue_address(queue, offset), first);
    if (first < nbytes)
        copy((char *)to + first, queue->ring, nbytes - first);
}

static inline void queue_drop_record(Queue *queue, size_t nbytes) {
    queue->mine += record_bytes(nbytes);
    atomic_store_explicit(&queue->counters->read, queue->mine, memory_order_release);
}

#endif
