// Runs under qemu. For each call on its input, it calls a kernel and sends back the memory that came with the call.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

// On Arm Linux, floats and integers are passed apart, so one prototype fits every kernel.
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]
#define TYPES(t) t, t, t, t, t, t, t, t
typedef void Kernel(TYPES(float), TYPES(int64_t), TYPES(int64_t), TYPES(int64_t), TYPES(int64_t), TYPES(int64_t),
                    TYPES(int64_t));

int main(int count, char **arguments) {
    struct { char name[64]; float floats[8]; int64_t words[48], start, size; } call;
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    while (fread(&call, sizeof call, 1, stdin)) {
        void *memory = mmap((void *)call.start, call.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory != (void *)call.start || !fread(memory, call.size, 1, stdin)) return 1;
        ((Kernel *)dlsym(library, call.name))(EIGHT(call.floats, 0), EIGHT(call.words, 0), EIGHT(call.words, 8),
                                              EIGHT(call.words, 16), EIGHT(call.words, 24), EIGHT(call.words, 32),
                                              EIGHT(call.words, 40));
        fwrite(memory, call.size, 1, stdout);
        fflush(stdout);
        munmap(memory, call.size);
    }
}
