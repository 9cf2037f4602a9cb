/* Two exported models in one program, sharing one arena of exactly the stated size. From this folder:
 *
 *   strop compile ../digits/digits_int8.tflite -o small.o
 *   strop compile ../digits/digits_float32.tflite -o libexact.a
 *   cc -std=c11 -Wall -Wextra -pedantic -Werror -I. classify.c small.o libexact.a -o classify
 *   ./classify < ../digits/seven.pgm
 */
#include <stdio.h>

#include "libexact.h"
#include "small.h"

#define ARENA_BYTES (SMALL_ARENA_BYTES > EXACT_ARENA_BYTES ? SMALL_ARENA_BYTES : EXACT_ARENA_BYTES)

static _Alignas(SMALL_ALIGNMENT) unsigned char arena[ARENA_BYTES];

static void report(const char *model, const float *scores) {
    int best = 0;
    for (int i = 1; i < EXACT_OUTPUT0_ELEMENTS; i++)
        if (scores[i] > scores[best]) best = i;
    printf("%s: %d (%.2f)\n", model, best, scores[best]);
}

int main(void) {
    float pixels[EXACT_INPUT0_ELEMENTS], scores[EXACT_OUTPUT0_ELEMENTS];
    int8_t stored_pixels[SMALL_INPUT0_ELEMENTS], stored_scores[SMALL_OUTPUT0_ELEMENTS];

    int width, height, white, level;
    if (scanf("P2 %d %d %d", &width, &height, &white) != 3 || width != 16 || height != 16 || white < 1) {
        fputs("expected a 16x16 plain PGM image on standard input\n", stderr);
        return 2;
    }
    for (int i = 0; i < EXACT_INPUT0_ELEMENTS; i++) {
        if (scanf("%d", &level) != 1 || level < 0 || level > white) return 2;
        pixels[i] = (float)level / (float)white;
        stored_pixels[i] = (int8_t)((int)(pixels[i] / SMALL_INPUT0_SCALE + 0.5f) + SMALL_INPUT0_ZERO_POINT);
    }

    if (exact_run(arena, pixels, scores)) return 1;
    report("float32", scores);

    if (small_run(arena, stored_pixels, stored_scores)) return 1;
    for (int i = 0; i < SMALL_OUTPUT0_ELEMENTS; i++)
        scores[i] = SMALL_OUTPUT0_SCALE * (float)(stored_scores[i] - SMALL_OUTPUT0_ZERO_POINT);
    report("int8", scores);
    return 0;
}
