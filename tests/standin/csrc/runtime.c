/* Replacements for the functions of cupy_backends.cuda.api.runtime: `cupy_X` replaces `X`.
 *
 * They follow Cython's convention: they are called with the GIL, and on failure they set an
 * exception and return NULL, -1 (for an int) or 0 (for a handle). Cython passes further arguments
 * of its own at the end, which these leave undeclared. */
#include <Python.h>

#include <stdatomic.h>

#include "capture.h"
#include "device.h"
#include "memory.h"
#include "stream.h"

enum { NON_BLOCKING = 1, GREATEST_PRIORITY = -5 };

static PyObject *answers; /* a Python object, for whatever is easier to say there */
static atomic_bool exiting;

void standin_connect(PyObject *object) { answers = Py_NewRef(object); }

/* From now on nothing waits in order to free memory, and nothing calls back into Python. */
void standin_exit(void) { exiting = true; }

static PyObject *fail(int status) { return PyObject_CallMethod(answers, "fail", "i", status); }

static int fail_with(int status, int result) {
    fail(status);
    return result;
}

/* Work that went into a graph counts as a success. */
static PyObject *outcome(int status) { return status > 0 ? fail(status) : Py_NewRef(Py_None); }

/* How a call that names a stream begins. Returns 0 or an error. */
static int enter_stream(intptr_t handle, Stream **stream) {
    int status = context_enter();
    *stream = status ? NULL : stream_find(handle, current_device);
    return status ? status : *stream ? device_error[stream_device(*stream)] : INVALID_HANDLE;
}

/* How a call that a capture may forbid begins. */
static int enter_unsafe(void) {
    int status = context_enter();
    return status ? status : capture_check_unsafe();
}

static PyObject *wait_for(Mark mark, int device) {
    Py_BEGIN_ALLOW_THREADS
    mark_wait(mark);
    Py_END_ALLOW_THREADS
    return outcome(device_error[device]);
}

/* Queries return their status, and never raise.
 * A caller that polls must let go of the GIL, or it would starve the kernels it waits for. */
static PyObject *query_result(int status) {
    if (status) {
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
    }
    return PyLong_FromLong(status);
}

/* The error is read after `ready`, since work that a failure has dropped looks finished. */
static PyObject *readiness(bool ready, int device) {
    int status = device_error[device];
    return query_result(status ? status : ready ? 0 : NOT_READY);
}

/* Devices */

int cupy_getDeviceCount(void) { return device_count ? device_count : fail_with(NO_DEVICE, -1); }
int cupy_getDevice(void) { return device_count ? current_device : fail_with(NO_DEVICE, -1); }
int cupy_driverGetVersion(void) { return 13000; }

/* CuPy calls CUDA here only once for each thread, so a later error does not show. */
PyObject *cupy__ensure_context(void) {
    context_enter();
    Py_RETURN_NONE;
}

PyObject *cupy_setDevice(int device) {
    if (device < 0 || device >= device_count)
        return fail(device_count ? INVALID_DEVICE : NO_DEVICE);
    current_device = device;
    context_open(device);
    Py_RETURN_NONE;
}

PyObject *cupy_deviceSynchronize(void) {
    int status = context_enter();
    if (status || (status = capture_check_device(current_device)))
        return fail(status);
    Py_BEGIN_ALLOW_THREADS
    device_wait(current_device);
    Py_END_ALLOW_THREADS
    return outcome(device_error[current_device]);
}

static int as_int(PyObject *number) {
    int value = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(number);
    return value;
}

PyObject *cupy_deviceGetPCIBusId(int device) { return PyObject_CallMethod(answers, "pci_id", "i", device); }

PyObject *cupy_getDeviceProperties(int device) {
    return PyObject_CallMethod(answers, "properties", "i", device);
}

int cupy_deviceGetAttribute(int attribute, int device) {
    return as_int(PyObject_CallMethod(answers, "attribute", "ii", attribute, device));
}

