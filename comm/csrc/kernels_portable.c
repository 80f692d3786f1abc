/* Plain C11, vectorised by the compiler for the baseline of the machine (NEON on Arm). */
#include "floats.h"
#include "fold.h"

INLINE void copy_block(char *to, const char *from) { memcpy(to, from, BLOCK); }

#define TABLE portable_kernels
#include "kernels.h"
