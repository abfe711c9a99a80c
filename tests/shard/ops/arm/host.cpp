// Runs under QEMU, and calls a library of the kernels for emulation.py: `host LIBRARY MEMORY_DESCRIPTOR`.
//
// A request is a line with a command or a function's name, and three numbers. Each gets one line in reply.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
    const int memory = std::atoi(arguments[2]);

    char name[64];
    for (long a, b, c; std::scanf("%63s %ld %ld %ld", name, &a, &b, &c) == 4; std::fflush(stdout)) {
        void* const address = reinterpret_cast<void*>(a);
        if (!std::strcmp(name, "map")) {  // `b` bytes of the file, where the offset is the address
            const void* mapped = mmap(address, b, PROT_READ | PROT_WRITE, MAP_SHARED, memory, a);
            std::printf("%ld\n", reinterpret_cast<long>(mapped));
        } else if (!std::strcmp(name, "text")) {
            std::puts(static_cast<const char*>(address));
        } else if (!std::strcmp(name, "word")) {
            std::printf("%ld\n", *static_cast<const long*>(address));
        } else {  // Arguments and results are all in integer registers, so one signature fits every export.
            std::printf("%ld\n", reinterpret_cast<long (*)(long, long, long)>(dlsym(library, name))(a, b, c));
        }
    }
}
