/* Continues a sequence of token ids greedily, with the decoder of a saved language model and no Python.
 *
 *   tensorkiln generate hf:HuggingFaceTB/SmolLM2-135M-Instruct -o lm
 *   gcc examples/generate.c -Ilm/decoder -Llm/decoder -ldecoder -Wl,-rpath,lm/decoder -o generate
 *   ./generate lm/decoder/decoder.weights 20 504 3575 282 4649 314
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "decoder.h"

enum { THREADS = 2 };

static decoder_context *context;
static void *workspace;
static size_t workspace_size;

static void check(tensorkiln_status status) {
    if (status) {
        fprintf(stderr, "error: %s\n", context ? decoder_context_message(context) : decoder_status_message(status));
        exit(1);
    }
}

static void *allocate(size_t size) {
    void *memory = aligned_alloc(TENSORKILN_ALIGNMENT, (size / TENSORKILN_ALIGNMENT + 1) * TENSORKILN_ALIGNMENT);
    if (!memory) {
        fprintf(stderr, "error: out of memory\n");
        exit(1);
    }
    return memory;
}

static void run(const int64_t *dimensions, const void **inputs, void **outputs) {
    size_t needed;
    check(decoder_context_prepare(context, dimensions, &needed));
    if (needed > workspace_size) {
        free(workspace);
        workspace = allocate(workspace_size = needed);
    }
    check(decoder_context_run(context, inputs, outputs, workspace, workspace_size));
}

static int64_t likeliest(const float *logits, int64_t vocabulary) {
    int64_t best = 0;
    for (int64_t token = 1; token < vocabulary; token++)
        if (logits[token] > logits[best]) best = token;
    return best;
}

int main(int argc, char **argv) {
    if (argc < 4 || atoi(argv[2]) < 0) {
        fprintf(stderr, "usage: %s WEIGHTS COUNT TOKEN...\n", argv[0]);
        return 2;
    }
    int64_t length = argc - 3, total = length + atoi(argv[2]);
    int64_t *tokens = allocate(total * sizeof *tokens);
    for (int n = 0; n < length; n++) tokens[n] = atoll(argv[3 + n]);

    tensorkiln_pool *pool;
    decoder_model *model;
    check(decoder_pool_create(THREADS, &pool));
    check(decoder_model_open(argv[1], NULL, &model));
    check(decoder_context_create(model, pool, &context));

    const tensorkiln_description *about = decoder_describe();
    if (about->input_count != 1 + about->state_count) {
        fprintf(stderr, "error: this decoder needs the results of an encoder\n");
        return 1;
    }
    int64_t dimensions[about->dimension_count];
    const void *inputs[about->input_count];
    void *outputs[about->output_count];
    int count = 0, past = about->states[0]->length;
    while (strcmp(about->dimensions[count]->name, "tokens")) count++;

    /* Each cache is one buffer, with room for the whole sequence. It is both an input and an output. */
    dimensions[about->states[0]->room] = total;
    for (int n = 0; n < about->state_count; n++) {
        const tensorkiln_state *state = about->states[n];
        const tensorkiln_tensor *cache = about->inputs[state->input];
        size_t size = cache->element_size;
        for (int axis = 0; axis < cache->rank; axis++) size *= axis == state->axis ? total : cache->shape[axis];
        inputs[state->input] = outputs[state->output] = allocate(size);
    }
    int64_t vocabulary = about->outputs[0]->shape[0], chunk = about->dimensions[count]->max;
    outputs[0] = allocate(vocabulary * sizeof(float));

    /* The prompt goes in chunks, and then each new token on its own. */
    int64_t *ids = allocate(chunk * sizeof *ids);
    inputs[0] = ids;
    for (dimensions[past] = 0; length < total; dimensions[past] += dimensions[count]) {
        int64_t unread = length - dimensions[past];
        dimensions[count] = unread < chunk ? unread : chunk;
        memcpy(ids, tokens + dimensions[past], dimensions[count] * sizeof *ids);
        run(dimensions, inputs, outputs);
        if (unread <= chunk) {
            tokens[length] = likeliest(outputs[0], vocabulary);
            printf("%lld\n", (long long)tokens[length++]);
        }
    }

    for (int n = 0; n < about->output_count; n++) free(outputs[n]);
    free(ids);
    free(tokens);
    free(workspace);
    decoder_context_destroy(context);
    decoder_model_close(model);
    decoder_pool_destroy(pool);
    return 0;
}
