/* Chooses the kernels for this CPU, and runs them on vectors of any length. */
#include "reduce/reduce.h"

#include <string.h>

extern KernelTable portable_kernels, avx2_kernels, avx512_kernels;

static KernelTable *kernels = &portable_kernels;
static const char *kernels_name = "portable";

size_t item_size(int dtype) {
    static const unsigned char sizes[DTYPE_LIMIT] = {
        [FLOAT64] = 8, 4, 2, 2, 1, 1, [INT64] = 8, 4, 2, 1, [UINT64] = 8, 4, 2, 1, [BOOL] = 1, [COMPLEX64] = 8, 16,
    };
    return sizes[dtype];
}

bool can_reduce(int dtype, int op) {
    if (dtype < 0 || dtype >= DTYPE_LIMIT || op < 0 || op >= OP_LIMIT)
        return false;
    if (op == MEAN)
        return (dtype < INT64 || dtype >= COMPLEX64) && portable_kernels[dtype][SUM];
    return portable_kernels[dtype][op];
}

void reduce(Reduction how, char *const *outs, int n_outs, const char *const *ins, int n_ins, size_t nbytes) {
    Kernel *kernel = (*kernels)[how.dtype][how.op == MEAN ? SUM : how.op];
    size_t rest = nbytes % BLOCK, whole = nbytes - rest;
    if (whole)
        kernel(outs, n_outs, ins, n_ins, whole, how.divisor);
    if (!rest)
        return;

    /* The tail is padded to a block, so every position goes through the same instructions. */
    char padded[n_ins][BLOCK], *result = padded[0];
    const char *tails[n_ins];
    for (int k = 0; k < n_ins; k++) {
        static const char zeros[BLOCK];
        memcpy(padded[k], zeros, BLOCK);
        tails[k] = memcpy(padded[k], ins[k] + whole, rest);
    }
    kernel(&result, 1, tails, n_ins, BLOCK, how.divisor);
    for (int k = 0; k < n_outs; k++)
        memcpy(outs[k] + whole, result, rest);
}

bool select_kernels(const char *name) {
    const struct {
        const char *name;
        KernelTable *table;
        bool runs;
    } choices[] = {
#ifdef __x86_64__
        {"avx512", &avx512_kernels,
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl")},
        {"avx2", &avx2_kernels, __builtin_cpu_supports("avx2")}, /* every AVX2 CPU has F16C */
#endif
        {"portable", &portable_kernels, true},
    };
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++)
        if (choices[i].runs && (!name || !strcmp(name, choices[i].name))) {
            kernels = choices[i].table;
            kernels_name = choices[i].name;
            return true;
        }
    return false;
}

const char *selected_kernels(void) { return kernels_name; }
