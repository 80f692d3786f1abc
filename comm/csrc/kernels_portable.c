/* Plain C11, vectorised by the compiler for the baseline of the machine (NEON on Arm). */
#include "floats.h"
#include "fold.h"

#define TABLE portable_kernels
#include "kernels.h"
