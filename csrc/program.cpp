#include "program.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "threads.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace crg {
namespace {

const std::vector<std::pair<std::string, const Kernel*>>& tables() {
  static const auto found = [] {
    std::vector<std::pair<std::string, const Kernel*>> all;
#ifdef CRG_X86_KERNELS
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      all.emplace_back("avx512", avx512::table);
    }
    if (has_avx2) all.emplace_back("avx2", avx2::table);
#endif
    all.emplace_back("baseline", baseline::table);
    return all;
  }();
  return found;
}

// Softmax tails are full of denormals, and x86 takes a hundred cycles over each.
struct FlushDenormals {
#ifdef __SSE2__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

struct alignas(64) CacheLine { float floats[16]; };

}  // namespace

void Team::wait() const { barrier->wait(size); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : tables()) names.push_back(entry.first);
  return names;
}

Program::Program(const std::string& instruction_set) {
  for (const auto& [name, table] : tables()) {
    if (name == instruction_set) table_ = table;
  }
  if (!table_) throw std::invalid_argument("this processor or build lacks the instruction set " + instruction_set);
}

void Program::append(const std::string& kernel, const Arguments& arguments) {
  for (const Kernel* entry = table_; entry->name; ++entry) {
    if (kernel == entry->name) return calls_.push_back({entry, arguments});
  }
  throw std::invalid_argument("there is no kernel " + kernel);
}

void Program::run(int threads) const {
  // OpenMP may start fewer threads than asked for, and a smaller team can need more per thread.
  Index floats = 0;
  for (const Call& call : calls_) {
    if (!call.kernel->scratch_floats) continue;
    for (int size = 1; size <= threads; ++size) floats = std::max(floats, call.kernel->scratch_floats(call.arguments, size));
  }
  thread_local std::vector<CacheLine> lines;
  if (Index(lines.size()) * 16 <= floats) lines.resize(floats / 16 + 1);
  float* const scratch = reinterpret_cast<float*>(lines.data());
  Barrier barrier;
  std::atomic<int> first_core{current_core()};  // Where the team's first thread is.

#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FlushDenormals flush;
#ifdef _OPENMP
    const Team team{omp_get_thread_num(), omp_get_num_threads(), scratch, &barrier};
#else
    const Team team{0, 1, scratch, &barrier};
#endif
    for (const Call& call : calls_) {
      if (team.rank && current_core() == first_core) leave_core(first_core, team.size);
      if (!team.rank && current_core() != first_core) first_core = current_core();
      call.kernel->run(call.arguments, team);
      team.wait();
    }
  }
}

}  // namespace crg
