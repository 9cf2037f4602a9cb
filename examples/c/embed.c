/* One export for sentences of any length, on a pool of POSIX threads. With a BERT-like encoder such as MiniLM:
 *
 *   strop compile model.onnx --threads 2 -o encoder.o \
 *       --shape input_ids=1,tokens --shape attention_mask=1,tokens --shape token_type_ids=1,tokens
 *   cc -std=c11 -O2 -pthread -I. embed.c pool.c encoder.o -o embed
 *   ./embed 101 7592 2088 102
 *
 * It prints the mean of the tokens' vectors.
 */
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"
#include "pool.h"

int main(int argc, char **argv) {
    int64_t tokens = argc - 1, sizes[ENCODER_SIZES] = {[ENCODER_SIZE_TOKENS] = tokens}, shape[ENCODER_OUTPUT0_RANK];
    const char *messages[] = ENCODER_MESSAGES;

    int64_t arena_bytes = encoder_arena_bytes(sizes);
    if (arena_bytes < 0) {
        fprintf(stderr, "%s\n", messages[-arena_bytes]);
        return 2;
    }
    void *arena = aligned_alloc(ENCODER_ALIGNMENT, (size_t)arena_bytes);
    float *vectors = malloc((size_t)encoder_tensor_bytes(sizes, ENCODER_OUTPUT0_NUMBER, shape));
    int64_t *ids = calloc(3 * (size_t)tokens, sizeof *ids);
    struct pool *pool = pool_start(ENCODER_THREADS);
    if (!arena || !vectors || !ids || !pool) return 1;

    int64_t *mask = ids + tokens, *types = mask + tokens;
    for (int i = 0; i < tokens; i++) {
        ids[i] = atoll(argv[i + 1]);
        mask[i] = 1;
    }
    int32_t status = encoder_run_parallel(pool_for, pool, sizes, arena, ids, mask, types, vectors);
    pool_stop(pool);
    if (status) {
        fprintf(stderr, "%s\n", messages[status]);
        return 2;
    }
    for (int64_t channel = 0; channel < shape[2]; channel++) {
        float sum = 0;
        for (int i = 0; i < tokens; i++) sum += vectors[i * shape[2] + channel];
        printf("%.6f\n", sum / (float)tokens);
    }
    return 0;
}
