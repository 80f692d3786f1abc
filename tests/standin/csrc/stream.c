#include "stream.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "device.h"
#include "memory.h"

enum { LEGACY_HANDLE = 1, PER_THREAD_HANDLE = 2, BILLION = 1000000000 };

typedef struct Job {
    void (*run)(void *); /* NULL if the job only waits */
    void *argument;
    Mark after;
    int64_t not_before; /* on the monotonic clock, in nanoseconds */
    struct Job *next;
} Job;

struct Stream {
    int device, priority;
    bool blocking, is_legacy, destroyed;
    Job *first, *last;
    uint64_t enqueued;
    uint64_t awaited; /* the host waits for this many jobs */
    _Atomic uint64_t ended;
    pthread_cond_t has_job, is_awaited, job_ended;
    Stream *next;
};

/* One lock guards every stream; no job runs under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream *streams;
static Stream *legacy[MAX_DEVICES];
static _Thread_local Stream *per_thread[MAX_DEVICES];
static _Atomic int64_t delay;

int64_t stream_set_delay(int64_t microseconds) { return atomic_exchange(&delay, microseconds * 1000) / 1000; }
int stream_device(const Stream *stream) { return stream->device; }
bool stream_is_blocking(const Stream *stream) { return stream->blocking; }
bool stream_is_legacy(const Stream *stream) { return stream->is_legacy; }
int stream_priority(const Stream *stream) { return stream->priority; }
bool mark_is_reached(Mark mark) { return !mark.stream || mark.stream->ended >= mark.jobs; }

static Mark end_of(Stream *stream) { return (Mark){stream, stream->enqueued}; }
static bool is_busy(Stream *stream) { return stream->ended < stream->enqueued; }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * BILLION + time.tv_nsec;
}

static void sleep_until_reached(Mark mark) {
    while (!mark_is_reached(mark) && !device_error[mark.stream->device])
        pthread_cond_wait(&mark.stream->job_ended, &lock);
}

static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first)
            pthread_cond_wait(&stream->has_job, &lock);
        Job *job = stream->first;
        sleep_until_reached(job->after);
        struct timespec start = {job->not_before / BILLION, job->not_before % BILLION};
        while (stream->awaited <= stream->ended && now() < job->not_before)
            pthread_cond_timedwait(&stream->is_awaited, &lock, &start);
        if (job->run && !device_error[stream->device]) {
            pthread_mutex_unlock(&lock);
            job->run(job->argument);
            pthread_mutex_lock(&lock);
        }
        stream->first = job->next;
        free(job);
        stream->ended++;
        pthread_cond_broadcast(&stream->job_ended);
    }
    return NULL;
}

static Stream *start_stream(void) {
    Stream *stream = must_allocate(sizeof *stream);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&stream->is_awaited, &monotonic);
    pthread_cond_init(&stream->has_job, NULL);
    pthread_cond_init(&stream->job_ended, NULL);
    stream->next = streams;
    streams = stream;

    /* The thread inherits a mask that leaves Ctrl-C to the program's own threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, stream) != 0) {
        fputs("GPU stand-in: cannot start a stream's thread\n", stderr);
        abort();
    }
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return stream;
}

/* Destroyed streams are used again, which bounds the number of threads. */
static Stream *obtain_stream(int device, bool blocking, int priority) {
    Stream *stream = streams;
    while (stream && (!stream->destroyed || is_busy(stream)))
        stream = stream->next;
    if (!stream)
        stream = start_stream();
    stream->device = device;
    stream->blocking = blocking;
    stream->priority = priority;
    stream->destroyed = false;
    return stream;
}

Stream *stream_create(int device, bool blocking, int priority) {
    pthread_mutex_lock(&lock);
    Stream *stream = obtain_stream(device, blocking, priority);
    pthread_mutex_unlock(&lock);
    return stream;
}

void stream_destroy(Stream *stream) {
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    pthread_mutex_unlock(&lock);
}

