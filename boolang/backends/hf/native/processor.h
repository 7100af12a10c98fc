/* Which builds of the kernel this processor and its system can run. */
#if defined __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <unistd.h>
#endif

enum { GENERIC, NEON, AVX2, AVXVNNI, AVX512, AMX }; /* in the order of builds.py */

#define HAS(word, flags) (((word) & (flags)) == (flags))

static int runs_here(int build) {
    if (build == GENERIC) return 1;
#if defined __x86_64__
    unsigned a, b, c, d, saved; /* the last says which registers the system saves */
    const unsigned fma = 1 << 12, xgetbv = 1 << 27, f16c = 1 << 29, avx2 = 1 << 5;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !HAS(c, fma | xgetbv | f16c)) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !HAS(b, avx2) || !HAS(saved, 0x6)) return 0;
    const unsigned f_dq_bw_vl = 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31, vnni = 1 << 11;
    const int has_avx512 = HAS(b, f_dq_bw_vl) && HAS(c, vnni) && HAS(saved, 0xe0);
    if (build == AVXVNNI) return a && __get_cpuid_count(7, 1, &a, &b, &c, &d) && HAS(a, 1 << 4);
    if (build == AVX512) return has_avx512;
#ifdef __linux__
    const unsigned bf16_tile_int8 = 1 << 22 | 1 << 24 | 1 << 25;
    const long arch_prctl = 158, request_permission = 0x1023, tile_data = 18;
    if (build == AMX)
        return has_avx512 && HAS(d, bf16_tile_int8) &&
               !syscall(arch_prctl, request_permission, tile_data);
#endif
    return build == AVX2;
#elif defined __aarch64__ && defined __linux__
    const unsigned long dot_products = 1 << 20;
    return build == NEON && HAS(getauxval(AT_HWCAP), dot_products);
#elif defined __aarch64__ && defined __APPLE__
    return build == NEON;
#else
    return 0;
#endif
}
