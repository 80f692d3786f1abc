/* Streams: queues of jobs, each run in order by a thread that sleeps while its queue is empty. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct Stream Stream;

/* A point in a stream, reached when its first `jobs` jobs have ended. An event holds one.
 * The zero Mark is always reached. */
typedef struct {
    Stream *stream;
    uint64_t jobs;
} Mark;

typedef enum { PROMPT, DELAYED } Pace;

/* Returns the previous delay. */
int64_t stream_set_delay(int64_t microseconds);

/* A blocking stream takes turns with its device's default stream. */
Stream *stream_create(int device, bool blocking, int priority);
/* Queued jobs still run, and marks stay valid. */
void stream_destroy(Stream *stream);
/* The stream behind a CUDA handle, or NULL. Handles 0 to 2 are the default streams of `device`. */
Stream *stream_find(intptr_t handle, int device);
int stream_device(const Stream *stream);
bool stream_is_blocking(const Stream *stream);
bool stream_is_legacy(const Stream *stream);
/* It is only remembered, and changes no order. */
int stream_priority(const Stream *stream);

Mark stream_enqueue(Stream *stream, void (*run)(void *), void *argument, Pace pace);
Mark stream_record(Stream *stream);
/* Jobs enqueued from now on start after `mark`. */
void stream_follow(Stream *stream, Mark mark);
bool stream_is_idle(Stream *stream);
bool mark_is_reached(Mark mark);

/* Gives the GPU a sticky error. Its queued jobs are dropped, so their marks count as reached. */
void device_fail(int device, int status);

/* These block the caller, until the work has ended or its GPU has failed.
 * The work they wait for skips its delay; all other work keeps it. */
void mark_wait(Mark mark);
void device_wait(int device);
