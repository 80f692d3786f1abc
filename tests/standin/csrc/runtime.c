/* Replacements for the functions of cupy_backends.cuda.api.runtime: `cupy_X` replaces `X`.
 *
 * They follow Cython's convention: they are called with the GIL, and on failure they set an
 * exception and return NULL, -1 (for an int) or 0 (for a handle). Cython passes further arguments
 * of its own at the end, which these leave undeclared. */
#include <Python.h>

#include <stdatomic.h>

#include "device.h"
#include "memory.h"
#include "stream.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INVALID_HANDLE = 400, NOT_READY = 600 };
enum { NON_BLOCKING = 1 };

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

static PyObject *wait_for(Mark mark) {
    Py_BEGIN_ALLOW_THREADS
    mark_wait(mark);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* A caller that polls must let go of the GIL, or it would starve the kernels it waits for. */
static PyObject *readiness(bool ready) {
    if (!ready) {
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
    }
    return PyLong_FromLong(ready ? 0 : NOT_READY);
}

/* Devices */

int cupy_getDeviceCount(void) { return device_count ? device_count : fail_with(NO_DEVICE, -1); }
int cupy_getDevice(void) { return device_count ? current_device : fail_with(NO_DEVICE, -1); }
int cupy_driverGetVersion(void) { return 13000; }
PyObject *cupy__ensure_context(void) { Py_RETURN_NONE; }

PyObject *cupy_setDevice(int device) {
    if (device < 0 || device >= device_count)
        return fail(device_count ? INVALID_DEVICE : NO_DEVICE);
    current_device = device;
    Py_RETURN_NONE;
}

PyObject *cupy_deviceSynchronize(void) {
    Py_BEGIN_ALLOW_THREADS
    device_wait(current_device);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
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
    (void)peer;
    Py_RETURN_NONE;
}

/* Memory */

static intptr_t allocate(size_t size, int owner) {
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
    Py_BEGIN_ALLOW_THREADS
    for (int device = 0; device < device_count; device++)
        device_wait(device);
    Py_END_ALLOW_THREADS
    return memory_release((void *)address) ? Py_NewRef(Py_None) : fail(INVALID_VALUE);
}

PyObject *cupy_freeHost(intptr_t address) { return cupy_free(address); }

PyObject *cupy_memGetInfo(void) {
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
    Stream *stream = stream_find(handle, current_device);
    Location to = memory_locate((void *)destination, size), from = memory_locate((void *)source, size);
    if (!stream)
        return fail(INVALID_HANDLE);
    if (size == 0)
        Py_RETURN_NONE;
    if (!to.fits || !from.fits)
        return fail(INVALID_VALUE);
    bool wait = to.owner == PAGEABLE || (blocking && (to.owner < 0 || from.owner < 0));
    bool stage = from.owner == PAGEABLE && !wait;
    Write *write = must_allocate(sizeof *write + (stage ? size : 0));
    *write = (Write){to.bytes, from.bytes, 0, size};
    if (stage)
        write->source = memcpy(write->staged, from.bytes, size);
    Mark end = stream_enqueue(stream, run_write, write, wait ? PROMPT : DELAYED);
    return wait ? wait_for(end) : Py_NewRef(Py_None);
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

PyObject *cupy_memsetAsync(intptr_t address, int value, size_t size, intptr_t stream) {
    return fill(address, value, size, stream_find(stream, current_device), DELAYED);
}

PyObject *cupy_memset(intptr_t address, int value, size_t size) {
    return cupy_memsetAsync(address, value, size, 0);
}

PyObject *standin_poison(intptr_t address, size_t size, int device, intptr_t stream) {
    return exiting ? Py_NewRef(Py_None) : fill(address, POISON, size, stream_find(stream, device), PROMPT);
}

/* Kernels */

static void run_kernel(void *kernel) {
    if (exiting)
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(kernel);
    if (!result)
        PyErr_WriteUnraisable(kernel);
    Py_XDECREF(result);
    Py_DECREF(kernel);
    PyGILState_Release(state);
}

/* Runs a Python callable in stream order. */
PyObject *standin_launch(PyObject *kernel, intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    if (!stream || stream_device(stream) != current_device)
        return fail(INVALID_HANDLE);
    stream_enqueue(stream, run_kernel, Py_NewRef(kernel), DELAYED);
    Py_RETURN_NONE;
}

/* Streams */

intptr_t cupy_streamCreateWithFlags(unsigned flags) {
    return (intptr_t)stream_create(current_device, !(flags & NON_BLOCKING));
}

intptr_t cupy_streamCreate(void) { return cupy_streamCreateWithFlags(0); }
intptr_t cupy_streamCreateWithPriority(unsigned flags) { return cupy_streamCreateWithFlags(flags); }
int cupy_streamIsCapturing(void) { return 0; }

unsigned cupy_streamGetFlags(intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    return stream ? !stream_is_blocking(stream) : fail_with(INVALID_HANDLE, 0);
}

PyObject *cupy_streamDestroy(intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    if (!stream || (intptr_t)stream != handle)
        return fail(INVALID_HANDLE);
    stream_destroy(stream);
    Py_RETURN_NONE;
}

PyObject *cupy_streamSynchronize(intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    return stream ? wait_for(stream_record(stream)) : fail(INVALID_HANDLE);
}

PyObject *cupy_streamQuery(intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    return stream ? readiness(stream_is_idle(stream)) : fail(INVALID_HANDLE);
}

/* Events */

typedef struct {
    int device;
    Mark mark;
} Event;

intptr_t cupy_eventCreate(void) {
    Event *event = must_allocate(sizeof *event);
    event->device = current_device;
    return (intptr_t)event;
}

intptr_t cupy_eventCreateWithFlags(void) { return cupy_eventCreate(); }

PyObject *cupy_eventDestroy(Event *event) {
    free(event);
    Py_RETURN_NONE;
}

PyObject *cupy_eventRecord(Event *event, intptr_t handle) {
    Stream *stream = stream_find(handle, current_device);
    if (!stream || stream_device(stream) != event->device)
        return fail(INVALID_HANDLE);
    event->mark = stream_record(stream);
    Py_RETURN_NONE;
}

PyObject *cupy_eventQuery(Event *event) { return readiness(mark_is_reached(event->mark)); }
PyObject *cupy_eventSynchronize(Event *event) { return wait_for(event->mark); }

PyObject *cupy_streamWaitEvent(intptr_t handle, Event *event) {
    Stream *stream = stream_find(handle, current_device);
    if (!stream)
        return fail(INVALID_HANDLE);
    stream_follow(stream, event->mark);
    Py_RETURN_NONE;
}
