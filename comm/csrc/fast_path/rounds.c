/* An exchange among a communicator's ranks. If they share a segment, it all happens there. Otherwise Python
 * gathers the posts over the transport, and its engines move what did not fit in them. */
#include "fast_path/fast_path.h"

/* What comes before each rank's post when they are gathered, as in _runtime/frames.py. */
typedef struct {
    uint32_t nbytes; /* with this head, and without the padding to a whole word */
    uint32_t mark;
} FrameHead;

enum { FROM_FAST_PATH = 2 };

/* A call that its `wait` runs should stay clear of signal handlers, once all ranks are in it. */
static const double QUIET_SECONDS = 0.25;

Exchange new_exchange(const FastPath *fast, const Recipe *recipe, uint64_t lengths_digest) {
    return (Exchange){fast->rank, fast->size, recipe->pattern, mix(recipe->fingerprint, lengths_digest),
                      .is_cut = recipe->is_cut, .posts = fast->posts, .lengths = fast->lengths};
}

static bool agree_in_frames(FastPath *fast, Call *call, Exchange *exchange) {
    FrameHead *head = fast->frames.buf;
    size_t nbytes = sizeof *head + write_post(exchange, (Post *)(head + 1), fast->inline_bytes, 0);
    *head = (FrameHead){(uint32_t)nbytes, FROM_FAST_PATH};
    PyObject *gathered = PyObject_CallMethodOneArg(fast->hooks, names.gather_posts, call->function->name);
    Py_XDECREF(gathered);
    if (gathered != Py_True)
        return false;
    for (int i = 0; i < fast->size; i++) {
        if (head->mark != FROM_FAST_PATH)
            return false;
        exchange->posts[fast->frame_ranks[i]] = (const Post *)(head + 1);
        head = (FrameHead *)((char *)head + round_up(head->nbytes, sizeof(uint64_t)));
    }
    return read_posts(exchange, fast->inline_bytes);
}

bool agree_on(FastPath *fast, Call *call, Exchange *exchange) {
    if (fast->size == 1)
        return read_posts(exchange, 0);
    if (!fast->segment)
        return agree_in_frames(fast, call, exchange);
    if (!fast->segment->mapping)
        return false;
    Outcome outcome = segment_agree(fast->segment, call->function->name, exchange, call->mode != IMPATIENT);
    call->is_late = outcome == LATE;
    fast->steps += outcome == MISMATCH;
    return outcome == DONE;
}

void abandon_exchange(FastPath *fast) {
    if (fast->segment) {
        fast->segment->running = false;
        fast->steps += !PyErr_Occurred();
    }
}

PyObject *list_of(const uint64_t *numbers, int count, size_t unit) {
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i] / unit);
        if (number)
            PyList_SET_ITEM(list, i, number);
        else
            Py_CLEAR(list);
    }
    return list;
}

static bool move_by_engines(FastPath *fast, Call *call, const Exchange *exchange, const Recipe *recipe,
                            PyObject *in_owner, char *out, PyObject *out_owner) {
    PyObject *moved = PyObject_CallMethod(
        fast->hooks, "move", "OOONNNN", call->values[0], call->function->name, recipe->for_engines,
        byte_array(exchange->in, exchange->nbytes, in_owner), byte_array(out, exchange->result_bytes, out_owner),
        list_of(exchange->cuts, exchange->cuts ? fast->size + 1 : 0, 1), list_of(exchange->lengths, fast->size, 1));
    Py_XDECREF(moved);
    call->used_engines = true;
    return moved;
}

bool finish_exchange(FastPath *fast, Call *call, const Exchange *exchange, const Recipe *recipe, PyObject *in_owner,
                     char *out, PyObject *out_owner) {
    Segment *segment = fast->segment;
    if (!segment && !exchange->is_inline)
        return move_by_engines(fast, call, exchange, recipe, in_owner, out, out_owner);
    if (!segment) {
        land_inline(exchange, out);
        return true;
    }
    segment->quiet_seconds = call->mode == IMPATIENT ? QUIET_SECONDS : 0;
    Outcome outcome = segment_move(segment, call->function->name, exchange, out, fast->arrays);
    segment->quiet_seconds = 0;
    fast->steps += outcome == DONE;
    return outcome == DONE;
}
