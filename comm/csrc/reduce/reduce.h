/* Element-wise reduction of several vectors, in the order given. Nothing in reduce/ knows Python or
 * shared memory. */
#ifndef REDUCE_REDUCE_H
#define REDUCE_REDUCE_H

#include <stdbool.h>
#include <stddef.h>

/* The ids of the message header. */
enum {
    FLOAT64 = 0, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2,
    INT64 = 10, INT32, INT16, INT8,
    UINT64 = 20, UINT32, UINT16, UINT8,
    BOOL = 30,
    COMPLEX64 = 40, COMPLEX128,
    DTYPE_LIMIT
};
enum { SUM, PROD, MIN, MAX, MEAN, OP_LIMIT };

/* Kernels work on whole blocks of this many bytes, a multiple of every item size. */
enum { BLOCK = 128 };

typedef struct {
    int dtype, op;
    int divisor; /* the float result is divided by this before it is rounded */
} Reduction;

typedef void Kernel(char *const *outs, int n_outs, const char *const *ins, int n_ins, size_t nbytes,
                    int divisor);
typedef Kernel *const KernelTable[DTYPE_LIMIT][MEAN];

size_t item_size(int dtype);
bool can_reduce(int dtype, int op);

/* Writes ins[0] op ins[1] op ... to every output. An output may be one of the inputs. */
void reduce(Reduction how, char *const *outs, int n_outs, const char *const *ins, int n_ins, size_t nbytes);

/* Selects "avx512", "avx2" or "portable" kernels, or the widest for NULL. False if the CPU lacks them. */
bool select_kernels(const char *name);
const char *selected_kernels(void);

#endif
