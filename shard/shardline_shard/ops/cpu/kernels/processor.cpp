// A library of its own, built without any instruction set's flags, so that it loads on every processor.

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "The kernels rely on exact rounding, infinities and NaNs. Take -ffast-math and -Ofast out of SHARDLINE_CXXFLAGS."
#endif

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
}

static bool has_dot() { return has("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm_and_bf16() { return has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16"); }
#elif defined(__aarch64__)
#include <sys/auxv.h>

// HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16. Older C libraries do not name them.
constexpr unsigned long DOT = 1 << 20, I8MM = 1 << 13, BF16 = 1 << 14;

static bool has_dot() { return getauxval(AT_HWCAP) & DOT; }
static bool has_i8mm_and_bf16() { return (getauxval(AT_HWCAP2) & (I8MM | BF16)) == (I8MM | BF16); }
#endif

// The instruction sets that this processor runs, best first.
extern "C" __attribute__((visibility("default"))) const char* instruction_sets() {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    if (!(HAS("avx2") && HAS("fma"))) return "portable";
    if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return "avx2 portable";
    if (!HAS("avx512vnni")) return "avx512 avx2 portable";
    if (!HAS("avx512bf16")) return "avx512_vnni avx512 avx2 portable";
    return "avx512_bf16 avx512_vnni avx512 avx2 portable";
#elif defined(__aarch64__)
    if (!has_dot()) return "neon portable";
    if (!has_i8mm_and_bf16()) return "neon_dot neon portable";
    return "neon_bf16 neon_dot neon portable";
#else
    return "portable";
#endif
}