int cupy_deviceCanAccessPeer(int device, int peer) {
    return as_int(PyObject_CallMethod(answers, "can_access_peer", "ii", device, peer));
}

PyObject *cupy__deviceEnsurePeerAccess(int peer) {
    context_open(peer);
    return outcome(context_enter());
}

/* Memory */

static intptr_t allocate(size_t size, int owner) {
    int status = enter_unsafe();
    if (status)
        return fail_with(status, 0);
    bool room = owner == PINNED || size <= device_capacity - memory_used(owner);
    void *address = room ? memory_allocate(size, owner) : NULL;
    return address ? (intptr_t)address : fail_with(OUT_OF_MEMORY, 0);
}

intptr_t cupy_malloc(size_t size) { return allocate(size, current_device); }
intptr_t cupy_hostAlloc(size_t size) { return allocate(size, PINNED); }

/* Like cudaFree, this waits for work in flight. */
PyObject *cupy_free(intptr_t address) {
    if (!address || exiting)
        Py_RETURN_NONE;
    int status = enter_unsafe();
    if (status)
        return fail(status);
    Py_BEGIN_ALLOW_THREADS
    for (int device = 0; device < device_count; device++)
        device_wait(device);
    Py_END_ALLOW_THREADS
    return memory_release((void *)address) ? Py_NewRef(Py_None) : fail(INVALID_VALUE);
}

PyObject *cupy_freeHost(intptr_t address) { return cupy_free(address); }

PyObject *cupy_memGetInfo(void) {
    int status = context_enter();
    if (status)
        return fail(status);
    return Py_BuildValue("nn", device_capacity - memory_used(current_device), device_capacity);
}

PyObject *cupy_pointerGetAttributes(intptr_t address) {
    int owner = memory_locate((void *)address, 0).owner;
    return PyObject_CallMethod(answers, "pointer_attributes", "ni", address, owner);
}

int cupy_pointerGetMemoryType(intptr_t address) {
    int owner = memory_locate((void *)address, 0).owner;
    return owner == PAGEABLE ? 0 : owner == PINNED ? 1 : 2;
}

char *standin_bytes_at(intptr_t address) { return memory_locate((void *)address, 0).bytes; }

/* Copies */

typedef struct {
    char *destination;
    const char *source; /* NULL to fill with `value` */
    int value;
    size_t size;
    char staged[];
} Write;

static void run_write(void *argument) {
    Write *write = argument;
    if (write->source)
        memmove(write->destination, write->source, write->size);
    else
        memset(write->destination, write->value, write->size);
    free(write);
}

/* As in CUDA, a pageable source is read at once and a pageable destination is waited for. */
static PyObject *copy(intptr_t destination, intptr_t source, size_t size, intptr_t handle, bool blocking) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    Location to = memory_locate((void *)destination, size), from = memory_locate((void *)source, size);
    if (status || size == 0)
        return outcome(status);
    if (!to.fits || !from.fits)
        return fail(INVALID_VALUE);
    if ((status = capture_work(stream)))
        return outcome(status);
    bool wait = to.owner == PAGEABLE || (blocking && (to.owner < 0 || from.owner < 0));
    bool stage = from.owner == PAGEABLE && !wait;
    Write *write = must_allocate(sizeof *write + (stage ? size : 0));
    *write = (Write){to.bytes, from.bytes, 0, size};
    if (stage)
        write->source = memcpy(write->staged, from.bytes, size);
    Mark end = stream_enqueue(stream, run_write, write, wait ? PROMPT : DELAYED);
    return wait ? wait_for(end, stream_device(stream)) : Py_NewRef(Py_None);
}

PyObject *cupy_memcpy(intptr_t destination, intptr_t source, size_t size) {
    return copy(destination, source, size, 0, true);
}

PyObject *cupy_memcpyAsync(intptr_t destination, intptr_t source, size_t size, int kind, intptr_t stream) {
    (void)kind;
    return copy(destination, source, size, stream, false);
}

