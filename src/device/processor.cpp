#include "llmtrain/device/host.hpp"
#include "llmtrain/device/queue.hpp"

namespace llmtrain::device {

#ifdef LLMTRAIN_WITH_AVX512

bool uses_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

void check_processor() {
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return;
  fail("this processor lacks AVX2; for it, build llmtrain with -DLLMTRAIN_CPU=x86-64-v2");
}

std::string host_back_end() {
  return fmt::format("cpu (AVX2 and AVX-512; here {})", uses_avx512() ? "AVX-512" : "AVX2");
}

#else

void check_processor() {}
std::string host_back_end() { return "cpu (" LLMTRAIN_CPU ")"; }

#endif

}  // namespace llmtrain::device
