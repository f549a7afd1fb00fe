/* Ask the processor which kernels it runs, and the system which cores are fast. */
#include "internal.h"

#include <stdio.h>
#include <unistd.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <sys/auxv.h>
#endif

#define DECLARE(isa)                                                                     \
    int32_t svdllm_##isa##_load(int64_t), svdllm_##isa##_advance(int64_t),               \
        svdllm_##isa##_begin(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t),      \
        svdllm_##isa##_assist(int64_t, int64_t), svdllm_##isa##_sample(int64_t, int64_t);
#define ROW(isa)                                                              \
    {#isa, svdllm_##isa##_load, svdllm_##isa##_begin, svdllm_##isa##_advance, \
     svdllm_##isa##_assist, svdllm_##isa##_sample},

INSTRUCTION_SETS(DECLARE)
static const Kernels KERNELS[] = {INSTRUCTION_SETS(ROW)};

static int all(unsigned long found, unsigned long wanted) { return (found & wanted) == wanted; }

/* Each `fastest` gives the first row of KERNELS that runs here. Those after it run too. */
#if defined(__x86_64__)
#include <cpuid.h>

static size_t fastest(void) {
    unsigned a, b, c, d, saved, high;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !all(c, bit_FMA | bit_MOVBE | bit_OSXSAVE | bit_AVX | bit_F16C)) return 2;
    __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0)); /* the registers that the system saves */
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all(b, bit_AVX2 | bit_BMI | bit_BMI2) || !all(saved, 0x6)) return 2;
    int wide = all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL) && all(saved, 0xE6);
    return wide && all(c, bit_AVX512VBMI | bit_AVX512VNNI | bit_GFNI) ? 0 : 1;
}
#elif defined(__APPLE__)
static int setting(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

static size_t fastest(void) {
    if (!all((unsigned long)(setting("hw.optional.arm.FEAT_DotProd") & setting("hw.optional.arm.FEAT_LSE")), 1)) return 2;
    return setting("hw.optional.arm.FEAT_I8MM") ? 0 : 1;
}
#else
enum { ATOMICS = 1 << 8, DOT_PRODUCT = 1 << 20, INT8_MATRICES = 1 << 13 };

static size_t fastest(void) {
    if (!all(getauxval(AT_HWCAP), ATOMICS | DOT_PRODUCT)) return 2;
    return all(getauxval(AT_HWCAP2), INT8_MATRICES) ? 0 : 1;
}
#endif

const Kernels *svdllm_kernels(void) {
    const char *asked = getenv("SVDLLM_ISA");
    for (size_t row = fastest(); asked && row < sizeof KERNELS / sizeof *KERNELS; row++) {
        if (!strcmp(asked, KERNELS[row].name)) return KERNELS + row;
    }
    return KERNELS + fastest();
}

const char *svdllm_instruction_set(void) { return svdllm_kernels()->name; }

#ifdef __APPLE__
int svdllm_threads(int requested, int pin) {
    int usable = (int)sysconf(_SC_NPROCESSORS_ONLN), fast = setting("hw.perflevel0.physicalcpu");
    (void)pin;
    if (!requested) requested = fast ? fast : usable;
    return requested < usable ? requested : usable;
}
#else
static long core_figure(int cpu, const char *name, long otherwise) {
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", cpu, name);
    FILE *file = fopen(path, "re");
    long value = 0;
    if (!file || fscanf(file, "%ld", &value) != 1) value = otherwise;
    if (file) fclose(file);
    return value;
}

static long capacity(int cpu) { return core_figure(cpu, "cpu_capacity", core_figure(cpu, "cpufreq/cpuinfo_max_freq", 1)); }

static int within_quota(int threads) {
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    long quota, period;
    if (file && fscanf(file, "%ld %ld", &quota, &period) == 2 && quota > 0 && period > 0 && quota / period < threads) {
        threads = (int)((quota + period - 1) / period);
    }
    if (file) fclose(file);
    return threads;
}

/* Fast cores are physical ones with at least 60% of the best capacity. */
int svdllm_threads(int requested, int pin) {
    cpu_set_t allowed, fast;
    long best = 0;
    if ((requested == 1 && !pin) || sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
    CPU_ZERO(&fast);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && capacity(cpu) > best) best = capacity(cpu);
    }
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed) || 10 * capacity(cpu) < 6 * best) continue;
        long sibling = core_figure(cpu, "topology/thread_siblings_list", cpu);
        if (sibling == cpu || !CPU_ISSET(sibling, &fast)) CPU_SET(cpu, &fast);
    }
    if (!requested) requested = CPU_COUNT(&fast);
    if (pin && requested <= CPU_COUNT(&fast)) sched_setaffinity(0, sizeof fast, &fast);
    return within_quota(requested < CPU_COUNT(&allowed) ? requested : CPU_COUNT(&allowed));
}
#endif
