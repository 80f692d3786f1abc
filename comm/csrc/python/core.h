/* What the files of the Python binding have in common. */
#ifndef PYTHON_CORE_H
#define PYTHON_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "shm/algorithms.h"
#include "shm/transport.h"

enum { PACKET_TAG = 0 };            /* as in _transport/interface.py */
enum { MOST_INPUTS = 1024 };        /* bounds the stack that `reduce` uses */
enum { LONG_CALL_BYTES = 1 << 17 }; /* from here on, other threads may run while we copy */

/* A block of shared memory, mapped into this process. */
typedef struct {
    PyObject_HEAD
    char *memory;
    size_t nbytes;
} Mapping;

struct Region;

/* A local group and its shared memory, as a Python object. */
typedef struct {
    PyObject_HEAD
    LocalGroup group;
    Mapping *mapping;       /* NULL once closed */
    PyObject *wait_handler; /* has watch(call) */
    PyObject *call;         /* the name of the running fast-path call, or None for a call from Python */
    PyObject *watch;        /* what watch(call) returned, once a wait has become long; each tick calls it */
    PyThreadState *saved;   /* set while the GIL is released */
    bool running;
    double quiet_seconds;   /* how long a round may last before a tick runs Python, and so signal handlers */
    double quiet_until;
    uint64_t quiet_round;
    struct Region *regions;
    int32_t regions_made;
} Segment;

/* One array on each rank, all mapped here. */
typedef struct Region {
    PyObject_HEAD
    Segment *segment;
    PyObject *mappings;
    int32_t id;
    struct Region *next, **link;
} Region;

/* The transport of one host's ranks, as a Python object. It passes other ranks' transfers on. */
typedef struct {
    PyObject_HEAD
    Transport transport;
    Mapping *mapping;
    Peer **peers; /* by rank in the communicator; NULL for this rank and for those of other hosts */
    int size;
    PyObject *isend, *irecv; /* the network's */
    bool has_lost_a_send;    /* one was dropped before it had ended, so this rank is wary for good */
} Queues;

extern PyTypeObject MappingType, RegionType, SegmentType, QueuesType, TransferType;
extern PyTypeObject NetworkType, ChannelType, RecordType;

/* It grows in each forked child. An object that was made at a lower count is the parent's. */
extern unsigned fork_count;

/* segment.c. `agree` and `move`, with the GIL released where that pays. ABORTED comes with an exception. */
Outcome segment_agree(Segment *segment, PyObject *call, Exchange *exchange, bool patient);
Outcome segment_move(Segment *segment, PyObject *call, const Exchange *exchange, char *out, char *const *arrays);
/* The first `nbytes` of each rank's memory are joined in the first rank's, or else that one's go to all. */
Outcome segment_relay(Segment *segment, PyObject *call, const Py_buffer *memory, size_t nbytes, bool to_leader,
                      bool patient);

/* region.c */
PyObject *new_region(Segment *segment, PyObject *mappings);
/* If the exchange's vector lies in a region, this sets its `mapped`, and fills in every rank's address. */
void find_region(Segment *segment, Exchange *exchange, char **arrays);

#endif
