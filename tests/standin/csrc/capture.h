/* Stream capture: which streams record a graph, and which calls spoil it. Captured work is dropped.
 *
 * Functions that return an int give 0 to go ahead, a CUDA error, or where it says so CAPTURED. */
#pragma once

#include "stream.h"

enum { CAPTURED = -1 };

/* Values of cudaStreamCaptureMode. */
typedef enum { GLOBAL, THREAD_LOCAL, RELAXED, CAPTURE_MODES } CaptureMode;

/* Where in a capture an event was last recorded. It is all zero for an ordinary event. */
typedef struct {
    uint64_t capture;
    Stream *stream;
    uint64_t nodes;
} CapturePoint;

/* Sets the calling thread's mode, and returns the one that it had. */
CaptureMode capture_exchange_mode(CaptureMode mode);

int capture_begin(Stream *stream, CaptureMode mode);
int capture_end(Stream *stream);
/* For a stream that is being destroyed. */
void capture_abandon(Stream *stream);

/* CAPTURED if the stream is being captured. Asking never spoils a capture. */
int capture_status(Stream *stream);

/* For work, a record and a wait on a stream: CAPTURED if it goes into a graph. */
int capture_work(Stream *stream);
int capture_record(Stream *stream, CapturePoint *point);
int capture_wait(Stream *stream, CapturePoint point, bool was_recorded);

/* For a call that CUDA counts as potentially unsafe, such as an allocation. */
int capture_check_unsafe(void);
/* For a query of, or a host's wait for, a stream, an event or a whole GPU. These are unsafe too. */
int capture_check_stream(Stream *stream);
int capture_check_event(CapturePoint point);
int capture_check_device(int device);