Stream *stream_find(intptr_t handle, int device) {
    pthread_mutex_lock(&lock);
    Stream *stream = streams;
    if (handle == 0 || handle == LEGACY_HANDLE || handle == PER_THREAD_HANDLE) {
        Stream **slot = handle == PER_THREAD_HANDLE ? &per_thread[device] : &legacy[device];
        if (!*slot) {
            *slot = obtain_stream(device, true, 0);
            (*slot)->is_legacy = handle != PER_THREAD_HANDLE;
        }
        stream = *slot;
    } else {
        while (stream && ((intptr_t)stream != handle || stream->destroyed))
            stream = stream->next;
    }
    pthread_mutex_unlock(&lock);
    return stream;
}

static void append(Stream *stream, Job contents) {
    Job *job = must_allocate(sizeof *job);
    *job = contents;
    if (stream->first)
        stream->last->next = job;
    else
        stream->first = job;
    stream->last = job;
    stream->enqueued++;
}

/* Waking the thread after unlocking saves it from running straight into the lock. */
static Mark unlock_and_wake(Stream *stream) {
    Mark end = end_of(stream);
    pthread_mutex_unlock(&lock);
    if (!mark_is_reached(end))
        pthread_cond_signal(&stream->has_job);
    return end;
}

static bool take_turns(Stream *a, Stream *b) {
    return a != b && a->device == b->device && a->blocking && b->blocking && (a->is_legacy || b->is_legacy);
}

static void add_implicit_waits(Stream *stream) {
    for (Stream *other = streams; other; other = other->next)
        if (take_turns(stream, other) && is_busy(other))
            append(stream, (Job){.after = end_of(other)});
}

/* With equal delays, jobs would run in the order of the calls and hide a missing wait between two
 * streams. So a job starts halfway to the earliest start pending on any other stream. */
static int64_t choose_start(Stream *stream) {
    int64_t time = now(), start = time + delay;
    for (Stream *other = streams; other; other = other->next) {
        Job *job = other == stream ? NULL : other->first;
        while (job && job->not_before <= time)
            job = job->next;
        if (job && (time + job->not_before) / 2 < start)
            start = (time + job->not_before) / 2;
    }
    return start;
}

Mark stream_enqueue(Stream *stream, void (*run)(void *), void *argument, Pace pace) {
    pthread_mutex_lock(&lock);
    add_implicit_waits(stream);
    int64_t start = pace == DELAYED && delay ? choose_start(stream) : 0;
    append(stream, (Job){.run = run, .argument = argument, .not_before = start});
    return unlock_and_wake(stream);
}

Mark stream_record(Stream *stream) {
    pthread_mutex_lock(&lock);
    add_implicit_waits(stream);
    return unlock_and_wake(stream);
}

void stream_follow(Stream *stream, Mark mark) {
    if (mark.stream == stream || mark_is_reached(mark))
        return;
    pthread_mutex_lock(&lock);
    append(stream, (Job){.after = mark});
    unlock_and_wake(stream);
}

bool stream_is_idle(Stream *stream) {
    pthread_mutex_lock(&lock);
    bool idle = !is_busy(stream);
    if (stream->is_legacy)
        for (Stream *other = streams; other; other = other->next)
            idle &= !(take_turns(stream, other) && is_busy(other));
    pthread_mutex_unlock(&lock);
    return idle;
}

/* Drops the delays of the jobs up to `mark`, and of the jobs that those wait for. */
static void hurry(Mark mark) {
    Stream *stream = mark.stream;
    if (mark_is_reached(mark) || stream->awaited >= mark.jobs)
        return;
    stream->awaited = mark.jobs;
    pthread_cond_signal(&stream->is_awaited);
    Job *job = stream->first;
    for (uint64_t index = stream->ended; index < mark.jobs; index++, job = job->next)
        hurry(job->after);
}

void device_fail(int device, int status) {
    pthread_mutex_lock(&lock);
    device_error[device] = status;
    for (Stream *stream = streams; stream; stream = stream->next)
        pthread_cond_broadcast(&stream->job_ended);
    pthread_mutex_unlock(&lock);
}

void mark_wait(Mark mark) {
    pthread_mutex_lock(&lock);
    hurry(mark);
    sleep_until_reached(mark);
    pthread_mutex_unlock(&lock);
}

void device_wait(int device) {
    pthread_mutex_lock(&lock);
    for (Stream *stream = streams; stream; stream = stream->next) {
        if (stream->device == device) {
            hurry(end_of(stream));
            sleep_until_reached(end_of(stream));
        }
    }
    pthread_mutex_unlock(&lock);
}
