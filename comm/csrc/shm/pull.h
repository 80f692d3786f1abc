/* Copying from another process's memory, in one pass. Not every system allows it. Nothing ever writes to
 * another process, whose memory may have been put to other use by then. */
#ifndef SHM_PULL_H
#define SHM_PULL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* False if the system refuses; `to` may then hold anything. The copy is over before any later load,
 * so a flag read afterwards tells whether the owner had taken its memory back. */
bool pull(char *to, uint64_t process, uint64_t address, size_t nbytes);

#endif
