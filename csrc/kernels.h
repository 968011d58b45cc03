// What the kernels take, and how a caller finds them. crg_kernels/ops/contract.py says what each computes.
#pragma once

#include <cstdint>

namespace crg {

using Index = std::int64_t;

enum class Dtype { f32, f16, bf16, i32, i8, u8 };

// A tensor whose last dimension is contiguous. An absent optional tensor has no data.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::f32;
  Index shape[5] = {};
  Index stride[5] = {};  // In bytes.
};

// One call's arguments, in the order of the backend's method.
struct Arguments {
  View tensors[16];
  double scalars[3] = {};
};

class Barrier;

// One thread's place in the team that runs a kernel. Every thread of the team calls the kernel.
struct Team {
  Index rank, size;
  float* scratch;  // Shared by the team, aligned to a cache line.
  Barrier* barrier;

  void wait() const;  // Returns once every thread of the team has called it.
};

struct Kernel {
  const char* name;
  void (*run)(const Arguments&, const Team&);
  Index (*scratch_floats)(const Arguments&, Index threads);
};

// kernels.cpp is compiled once into each of these. A table ends with a null name.
namespace baseline { extern const Kernel table[]; }
namespace avx2 { extern const Kernel table[]; }
namespace avx512 { extern const Kernel table[]; }

}  // namespace crg
