// Copies a list of ranges, as a GPU's batched copy does. A second thread takes half of a long list.
#include <pthread.h>
#include <string.h>

struct ranges {
    void **to, **from;
    size_t *sizes, count;
};

static void *copy_each(void *given) {
    struct ranges *ranges = given;
    for (size_t at = 0; at < ranges->count; at++)
        memcpy(ranges->to[at], ranges->from[at], ranges->sizes[at]);
    return NULL;
}

void copy(void **to, void **from, size_t *sizes, size_t count) {
    size_t half = count / 2, bytes = 0;
    for (size_t at = 0; at < count; at++)
        bytes += sizes[at];
    struct ranges first = {to, from, sizes, half};
    struct ranges second = {to + half, from + half, sizes + half, count - half};
    pthread_t thread;
    int shared = bytes > 8 << 20 && !pthread_create(&thread, NULL, copy_each, &second);
    copy_each(&first);
    if (shared)
        pthread_join(thread, NULL);
    else
        copy_each(&second);
}
