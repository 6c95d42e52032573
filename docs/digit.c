/* Name the digit in a WAV file of 16 bits and one channel at 8 kHz, on a little-endian machine. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "digits.h"

int main(int argc, char **argv)
{
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    struct { char name[4]; uint32_t size; } chunk = {"RIFF", 12};
    int16_t samples[DIGITS_INPUTS];
    float x[DIGITS_INPUTS], y[DIGITS_OUTPUTS] = {0};
    digits_state state;
    int best = 0;

    while (memcmp(chunk.name, "data", 4)) /* Skip each chunk before the samples. */
        if (!file || fseek(file, (chunk.size + 1) / 2 * 2, SEEK_CUR) || !fread(&chunk, 8, 1, file)) {
            fputs("Give the name of a WAV file.\n", stderr);
            return 1;
        }
    digits_reset(&state);
    for (; chunk.size >= sizeof samples && fread(samples, sizeof samples, 1, file); chunk.size -= sizeof samples) {
        for (int i = 0; i < DIGITS_INPUTS; i++) x[i] = samples[i] / 32768.0f;
        digits_step(&state, x, y);
    }
    for (int i = 1; i < DIGITS_OUTPUTS; i++) best = y[i] > y[best] ? i : best;
    printf("%d (%.2f)\n", best, (double)y[best]);
    return 0;
}
