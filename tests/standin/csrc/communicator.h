/* The communicator behind an ncclComm_t, shared by the two files of NCCL entry points. */
#pragma once

#include <pthread.h>

#include "stream.h"
#include "transport.h"

typedef enum {
    SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR
} Status;

typedef struct {
    Transport transport;
    int device;
    Mark latest;             /* a communicator's work runs in call order, whatever the streams */
    pthread_mutex_t running; /* held while work touches the caller's buffers */
    atomic_int references;   /* the caller's, and one for each group in a queue */
} Communicator;

void communicator_release(Communicator *comm);

/* Prints the reason, as NCCL_DEBUG=WARN would, and returns the status. */
Status refuse(Status status, const char *reason);
