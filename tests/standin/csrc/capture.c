#include "capture.h"

#include <pthread.h>
#include <stdlib.h>

#include "device.h"
#include "memory.h"

/* A stream in a capture: the one that began it, or one that has waited for one of its events. */
typedef struct Member {
    Stream *stream;
    struct Member *origin;
    uint64_t nodes, joined; /* how much it has captured, and how much of that another member waits for */
    struct Member *next;

    /* Only the origin has these. */
    uint64_t id;
    CaptureMode mode;
    pthread_t thread;
    bool invalidated;
} Member;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Member *_Atomic members; /* read without the lock to see that there are none, which is usual */
static uint64_t last_id;
static _Thread_local CaptureMode thread_mode;

CaptureMode capture_exchange_mode(CaptureMode mode) {
    CaptureMode previous = thread_mode;
    thread_mode = mode;
    return previous;
}

static int unlock(int status) {
    pthread_mutex_unlock(&lock);
    return status;
}

static Member *member_for(const Stream *stream) {
    Member *member = members;
    while (member && member->stream != stream)
        member = member->next;
    return member;
}

static Member *origin_of(CapturePoint point) {
    Member *member = point.capture ? member_for(point.stream) : NULL;
    return member && member->origin->id == point.capture ? member->origin : NULL;
}

static Member *add_member(Stream *stream, Member *origin) {
    Member *member = must_allocate(sizeof *member);
    *member = (Member){.stream = stream, .origin = origin ? origin : member, .next = members};
    members = member;
    return member;
}

/* Removing an origin removes its whole capture. */
static void remove_member(Member *gone) {
    Member *kept = NULL;
    for (Member *member = members, *next; member; member = next) {
        next = member->next;
        if (member != gone && member->origin != gone) {
            member->next = kept;
            kept = member;
        } else if (member != gone) {
            free(member);
        }
    }
    members = kept;
    free(gone);
}

static int invalidate(Member *member, int status) {
    member->origin->invalidated = true;
    return status;
}

/* The default stream stands for every blocking stream of its GPU. Returns one that is captured. */
static Member *member_behind(const Stream *stream) {
    Member *member = stream_is_legacy(stream) ? members : NULL;
    while (member && !(stream_is_blocking(member->stream) && stream_device(member->stream) == stream_device(stream)))
        member = member->next;
    return member;
}

static int status_of(const Member *member) {
    return !member ? 0 : member->origin->invalidated ? CAPTURE_INVALIDATED : CAPTURED;
}

static int use(const Stream *stream) {
    Member *behind = member_behind(stream);
    return behind ? invalidate(behind, CAPTURE_IMPLICIT) : status_of(member_for(stream));
}

int capture_begin(Stream *stream, CaptureMode mode) {
    if ((unsigned)mode >= CAPTURE_MODES)
        return INVALID_VALUE;
    if (stream_is_legacy(stream))
        return CAPTURE_UNSUPPORTED;
    pthread_mutex_lock(&lock);
    if (member_for(stream))
        return unlock(ILLEGAL_STATE);
    Member *origin = add_member(stream, NULL);
    origin->id = ++last_id;
    origin->mode = mode;
    origin->thread = pthread_self();
    return unlock(0);
}

int capture_end(Stream *stream) {
    pthread_mutex_lock(&lock);
    Member *origin = member_for(stream);
    if (!origin)
        return unlock(ILLEGAL_STATE);
    if (origin->origin != origin)
        return unlock(invalidate(origin, CAPTURE_UNMATCHED));
    if (origin->mode != RELAXED && !pthread_equal(origin->thread, pthread_self()))
        return unlock(CAPTURE_WRONG_THREAD);
    int status = origin->invalidated ? CAPTURE_INVALIDATED : 0;
    for (Member *member = members; member && !status; member = member->next)
        if (member != origin && member->origin == origin && member->joined < member->nodes)
            status = CAPTURE_UNJOINED;
    remove_member(origin);
    return unlock(status);
}

void capture_abandon(Stream *stream) {
    pthread_mutex_lock(&lock);
    Member *member = member_for(stream);
    if (member)
        remove_member(member);
    unlock(0);
}

int capture_status(Stream *stream) {
    if (!members)
        return 0;
    pthread_mutex_lock(&lock);
    return unlock(member_behind(stream) ? CAPTURE_IMPLICIT : status_of(member_for(stream)));
}

int capture_work(Stream *stream) {
    if (!members)
        return 0;
    pthread_mutex_lock(&lock);
    int status = use(stream);
    if (status == CAPTURED)
        member_for(stream)->nodes++;
    return unlock(status);
}

int capture_record(Stream *stream, CapturePoint *point) {
    *point = (CapturePoint){0};
    if (!members)
        return 0;
    pthread_mutex_lock(&lock);
    int status = use(stream);
    if (status == CAPTURED) {
        Member *member = member_for(stream);
        *point = (CapturePoint){member->origin->id, stream, member->nodes};
    }
    return unlock(status);
}

int capture_wait(Stream *stream, CapturePoint point, bool was_recorded) {
    if (!members)
        return point.capture ? CAPTURED_EVENT : 0;
    pthread_mutex_lock(&lock);
    int status = use(stream);
    Member *waiter = member_for(stream), *origin = origin_of(point);
    if (status > 0)
        return unlock(status);
    if (!point.capture)
        return unlock(waiter && was_recorded ? invalidate(waiter, CAPTURE_ISOLATION) : status);
    if (!origin)
        return unlock(CAPTURED_EVENT);
    if (stream_is_legacy(stream))
        return unlock(invalidate(origin, CAPTURE_IMPLICIT));
    if (waiter && waiter->origin != origin)
        return unlock(invalidate(waiter, invalidate(origin, CAPTURE_MERGE)));
    if (!waiter)
        waiter = add_member(stream, origin);
    Member *source = member_for(point.stream);
    if (source != waiter && source != origin && source->joined < point.nodes) {
        source->joined = point.nodes;
        waiter->nodes++; /* it is now the waiter that the origin has to wait for */
    }
    return unlock(CAPTURED);
}

static bool forbids_unsafe_calls(const Member *origin) {
    if (pthread_equal(origin->thread, pthread_self()))
        return thread_mode != RELAXED && origin->mode != RELAXED;
    return thread_mode == GLOBAL && origin->mode == GLOBAL;
}

int capture_check_unsafe(void) {
    if (!members)
        return 0;
    pthread_mutex_lock(&lock);
    int status = 0;
    for (Member *member = members; member; member = member->next)
        if (forbids_unsafe_calls(member->origin))
            status = invalidate(member, CAPTURE_UNSUPPORTED);
    return unlock(status);
}

int capture_check_stream(Stream *stream) {
    if (!members)
        return 0;
    pthread_mutex_lock(&lock);
    int status = use(stream);
    if (status == CAPTURED)
        status = invalidate(member_for(stream), CAPTURE_UNSUPPORTED);
    return unlock(status) ? status : capture_check_unsafe();
}

int capture_check_event(CapturePoint point) {
    if (!point.capture)
        return capture_check_unsafe();
    pthread_mutex_lock(&lock);
    Member *origin = origin_of(point);
    return unlock(origin ? invalidate(origin, CAPTURED_EVENT) : CAPTURED_EVENT);
}

int capture_check_device(int device) {
    pthread_mutex_lock(&lock);
    int status = 0;
    for (Member *member = members; member; member = member->next)
        if (stream_device(member->stream) == device)
            status = invalidate(member, CAPTURE_UNSUPPORTED);
    return unlock(status) ? status : capture_check_unsafe();
}
