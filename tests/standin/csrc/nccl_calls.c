/* The NCCL entry points that check work, group it and put it on a stream. */
#include <stdlib.h>

#include "capture.h"
#include "communicator.h"
#include "device.h"
#include "memory.h"
#include "operation.h"

typedef struct {
    Communicator *comm;
    Stream *stream;
    intptr_t handle; /* of the stream, as the caller gave it */
    size_t count;
    Operation operations[];
} Group;

static _Thread_local Group *open_group;
static _Thread_local int depth;
static _Thread_local Status group_status; /* one bad call fails its whole group */

/* Of the stream that was given the latest group. Its three parts are not written as one. */
static _Atomic intptr_t last_handle = -1;
static atomic_int last_priority, last_blocking;

intptr_t standin_last_nccl_stream(int *priority, int *blocking) {
    *priority = last_priority;
    *blocking = last_blocking;
    return last_handle;
}

static void remember_stream(const Group *group) {
    atomic_store_explicit(&last_priority, stream_priority(group->stream), memory_order_relaxed);
    atomic_store_explicit(&last_blocking, stream_is_blocking(group->stream), memory_order_relaxed);
    atomic_store_explicit(&last_handle, group->handle, memory_order_release);
}

static void run_group(void *argument) {
    Group *group = argument;
    Communicator *comm = group->comm;
    pthread_mutex_lock(&comm->running);
    if (!comm->transport.aborted)
        operations_run(group->operations, group->count, &comm->transport);
    pthread_mutex_unlock(&comm->running);
    communicator_release(comm);
    free(group);
}

static bool self_sends_are_matched(const Group *group) {
    int balance = 0;
    for (const Operation *each = group->operations; each < group->operations + group->count; each++)
        if (each->peer == group->comm->transport.rank)
            balance += (each->call == SEND) - (each->call == RECV);
    return balance == 0;
}

Status ncclGroupStart(void) {
    depth++;
    return SUCCESS;
}

Status ncclGroupEnd(void) {
    if (depth == 0)
        return refuse(INVALID_USAGE, "no group is open");
    if (--depth > 0)
        return SUCCESS;
    Group *group = open_group;
    Status status = group_status;
    open_group = NULL;
    group_status = SUCCESS;
    if (!group)
        return status;
    Communicator *comm = group->comm;
    if (status == SUCCESS && !self_sends_are_matched(group))
        status = refuse(INVALID_USAGE, "a send to self needs its receive in the same group");
    int launch = 0;
    if (status == SUCCESS) {
        context_open(current_device); /* NCCL selects its own GPU, and then the caller's again */
        launch = device_error[comm->device] ? device_error[comm->device] : capture_work(group->stream);
        if (launch > 0)
            status = refuse(CUDA_ERROR, "CUDA refused to launch NCCL's kernel");
        else
            remember_stream(group);
    }
    if (status != SUCCESS || launch == CAPTURED) {
        communicator_release(comm);
        free(group);
        return status;
    }
    stream_follow(group->stream, comm->latest);
    comm->latest = stream_enqueue(group->stream, run_group, group, DELAYED);
    return SUCCESS;
}

/* Returns where the buffer's bytes are, or NULL if NCCL must not be given it. */
static char *locate_buffer(const void *address, size_t size, Dtype dtype, int device) {
    Location location = memory_locate(address, size);
    const char *fault = location.owner < 0                       ? "NCCL was given a host pointer"
                        : location.owner != device               ? "NCCL was given another GPU's pointer"
                        : !location.fits                         ? "a buffer is shorter than its count"
                        : (uintptr_t)address % dtype_size(dtype) ? "a buffer is misaligned for its dtype"
                                                                 : NULL;
    if (fault)
        refuse(INVALID_ARGUMENT, fault);
    return fault ? NULL : location.bytes;
}

/* Buffers may overlap only in the layout that NCCL calls in place. */
static bool overlap_is_legal(const Operation *operation, size_t input_size, size_t output_size, int rank) {
    uintptr_t input = (uintptr_t)operation->input, output = (uintptr_t)operation->output;
    if (!input_size || !output_size || input + input_size <= output || output + output_size <= input)
        return true;
    if (operation->call == REDUCE_SCATTER)
        return output == input + rank * output_size;
    return input == output + (operation->call == ALL_GATHER ? rank * input_size : 0);
}