PyObject *cupy_memcpyPeerAsync(intptr_t destination, int to, intptr_t source, int from, size_t size,
                               intptr_t stream) {
    (void)to, (void)from;
    return copy(destination, source, size, stream, false);
}

PyObject *cupy_memcpyPeer(intptr_t destination, int to, intptr_t source, int from, size_t size) {
    return cupy_memcpyPeerAsync(destination, to, source, from, size, 0);
}

static PyObject *fill(intptr_t address, int value, size_t size, Stream *stream, Pace pace) {
    Location to = memory_locate((void *)address, size);
    if (!stream)
        return fail(INVALID_HANDLE);
    if (size == 0)
        Py_RETURN_NONE;
    if (!to.fits || to.owner == PAGEABLE)
        return fail(INVALID_VALUE);
    Write *write = must_allocate(sizeof *write);
    *write = (Write){to.bytes, NULL, value, size};
    stream_enqueue(stream, run_write, write, pace);
    Py_RETURN_NONE;
}

PyObject *cupy_memsetAsync(intptr_t address, int value, size_t size, intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    status = status ? status : capture_work(stream);
    return status ? outcome(status) : fill(address, value, size, stream, DELAYED);
}

PyObject *cupy_memset(intptr_t address, int value, size_t size) {
    return cupy_memsetAsync(address, value, size, 0);
}

/* This is no CUDA call, so it opens no context, and no capture or sticky error notices it. */
PyObject *standin_poison(intptr_t address, size_t size, int device, intptr_t stream) {
    return exiting ? Py_NewRef(Py_None) : fill(address, POISON, size, stream_find(stream, device), PROMPT);
}

/* Kernels */

typedef struct {
    PyObject *callable;
    int device;
} Kernel;

static void run_kernel(void *argument) {
    Kernel kernel = *(Kernel *)argument;
    free(argument);
    if (exiting)
        return;
    /* Python may collect garbage here. A real GPU has no such thread, so that must leave no trace. */
    current_device = kernel.device;
    capture_exchange_mode(RELAXED);
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(kernel.callable);
    if (!result)
        PyErr_WriteUnraisable(kernel.callable);
    Py_XDECREF(result);
    Py_DECREF(kernel.callable);
    PyGILState_Release(state);
}

static int enter_for_kernel(intptr_t handle, Stream **stream) {
    int status = enter_stream(handle, stream);
    return status ? status : stream_device(*stream) != current_device ? INVALID_HANDLE : capture_work(*stream);
}

/* Runs a Python callable in stream order. */
PyObject *standin_launch(PyObject *callable, intptr_t handle) {
    Stream *stream;
    int status = enter_for_kernel(handle, &stream);
    if (!status) {
        Kernel *kernel = must_allocate(sizeof *kernel);
        *kernel = (Kernel){Py_NewRef(callable), current_device};
        stream_enqueue(stream, run_kernel, kernel, DELAYED);
    }
    return outcome(status);
}

static void run_assert(void *stream) { device_fail(stream_device(stream), ASSERT_TRIGGERED); }

PyObject *standin_launch_assert(intptr_t handle) {
    Stream *stream;
    int status = enter_for_kernel(handle, &stream);
    if (!status)
        stream_enqueue(stream, run_assert, stream, DELAYED);
    return outcome(status);
}

/* Streams */

intptr_t cupy_streamCreateWithPriority(unsigned flags, int priority) {
    int status = context_enter();
    priority = priority > 0 ? 0 : priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    return status ? fail_with(status, 0) : (intptr_t)stream_create(current_device, !(flags & NON_BLOCKING), priority);
}

intptr_t cupy_streamCreateWithFlags(unsigned flags) { return cupy_streamCreateWithPriority(flags, 0); }
intptr_t cupy_streamCreate(void) { return cupy_streamCreateWithFlags(0); }

/* For these two, Cython looks for an exception after a result of 0. */
unsigned cupy_streamGetFlags(intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    return status ? fail_with(status, 0) : !stream_is_blocking(stream);
}

