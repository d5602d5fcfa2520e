
/* The DSP extension widens every other byte of a word, and multiplies the halves of two. */
#include <arm_acle.h>
#define TK_ODD_BYTES(word) ((uint32_t)(word) >> 8 | (uint32_t)(word) << 24)
#ifdef __ARM_FEATURE_MVE
typedef int32_t tk_words __attribute__((vector_size(16)));
#endif
