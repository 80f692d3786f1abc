/* The kernels, written once and compiled for each vector width. The including file defines TABLE.
 *
 * A format `f` has load_f, which spreads a block over an array of accumulators in any order, and
 * store_f, which undoes that. Loops have constant bounds, so the accumulators stay in registers. */
#include "reduce/floats.h"
#include "reduce/reduce.h"

#define PLAIN_FORMAT(format, Item)                                                                 \
    INLINE void load_##format(Item *lanes, const char *block) {                                    \
        for (size_t i = 0; i < BLOCK / sizeof(Item); i++)                                          \
            memcpy(lanes + i, block + i * sizeof(Item), sizeof(Item));                             \
    }                                                                                              \
    INLINE void store_##format(char *block, const Item *lanes) {                                   \
        for (size_t i = 0; i < BLOCK / sizeof(Item); i++)                                          \
            memcpy(block + i * sizeof(Item), lanes + i, sizeof(Item));                             \
    }

#define NARROW_FORMAT(format, Item, e, m, infinities)                                              \
    INLINE void load_##format(float *lanes, const char *block) {                                   \
        Item items[BLOCK / sizeof(Item)];                                                          \
        memcpy(items, block, BLOCK);                                                               \
        for (size_t i = 0; i < BLOCK / sizeof(Item); i++)                                          \
            lanes[i] = widen(items[i], e, m, infinities);                                          \
    }                                                                                              \
    INLINE void store_##format(char *block, const float *lanes) {                                  \
        Item items[BLOCK / sizeof(Item)];                                                          \
        for (size_t i = 0; i < BLOCK / sizeof(Item); i++)                                          \
            items[i] = (Item)narrow(lanes[i], e, m, infinities);                                   \
        memcpy(block, items, BLOCK);                                                               \
    }

NARROW_FORMAT(e4m3, uint8_t, 4, 3, false)
NARROW_FORMAT(e5m2, uint8_t, 5, 2, true)
#ifndef HARDWARE_FLOAT16
NARROW_FORMAT(f16, uint16_t, 5, 10, true)
#endif

/* Even and odd items go to separate lanes, which needs no shuffle. */
INLINE void load_bf16(float *lanes, const char *block) {
    for (size_t i = 0; i < BLOCK / 4; i++) {
        uint32_t pair;
        memcpy(&pair, block + 4 * i, 4);
        lanes[i] = float_of(pair << 16);
        lanes[BLOCK / 4 + i] = float_of(pair & 0xffff0000);
    }
}

INLINE void store_bf16(char *block, const float *lanes) {
    for (size_t i = 0; i < BLOCK / 4; i++) {
        uint32_t pair = round_to_bfloat16(lanes[i]) >> 16;
        pair |= round_to_bfloat16(lanes[BLOCK / 4 + i]) & 0xffff0000;
        memcpy(block + 4 * i, &pair, 4);
    }
}

/* Another core's lines come slowly, and the hardware does not fetch them far enough ahead. */
#define AHEAD 2048

INLINE void prefetch_block(const char *block) {
#ifdef __GNUC__
    __builtin_prefetch(block);
    __builtin_prefetch(block + BLOCK / 2);
#endif
    (void)block;
}

#define EACH(statement) for (size_t i = 0; i < LANES; i++) statement
#define ADD EACH(a[i] += b[i])
#define MULTIPLY EACH(a[i] *= b[i])
#define WRAPPING_MULTIPLY EACH(a[i] *= 1u * b[i]) /* 1u: narrow types would promote to signed int */
#define LEAST EACH(a[i] = a[i] < b[i] ? a[i] : b[i])
#define GREATEST EACH(a[i] = a[i] > b[i] ? a[i] : b[i])
#define LEAST_OR_NAN EACH(a[i] = ((a[i] < b[i]) | (a[i] != a[i])) ? a[i] : b[i])
#define GREATEST_OR_NAN EACH(a[i] = ((a[i] > b[i]) | (a[i] != a[i])) ? a[i] : b[i])

/* Two inputs get a loop of their own, which keeps its pointers in registers. */
#define KERNEL(name, format, Lane, item_bytes, combine, divides)                                   \
    INLINE void name##_blocks(char *const *outs, int n_outs, const char *const *ins, int n_ins,    \
                              size_t nbytes, int divisor) {                                        \
        enum { LANES = BLOCK / item_bytes };                                                       \
        for (size_t at = 0; at < nbytes; at += BLOCK) {                                            \
            Lane a[LANES], b[LANES];                                                               \
            size_t ahead = at + AHEAD < nbytes ? at + AHEAD : at;                                  \
            prefetch_block(ins[0] + ahead);                                                        \
            load_##format(a, ins[0] + at);                                                         \
            for (int k = 1; k < n_ins; k++) {                                                      \
                prefetch_block(ins[k] + ahead);                                                    \
                load_##format(b, ins[k] + at);                                                     \
                combine;                                                                           \
            }                                                                                      \
            if (divides && divisor != 1)                                                           \
                EACH(a[i] /= divisor);                                                             \
            store_##format(outs[0] + at, a);                                                       \
            for (int k = 1; k < n_outs; k++)                                                       \
                store_##format(outs[k] + at, a);                                                   \
        }                                                                                          \
    }                                                                                              \
    static void name(char *const *outs, int n_outs, const char *const *ins, int n_ins,             \
                     size_t nbytes, int divisor) {                                                 \
        char *two_outs[] = {outs[0], outs[n_outs > 1]};                                            \
        const char *two_ins[] = {ins[0], ins[n_ins > 1]};                                          \
        if (n_ins != 2 || n_outs > 2)                                                              \
            name##_blocks(outs, n_outs, ins, n_ins, nbytes, divisor);                              \
        else if (divides && divisor != 1)                                                          \
            name##_blocks(two_outs, 1 + (n_outs > 1), two_ins, 2, nbytes, divisor);                \
        else                                                                                       \
            name##_blocks(two_outs, 1 + (n_outs > 1), two_ins, 2, nbytes, 1);                      \
    }