int cupy_streamGetPriority(intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    return status ? fail_with(status, 0) : stream_priority(stream);
}

PyObject *cupy_streamDestroy(intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    if (status || (intptr_t)stream != handle)
        return fail(status ? status : INVALID_HANDLE);
    capture_abandon(stream);
    stream_destroy(stream);
    Py_RETURN_NONE;
}

static int enter_to_observe(intptr_t handle, Stream **stream) {
    int status = enter_stream(handle, stream);
    return status ? status : capture_check_stream(*stream);
}

PyObject *cupy_streamSynchronize(intptr_t handle) {
    Stream *stream;
    int status = enter_to_observe(handle, &stream);
    return status ? fail(status) : wait_for(stream_record(stream), stream_device(stream));
}

PyObject *cupy_streamQuery(intptr_t handle) {
    Stream *stream;
    int status = enter_to_observe(handle, &stream);
    return status ? query_result(status) : readiness(stream_is_idle(stream), stream_device(stream));
}

/* Graphs. They are empty, so one handle serves for all. */

enum { GRAPH = 1 };

PyObject *standin_begin_capture(intptr_t handle, int mode) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    return outcome(status ? status : capture_begin(stream, mode));
}

/* Cython passes optional arguments as their number and then their values. */
PyObject *cupy_streamBeginCapture(intptr_t handle, int skip_dispatch, const int *optional) {
    (void)skip_dispatch;
    return standin_begin_capture(handle, optional && optional[0] ? optional[1] : RELAXED);
}

intptr_t cupy_streamEndCapture(intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    status = status ? status : capture_end(stream);
    return status ? fail_with(status, 0) : GRAPH;
}

int cupy_streamIsCapturing(intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    status = status ? status : capture_status(stream);
    if (status == CAPTURE_INVALIDATED) { /* CUDA calls this a state, and CuPy makes it a plain RuntimeError */
        PyErr_SetString(PyExc_RuntimeError, "an error has invalidated the capture sequence");
        return -1;
    }
    return status > 0 ? fail_with(status, -1) : status == CAPTURED;
}

intptr_t cupy_graphInstantiate(void) { return GRAPH; }
PyObject *cupy_graphDestroy(void) { Py_RETURN_NONE; }
PyObject *cupy_graphExecDestroy(void) { Py_RETURN_NONE; }

/* Events */

typedef struct {
    int device;
    Mark mark;
    CapturePoint captured;
} Event;

intptr_t cupy_eventCreate(void) {
    int status = context_enter();
    if (status)
        return fail_with(status, 0);
    Event *event = must_allocate(sizeof *event);
    event->device = current_device;
    return (intptr_t)event;
}

intptr_t cupy_eventCreateWithFlags(void) { return cupy_eventCreate(); }

PyObject *cupy_eventDestroy(Event *event) {
    free(event);
    return outcome(context_enter());
}

PyObject *cupy_eventRecord(Event *event, intptr_t handle) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    if (!status)
        status = stream_device(stream) != event->device ? INVALID_HANDLE : capture_record(stream, &event->captured);
    if (!status)
        event->mark = stream_record(stream);
    return outcome(status);
}

static int enter_event(const Event *event) {
    int status = context_enter();
    return status ? status : capture_check_event(event->captured);
}

PyObject *cupy_eventQuery(Event *event) {
    int status = enter_event(event);
    return status ? query_result(status) : readiness(mark_is_reached(event->mark), event->device);
}

PyObject *cupy_eventSynchronize(Event *event) {
    int status = enter_event(event);
    return status ? fail(status) : wait_for(event->mark, event->device);
}

PyObject *cupy_streamWaitEvent(intptr_t handle, Event *event) {
    Stream *stream;
    int status = enter_stream(handle, &stream);
    if (!status)
        status = capture_wait(stream, event->captured, event->mark.stream != NULL);
    if (!status)
        stream_follow(stream, event->mark);
    return outcome(status);
}
