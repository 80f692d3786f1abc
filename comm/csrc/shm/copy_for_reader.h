/* Copying into memory that another core has read before, and will read next.
 *
 * On AMD's CPUs that core may have another last-level cache. Taking the lines back from there is two or three times
 * slower than writing past the cache, which in turn is the slower way if the cores share one. A contest decides. */
#ifndef SHM_COPY_FOR_READER_H
#define SHM_COPY_FOR_READER_H

#include "exchange/copy.h"

void copy_the_quicker_way(char *to, const char *from, size_t nbytes);

static inline void copy_for_reader(char *to, const char *from, size_t nbytes) {
    if (nbytes >= PAGE && is_amd())
        copy_the_quicker_way(to, from, nbytes);
    else
        copy(to, from, nbytes);
}

#endif