#define FLOAT_KERNELS(format, Lane, item_bytes)                                                    \
    KERNEL(sum_##format, format, Lane, item_bytes, ADD, true)                                      \
    KERNEL(prod_##format, format, Lane, item_bytes, MULTIPLY, false)                               \
    KERNEL(min_##format, format, Lane, item_bytes, LEAST_OR_NAN, false)                            \
    KERNEL(max_##format, format, Lane, item_bytes, GREATEST_OR_NAN, false)

/* Signed sums and products are the unsigned ones, which wrap. */
#define INTEGER_KERNELS(bits)                                                                      \
    PLAIN_FORMAT(u##bits, uint##bits##_t)                                                          \
    PLAIN_FORMAT(i##bits, int##bits##_t)                                                           \
    KERNEL(sum_u##bits, u##bits, uint##bits##_t, (bits / 8), ADD, false)                           \
    KERNEL(prod_u##bits, u##bits, uint##bits##_t, (bits / 8), WRAPPING_MULTIPLY, false)            \
    KERNEL(min_u##bits, u##bits, uint##bits##_t, (bits / 8), LEAST, false)                         \
    KERNEL(max_u##bits, u##bits, uint##bits##_t, (bits / 8), GREATEST, false)                      \
    KERNEL(min_i##bits, i##bits, int##bits##_t, (bits / 8), LEAST, false)                          \
    KERNEL(max_i##bits, i##bits, int##bits##_t, (bits / 8), GREATEST, false)

/* GCC 12 fuses a complex product's multiplies and adds even under -ffp-contract=off. */
#ifdef __GNUC__
#define KEEP_ROUNDED(products) __asm__("" : "+m"(products))
#else
#define KEEP_ROUNDED(products)
#endif

#define COMPLEX_KERNEL(name, format, Part)                                                         \
    INLINE void multiply_##format(Part *a, const Part *b) {                                        \
        enum { LANES = BLOCK / sizeof(Part) };                                                     \
        Part products[2][LANES];                                                                   \
        EACH(products[0][i] = a[i] * b[i]);                                                        \
        EACH(products[1][i] = a[i] * b[i ^ 1]);                                                    \
        KEEP_ROUNDED(products);                                                                    \
        for (size_t i = 0; i < LANES; i += 2) {                                                    \
            a[i] = products[0][i] - products[0][i + 1];                                            \
            a[i + 1] = products[1][i] + products[1][i + 1];                                        \
        }                                                                                          \
    }                                                                                              \
    KERNEL(name, format, Part, sizeof(Part), multiply_##format(a, b), false)

PLAIN_FORMAT(f64, double)
PLAIN_FORMAT(f32, float)
FLOAT_KERNELS(f64, double, 8)
FLOAT_KERNELS(f32, float, 4)
FLOAT_KERNELS(f16, float, 2)
FLOAT_KERNELS(bf16, float, 2)
FLOAT_KERNELS(e4m3, float, 1)
FLOAT_KERNELS(e5m2, float, 1)
INTEGER_KERNELS(64)
INTEGER_KERNELS(32)
INTEGER_KERNELS(16)
INTEGER_KERNELS(8)
COMPLEX_KERNEL(prod_c64, f32, float)
COMPLEX_KERNEL(prod_c128, f64, double)

#define ROW(arithmetic, order) {sum_##arithmetic, prod_##arithmetic, min_##order, max_##order}

KernelTable TABLE = {
    [FLOAT64] = ROW(f64, f64),         [FLOAT32] = ROW(f32, f32),
    [FLOAT16] = ROW(f16, f16),         [BFLOAT16] = ROW(bf16, bf16),
    [FLOAT8_E4M3FN] = ROW(e4m3, e4m3), [FLOAT8_E5M2] = ROW(e5m2, e5m2),
    [INT64] = ROW(u64, i64),           [UINT64] = ROW(u64, u64),
    [INT32] = ROW(u32, i32),           [UINT32] = ROW(u32, u32),
    [INT16] = ROW(u16, i16),           [UINT16] = ROW(u16, u16),
    [INT8] = ROW(u8, i8),              [UINT8] = ROW(u8, u8),
    [COMPLEX64] = {sum_f32, prod_c64}, [COMPLEX128] = {sum_f64, prod_c128},
    [BOOL] = {[MIN] = min_u8, [MAX] = max_u8},
};
