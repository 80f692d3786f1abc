/* Plain C11, vectorised by the compiler for the baseline of the machine (NEON on Arm). */
#include "reduce/floats.h"
#include "reduce/reduce.h"

#define TABLE portable_kernels
#include "reduce/kernels.h"
