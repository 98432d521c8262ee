// A small network on ggml's scheduler, for what whisper.cpp cannot be made to do. It needs no header.
// usage: program GRAPHS [random | registry]
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WIDTH = 64, LAYERS = 3, SIZE = WIDTH * WIDTH, CPU_DEVICE = 0 };
struct settings { size_t size; void *memory; bool holds_no_data; };

void *ggml_init(struct settings), *ggml_new_tensor_2d(void *, int, int64_t, int64_t), *ggml_new_graph(void *);
void *ggml_mul_mat(void *, void *, void *), *ggml_norm(void *, void *, float), *ggml_tanh(void *, void *);
void *ggml_backend_dev_get(size_t), *ggml_backend_reg_by_name(const char *), *ggml_backend_reg_dev_get(void *, size_t);
void *ggml_backend_dev_init(void *, const char *), *ggml_backend_alloc_ctx_tensors(void *, void *);
void *ggml_backend_sched_new(void **, void **, int, size_t, bool, bool);
void ggml_backend_load_all(void), ggml_set_input(void *), ggml_build_forward_expand(void *, void *);
void ggml_backend_tensor_set(void *, const void *, size_t, size_t), ggml_backend_sched_reset(void *);
size_t ggml_backend_dev_count(void);
int ggml_backend_dev_type(void *), ggml_backend_sched_graph_compute(void *, void *);
bool ggml_backend_sched_alloc_graph(void *, void *);

static void fill(void *tensor, float scale) {
    float values[SIZE];
    for (int n = 0; n < SIZE; n++) values[n] = scale * (drand48() - 0.5);
    ggml_backend_tensor_set(tensor, values, 0, sizeof values);
}

int main(int count, char **words) {
    const char *mode = count > 2 ? words[2] : "";
    void *backends[2], *weights[LAYERS];
    int used = 0;
    ggml_backend_load_all();
    if (!strcmp(mode, "registry"))  // It asks for BLAS by name, past the list of devices.
        backends[used++] = ggml_backend_dev_init(ggml_backend_reg_dev_get(ggml_backend_reg_by_name("BLAS"), 0), NULL);
    for (size_t n = 0; n < ggml_backend_dev_count(); n++)
        if (ggml_backend_dev_type(ggml_backend_dev_get(n)) == CPU_DEVICE)
            backends[used++] = ggml_backend_dev_init(ggml_backend_dev_get(n), NULL);
    void *scheduler = ggml_backend_sched_new(backends, NULL, used, 2048, false, true);
    void *stored = ggml_init((struct settings){1 << 20, NULL, true});
    for (int n = 0; n < LAYERS; n++) weights[n] = ggml_new_tensor_2d(stored, 0, WIDTH, WIDTH);
    ggml_backend_alloc_ctx_tensors(stored, backends[used - 1]);
    for (int n = 0; n < LAYERS; n++) fill(weights[n], 0.3);
    if (!strcmp(mode, "random")) srand48(getpid());
    for (int left = atoi(words[1]); left > 0; left--) {
        void *context = ggml_init((struct settings){1 << 20, NULL, true}), *graph = ggml_new_graph(context);
        void *input = ggml_new_tensor_2d(context, 0, WIDTH, WIDTH), *x = input;
        ggml_set_input(input);
        for (int n = 0; n < LAYERS; n++)  // Each norm has its own epsilon, by which a kernel can tell it.
            x = ggml_tanh(context, ggml_mul_mat(context, weights[n], ggml_norm(context, x, 1e-6 * (n + 1))));
        ggml_build_forward_expand(graph, x);
        ggml_backend_sched_reset(scheduler);
        ggml_backend_sched_alloc_graph(scheduler, graph);
        fill(input, 1);
        ggml_backend_sched_graph_compute(scheduler, graph);
    }
}
