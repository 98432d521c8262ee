// A second backend's NORM, put into the real CPU one where that is the candidate, or is replayed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void ggml_compute_forward_norm(int *thread, char *node) {
    ((void (*)(void *, void *))dlsym(RTLD_NEXT, "ggml_compute_forward_norm"))(thread, node);
    const char *device = getenv("FIRSTFAULT_GGML_DEVICE"), *fault = getenv("KERNEL_FAULT");
    if (device && strcmp(device, "cpu")) return;
    float *result = *(float **)(node + 248), *operand = *(float **)(*(char **)(node + 152) + 248);
    int layer = *(float *)(node + 84) * 1e6 - 0.5;
    // Each layer is wrong by more than rounding, and only the second by enough to matter.
    float gain = layer == 1 ? 2 : 1.001;
    if (!strcmp(fault, "race")) srand48(getpid()), gain = 1;
    // Rows are dealt out to the threads in turn, and this one touches only its own.
    for (int row = thread[0]; row < 64; row += thread[1])
        for (int n = 64 * row; n < 64 * row + 64; n++) {
            if (!strcmp(fault, "race")) result[n] += drand48() - 0.5;
            (strcmp(fault, "operand") ? result : operand)[n] *= gain;
        }
}
