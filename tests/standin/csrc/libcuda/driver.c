/* The stand-in's libcuda.so.1. It is linked against the main library, whose state it uses.
 * The driver's error codes here have the same values as the runtime's. */
#include "../capture.h"
#include "../device.h"

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : device_count ? 0 : NO_DEVICE; }

int cuThreadExchangeStreamCaptureMode(CaptureMode *mode) {
    if (!mode || (unsigned)*mode >= CAPTURE_MODES)
        return INVALID_VALUE;
    *mode = capture_exchange_mode(*mode);
    return 0;
}
