// Preloaded into a program that is linked to ggml. It stops before and after each graph node, and
// serves the requests of child.py over a socket. It needs no ggml header.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TENSOR_BYTES = 336, NAME_OFFSET = 256, TEXT_BYTES = 64, LONG_TEXT_BYTES = 4096 };
enum { CPU_DEVICE = 0, FLOAT32_PRECISION = 10, MOST_DEVICES = 64 };

struct message { uint64_t kind, tensor; };

static int channel = -2;  // -2 until the first graph, and -1 where nobody listens.
static bool is_counting;  // Only the end of each graph is told.
static void *scheduler;
static __thread bool is_listing;  // ggml checks an index against the count, which must be its own.

struct search { const char *name; void *found; };

static int look_in(struct dl_phdr_info *library, size_t size, void *data) {
    struct search *search = data;
    if (!strstr(library->dlpi_name, "/libggml")) return 0;
    void *handle = dlopen(library->dlpi_name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle) search->found = dlsym(handle, search->name);
    return search->found != NULL;
}

// RTLD_NEXT does not see a ggml that the program opened itself.
static void *real(const char *name) {
    struct search search = {name, dlsym(RTLD_NEXT, name)};
    if (!search.found) dl_iterate_phdr(look_in, &search);
    if (!search.found) {
        fprintf(stderr, "this ggml has no %s\n", name);
        _exit(125);
    }
    return search.found;
}

#define GGML(result, name, ...) ((result (*)(__VA_ARGS__))real("ggml_" name))

static const char *device_name(void *device) {
    return GGML(const char *, "backend_dev_name", void *)(device);
}

static void *any_device(size_t index) {
    is_listing = true;
    void *device = GGML(void *, "backend_dev_get", size_t)(index);
    is_listing = false;
    return device;
}

// The CPU, and the first device whose name starts as asked. With nothing asked, all of them.
static size_t visible(void **devices) {
    const char *wanted = getenv("FIRSTFAULT_GGML_DEVICE");
    size_t count = 0, all = GGML(size_t, "backend_dev_count", void)();
    bool is_found = false;
    for (size_t n = 0; n < all && count < MOST_DEVICES; n++) {
        void *device = any_device(n);
        bool is_wanted = wanted && !is_found && !strncasecmp(device_name(device), wanted, strlen(wanted));
        is_found |= is_wanted;
        if (!wanted || is_wanted || GGML(int, "backend_dev_type", void *)(device) == CPU_DEVICE)
            devices[count++] = device;
    }
    return count;
}

size_t ggml_backend_dev_count(void) {
    void *devices[MOST_DEVICES];
    return is_listing ? GGML(size_t, "backend_dev_count", void)() : visible(devices);
}

void *ggml_backend_dev_get(size_t index) {
    void *devices[MOST_DEVICES];
    return index < visible(devices) ? devices[index] : NULL;
}

// If firstfault has gone, nobody is waiting for this program's result.
static void move(void *data, size_t size, bool is_sent) {
    for (char *at = data; size;) {
        ssize_t done = is_sent ? send(channel, at, size, MSG_NOSIGNAL) : recv(channel, at, size, 0);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) _exit(125);
        at += done, size -= done;
    }
}

static void send_text(const char *text, size_t room) {
    char padded[LONG_TEXT_BYTES] = {0};
    strncpy(padded, text ? text : "", room - 1);
    move(padded, room, true);
}

static void describe(void *tensor) {
    uint64_t size = GGML(size_t, "nbytes", void *)(tensor);
    void *backend = GGML(void *, "backend_sched_get_tensor_backend", void *, void *)(scheduler, tensor);
    move(tensor, TENSOR_BYTES, true);
    move(&size, sizeof size, true);
    send_text(GGML(const char *, "op_desc", void *)(tensor), TEXT_BYTES);
    send_text(GGML(const char *, "type_name", int)(*(int *)tensor), TEXT_BYTES);
    send_text(backend ? GGML(const char *, "backend_name", void *)(backend) : "", TEXT_BYTES);
}

static void transfer(char request, void *tensor) {
    size_t size = GGML(size_t, "nbytes", void *)(tensor);
    uint64_t *data = calloc(size / 8 + 1, 8), hash = 0;
    if (!data) _exit(125);
    if (request == 'W') {
        move(data, size, false);
        GGML(void, "backend_tensor_set", void *, void *, size_t, size_t)(tensor, data, 0, size);
    } else {
        GGML(void, "backend_tensor_get", void *, void *, size_t, size_t)(tensor, data, 0, size);
    }
    if (request == 'R') move(data, size, true);
    if (request == 'H') {
        for (size_t n = 0; n <= size / 8; n++) hash = (hash ^ hash >> 29 ^ data[n]) * 0x100000001b3;
        move(&hash, sizeof hash, true);
    }
    free(data);
}

static void widen(void *tensor) {
    bool is_product = !strcmp(GGML(const char *, "op_desc", void *)(tensor), "MUL_MAT");
    void (*set)(void *, int) = real(is_product ? "ggml_mul_mat_set_prec" : "ggml_flash_attn_ext_set_prec");
    set(tensor, FLOAT32_PRECISION);
}

static void greet(void *tensor) {
    char names[LONG_TEXT_BYTES] = "";
    for (size_t n = 0, all = GGML(size_t, "backend_dev_count", void)(); n < all; n++) {
        size_t used = strlen(names);
        void *device = any_device(n);
        snprintf(names + used, sizeof names - used, "%s\n", device_name(device));
    }
    Dl_info library = {0};
    dladdr(real("ggml_nbytes"), &library);
    uint64_t fits = GGML(char *, "get_name", void *)(tensor) - (char *)tensor == NAME_OFFSET;
    move(&fits, sizeof fits, true);
    send_text(names, LONG_TEXT_BYTES);
    send_text(library.dli_fname, LONG_TEXT_BYTES);
}

static void stop_at(char event, void *tensor) {
    struct message message = {event, (uintptr_t)tensor};
    if (!is_counting || !tensor) move(&message, sizeof message, true);
    while (!is_counting) {
        move(&message, sizeof message, false);
        void *subject = (void *)(uintptr_t)message.tensor;
        switch (message.kind) {
        case 'C': return;
        case 'F': is_counting = true; return;
        case 'G': greet(subject); break;
        case 'D': describe(subject); break;
        case 'P': widen(subject); break;
        default: transfer(message.kind, subject);
        }
    }
}

static bool on_node(void *tensor, bool is_before, void *user) {
    stop_at(is_before ? 'B' : 'A', tensor);
    return !is_before || !is_counting;
}

static int compute(const char *name, void *sched, void *graph) {
    static __thread bool is_inside;  // The waiting form calls the other.
    int (*run)(void *, void *) = real(name);
    if (channel == -2) channel = getenv("FIRSTFAULT_GGML_SOCKET") ? atoi(getenv("FIRSTFAULT_GGML_SOCKET")) : -1;
    if (is_inside || channel < 0) return run(sched, graph);
    void (*hook)(void *, void *, void *) = real("ggml_backend_sched_set_eval_callback");
    is_inside = true, scheduler = sched;
    if (!is_counting) hook(sched, on_node, NULL);
    int status = run(sched, graph);
    hook(sched, NULL, NULL);
    stop_at('E', NULL);
    is_inside = false;
    return status;
}

int ggml_backend_sched_graph_compute(void *sched, void *graph) {
    return compute("ggml_backend_sched_graph_compute", sched, graph);
}

int ggml_backend_sched_graph_compute_async(void *sched, void *graph) {
    return compute("ggml_backend_sched_graph_compute_async", sched, graph);
}
