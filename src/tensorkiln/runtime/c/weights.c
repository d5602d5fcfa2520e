/* The weights file as constant data. The build may say where that file is. */
#ifndef TK_WEIGHTS_FILE
#define TK_WEIGHTS_FILE "NAME.weights"
#endif

#if defined(__wasm__)

_Alignas(64) const unsigned char NAME_embedded_weights[] = {
#embed TK_WEIGHTS_FILE
};

#else /* Older compilers have no #embed, and an assembler is quicker at this. */

#if defined(__APPLE__)
#define TK_LABEL "_NAME_embedded_weights"
#define TK_SECTION ".const\n.private_extern " TK_LABEL
#elif defined(_WIN32)
#define TK_LABEL "NAME_embedded_weights"
#define TK_SECTION ".section .rdata,\"dr\""
#else
#define TK_LABEL "NAME_embedded_weights"
#define TK_SECTION ".section .rodata\n.hidden " TK_LABEL
#endif

__asm__(TK_SECTION "\n.globl " TK_LABEL "\n.balign 64\n" TK_LABEL ":\n.incbin \"" TK_WEIGHTS_FILE "\"\n.text");

#endif