static Status add_to_group(Operation operation, Communicator *comm, intptr_t stream_handle) {
    if (!comm)
        return refuse(INVALID_ARGUMENT, "the communicator has been destroyed");
    const Transport *transport = &comm->transport;
    if ((unsigned)operation.dtype >= DTYPES || (unsigned)operation.op >= OPS)
        return refuse(INVALID_ARGUMENT, "unknown dtype or op");
    if (operation.peer < 0 || operation.peer >= transport->size)
        return refuse(INVALID_ARGUMENT, "the root or peer is out of range");
    if (is_reduction(operation.call) && operation.dtype >= FLOAT8_E4M3)
        return refuse(INVALID_ARGUMENT, "reducing float8 needs compute capability 9.0");
    Stream *stream = stream_find(stream_handle, comm->device);
    if (!stream || stream_device(stream) != comm->device)
        return refuse(CUDA_ERROR, "the stream is destroyed or belongs to another GPU");
    if (is_collective(operation.call) && operation.count == 0)
        return SUCCESS;

    size_t input_size = operation_input_size(&operation, transport);
    size_t output_size = operation_output_size(&operation, transport);
    if (input_size)
        operation.input = locate_buffer(operation.input, input_size, operation.dtype, comm->device);
    if (output_size)
        operation.output = locate_buffer(operation.output, output_size, operation.dtype, comm->device);
    if ((input_size && !operation.input) || (output_size && !operation.output))
        return INVALID_ARGUMENT;
    if (!overlap_is_legal(&operation, input_size, output_size, transport->rank))
        return refuse(INVALID_ARGUMENT, "the buffers overlap, but are not in place");
    if (open_group && (open_group->comm != comm || open_group->stream != stream))
        return refuse(INVALID_USAGE, "a group with several communicators or streams is not modelled");

    size_t count = open_group ? open_group->count : 0;
    Group *group = realloc(open_group, sizeof *group + (count + 1) * sizeof operation);
    if (!group)
        return SYSTEM_ERROR;
    if (count == 0)
        comm->references++;
    *group = (Group){comm, stream, stream_handle, count + 1};
    group->operations[count] = operation;
    open_group = group;
    return SUCCESS;
}

static Status post(Operation operation, Communicator *comm, intptr_t stream) {
    ncclGroupStart();
    Status status = add_to_group(operation, comm, stream);
    if (group_status == SUCCESS)
        group_status = status;
    Status ending = ncclGroupEnd();
    return status != SUCCESS ? status : ending;
}

Status ncclAllReduce(const void *input, void *output, size_t count, Dtype dtype, Op op, Communicator *comm,
                     intptr_t stream) {
    return post((Operation){ALL_REDUCE, input, output, count, dtype, op, 0}, comm, stream);
}

Status ncclReduce(const void *input, void *output, size_t count, Dtype dtype, Op op, int root,
                  Communicator *comm, intptr_t stream) {
    return post((Operation){REDUCE, input, output, count, dtype, op, root}, comm, stream);
}

Status ncclReduceScatter(const void *input, void *output, size_t count, Dtype dtype, Op op,
                         Communicator *comm, intptr_t stream) {
    return post((Operation){REDUCE_SCATTER, input, output, count, dtype, op, 0}, comm, stream);
}

Status ncclBroadcast(const void *input, void *output, size_t count, Dtype dtype, int root,
                     Communicator *comm, intptr_t stream) {
    return post((Operation){BROADCAST, input, output, count, dtype, SUM, root}, comm, stream);
}

Status ncclBcast(void *buffer, size_t count, Dtype dtype, int root, Communicator *comm, intptr_t stream) {
    return ncclBroadcast(buffer, buffer, count, dtype, root, comm, stream);
}

Status ncclAllGather(const void *input, void *output, size_t count, Dtype dtype, Communicator *comm,
                     intptr_t stream) {
    return post((Operation){ALL_GATHER, input, output, count, dtype, SUM, 0}, comm, stream);
}

Status ncclSend(const void *input, size_t count, Dtype dtype, int peer, Communicator *comm, intptr_t stream) {
    return post((Operation){SEND, input, NULL, count, dtype, SUM, peer}, comm, stream);
}

Status ncclRecv(void *output, size_t count, Dtype dtype, int peer, Communicator *comm, intptr_t stream) {
    return post((Operation){RECV, NULL, output, count, dtype, SUM, peer}, comm, stream);
}
