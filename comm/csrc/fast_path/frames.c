/* The agreement round of ranks that share no segment. It repeats `ControlPlane.gather_frames`, by the hops
 * that Python has worked out, and ranks on either path meet in it. It can be left at any wait, and resumed. */
#include "fast_path/fast_path.h"

#include "fast_path/transfers.h"

/* As in _runtime/frames.py. */
typedef struct {
    uint32_t nbytes; /* with this head, and without the padding to a whole word */
    uint32_t mark;
} FrameHead;

enum { FROM_FAST_PATH = 2 };
enum { ONE_WAY_BYTES = 1 << 18 };
enum { AGREEMENT_TAG = 1 }; /* as in _transport/interface.py */

static FrameHead *next_frame(const FrameHead *head) {
    return (FrameHead *)((char *)head + round_up(head->nbytes, sizeof(uint64_t)));
}

static size_t end_of(const Frames *frames, int count) {
    FrameHead *head = frames->memory.buf;
    while (count--)
        head = next_frame(head);
    return (size_t)((char *)head - (char *)frames->memory.buf);
}

static bool start_hop(FastPath *fast, const Hop *hop) {
    Frames *frames = &fast->frames;
    char *memory = frames->memory.buf;
    size_t sent = end_of(frames, hop->sent), held = end_of(frames, hop->held);
    Memory outgoing = {memory, sent, frames->memory.obj};
    Memory incoming = {memory + held, (size_t)frames->memory.len - held, frames->memory.obj};
    return start_transfer(fast, &frames->transfers, true, outgoing, hop->dest, AGREEMENT_TAG) &&
           start_transfer(fast, &frames->transfers, false, incoming, hop->source, AGREEMENT_TAG);
}

static Outcome take_hop(FastPath *fast, const Call *call, const Hop *hop) {
    Transfers *transfers = &fast->frames.transfers;
    bool has_ended = false;
    if (transfers->count || start_hop(fast, hop))
        for (ShortWait wait = short_wait_for(fast, hop->source); !(has_ended = test_transfers(transfers));)
            if (PyErr_Occurred() || !pause_briefly(&wait))
                break;
    if (!has_ended && !PyErr_Occurred()) {
        if (call->mode == IMPATIENT)
            return LATE;
        Py_XDECREF(PyObject_CallMethod(fast->hooks, "wait_in_round", "ON", call->function->name, list_open(transfers)));
    }
    if (PyErr_Occurred() && are_open(transfers))
        Py_XDECREF(hand_over(fast, "abandon_round", Py_BuildValue("(N)", list_open(transfers))));
    forget(transfers);
    return PyErr_Occurred() ? ABORTED : DONE;
}

/* The stages are: a host's frames go to its leader; the leaders' hops; and all frames go to the host's ranks. */
static Outcome take_stage(FastPath *fast, const Call *call, int stage) {
    Frames *frames = &fast->frames;
    if (stage > 0 && stage <= frames->hop_count)
        return take_hop(fast, call, &frames->hops[stage - 1]);
    if (!frames->segment)
        return DONE;
    bool leads = frames->segment->group.rank == 0;
    size_t nbytes = end_of(frames, !stage ? 1 : leads ? fast->size : 0);
    bool is_patient = call->mode != IMPATIENT;
    return segment_relay(frames->segment, call->function->name, &frames->memory, nbytes, !stage, is_patient);
}

Outcome agree_in_frames(FastPath *fast, const Call *call, Exchange *exchange) {
    Frames *frames = &fast->frames;
    FrameHead *head = frames->memory.buf;
    /* Where data flows one way, nothing hides the copies into and out of a frame. */
    size_t inline_bytes = has_root(exchange) ? least(frames->inline_bytes, ONE_WAY_BYTES) : frames->inline_bytes;
    if (!call->is_late) {
        size_t nbytes = sizeof *head + write_post(exchange, (Post *)(head + 1), inline_bytes, 0);
        *head = (FrameHead){(uint32_t)nbytes, FROM_FAST_PATH};
        frames->stage = 0;
    }
    for (; frames->stage <= frames->hop_count + 1; frames->stage++) {
        Outcome outcome = take_stage(fast, call, frames->stage);
        if (outcome != DONE)
            return outcome;
    }
    for (int i = 0; i < fast->size; i++, head = next_frame(head)) {
        if (head->mark != FROM_FAST_PATH)
            return MISMATCH;
        exchange->posts[frames->ranks[i]] = (const Post *)(head + 1);
    }
    if (!read_posts(exchange, inline_bytes))
        return MISMATCH;
    return exchange->is_inline || call->mode != IMPATIENT ? DONE : LATE; /* the engines cannot be left */
}

static bool read_rank(PyObject *item, int size, int *rank) {
    int64_t integer;
    bool is_valid = item && read_integer(item, size - 1, &integer);
    *rank = is_valid ? (int)integer : 0;
    return is_valid;
}

bool open_frames(Frames *frames, int size, PyObject *fields) {
    PyObject *segment, *ranks, *hops;
    if (!PyArg_ParseTuple(fields, "w*kOO!O!", &frames->memory, &frames->inline_bytes, &segment, &PyList_Type, &ranks,
                          &PyList_Type, &hops))
        return false;
    frames->segment = Py_IS_TYPE(segment, &SegmentType) ? (Segment *)segment : NULL;
    frames->hop_count = (int)PyList_GET_SIZE(hops);
    if (!(frames->ranks = PyMem_New(int, (size_t)size)))
        return PyErr_NoMemory();
    size_t longest = sizeof(FrameHead) + post_overhead(size) + frames->inline_bytes;
    bool is_valid = (size_t)frames->memory.len >= (size_t)size * longest && frames->hop_count <= MOST_HOPS;
    for (int i = 0; is_valid && i < size; i++)
        is_valid = read_rank(PyList_GetItem(ranks, i), size, &frames->ranks[i]);
    for (Hop *hop = frames->hops; is_valid && hop < frames->hops + frames->hop_count; hop++)
        is_valid = PyArg_ParseTuple(PyList_GET_ITEM(hops, hop - frames->hops), "iiii", &hop->dest, &hop->source,
                                    &hop->sent, &hop->held);
    return is_valid || PyErr_Format(PyExc_ValueError, "impossible frames");
}

void close_frames(Frames *frames) {
    forget(&frames->transfers);
    PyBuffer_Release(&frames->memory);
    PyMem_Free(frames->ranks);
}
