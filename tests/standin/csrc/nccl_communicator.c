/* The NCCL entry points that start, query and end communicators. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "communicator.h"
#include "device.h"
#include "memory.h"
#include "operation.h"

enum { MARKER_VERSION = 29999, NO_COLOR = -1 };

static atomic_int injected_error, next_start_error;
static atomic_bool next_start_stalls;

void standin_inject_async_error(int status) { injected_error = status; }
void standin_fail_next_start(int status) { next_start_error = status; }
void standin_stall_next_start(void) { next_start_stalls = true; }

Status refuse(Status status, const char *reason) {
    fprintf(stderr, "GPU stand-in: %s\n", reason);
    return status;
}

void communicator_release(Communicator *comm) {
    if (atomic_fetch_sub(&comm->references, 1) == 1) {
        transport_leave(&comm->transport);
        free(comm);
    }
}

Status ncclGetVersion(int *version) {
    *version = MARKER_VERSION;
    return SUCCESS;
}

const char *ncclGetErrorString(Status status) {
    static const char *const names[] = {
        "no error",         "unhandled cuda error", "unhandled system error", "internal error",
        "invalid argument", "invalid usage",        "remote process exited or there was a network error",
    };
    return status <= REMOTE_ERROR ? names[status] : "unknown result code";
}

Status ncclGetUniqueId(UniqueId *id) { return transport_create_id(id) ? SUCCESS : SYSTEM_ERROR; }

static Status start(Communicator **result, const UniqueId *id, int rank, int size, int device) {
    if (device_count == 0)
        return refuse(CUDA_ERROR, "no GPU is visible");
    if (rank < 0 || rank >= size || size > MAX_RANKS)
        return refuse(INVALID_ARGUMENT, "the rank or the number of ranks is out of range");
    context_open(device);
    /* A rank that fails here never joins, and nothing tells those that wait for it. */
    Status failure = atomic_exchange(&next_start_error, SUCCESS);
    if (failure != SUCCESS)
        return refuse(failure, "this start of NCCL was told to fail");
    if (device_error[device])
        return refuse(CUDA_ERROR, "the GPU has failed");
    bool stalls = atomic_exchange(&next_start_stalls, false);
    Communicator *comm = must_allocate(sizeof *comm);
    JoinResult joined = transport_join(&comm->transport, id, rank, size, device_card[device]);
    while (stalls)
        pause();
    if (joined != JOINED) {
        free(comm);
        return joined == SHARED_CARD ? refuse(INVALID_USAGE, "two ranks are on one GPU")
                                     : refuse(SYSTEM_ERROR, "the unique id is unknown or already used");
    }
    comm->device = device;
    comm->references = 1;
    pthread_mutex_init(&comm->running, NULL);
    *result = comm;
    return SUCCESS;
}

Status ncclCommInitRankConfig(Communicator **result, int size, UniqueId id, int rank, void *config) {
    (void)config;
    return start(result, &id, rank, size, current_device);
}

Status ncclCommInitAll(Communicator **results, int size, const int *devices) {
    (void)results, (void)size, (void)devices;
    return refuse(INVALID_USAGE, "ncclCommInitAll is not modelled");
}

/* Every rank offers an id, and each colour uses that of its lowest old rank. */
Status ncclCommSplit(Communicator *comm, int color, int key, Communicator **result, void *config) {
    (void)config;
    if (!comm)
        return INVALID_ARGUMENT;
    if (!mark_is_reached(comm->latest))
        return refuse(INVALID_USAGE, "a communicator was split with work in flight");
    struct {
        int color, key;
        UniqueId id;
    } own = {.color = color, .key = key}, all[MAX_RANKS];
    if (!transport_create_id(&own.id))
        return SYSTEM_ERROR;
    Operation gather = {ALL_GATHER, (char *)&own, (char *)all, sizeof own, UINT8, SUM, 0};
    operations_run(&gather, 1, &comm->transport);

    int leader = 0, rank = 0, size = 0;
    for (int other = comm->transport.size - 1; other >= 0; other--) {
        if (all[other].color == color) {
            leader = other;
            size++;
            rank += all[other].key < key || (all[other].key == key && other < comm->transport.rank);
        }
    }
    *result = NULL;
    Status status = color == NO_COLOR ? SUCCESS : start(result, &all[leader].id, rank, size, comm->device);
    transport_discard_id(&own.id);
    return status;
}

Status ncclCommDestroy(Communicator *comm) {
    if (comm) {
        mark_wait(comm->latest);
        communicator_release(comm);
    }
    return SUCCESS;
}

/* Peers are not told: as over NVLink, they stall. */
Status ncclCommAbort(Communicator *comm) {
    if (comm) {
        transport_abort(&comm->transport);
        pthread_mutex_lock(&comm->running);
        pthread_mutex_unlock(&comm->running);
        communicator_release(comm);
    }
    return SUCCESS;
}

static Status answer(int *result, int value) {
    *result = value;
    return SUCCESS;
}

Status ncclCommGetAsyncError(Communicator *comm, int *status) {
    return comm ? answer(status, injected_error) : INVALID_ARGUMENT;
}

Status ncclCommCount(Communicator *comm, int *size) {
    return comm ? answer(size, comm->transport.size) : INVALID_ARGUMENT;
}

Status ncclCommUserRank(Communicator *comm, int *rank) {
    return comm ? answer(rank, comm->transport.rank) : INVALID_ARGUMENT;
}

Status ncclCommCuDevice(Communicator *comm, int *device) {
    return comm ? answer(device, comm->device) : INVALID_ARGUMENT;
}
