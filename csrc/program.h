// Chooses an instruction set at run time, and runs a list of kernel calls on one team of threads.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace crg {

// Those that this build has and this processor runs, fastest first.
std::vector<std::string> instruction_sets();

class Program {
 public:
  // Both throw std::invalid_argument for a name that they do not know.
  explicit Program(const std::string& instruction_set);
  void append(const std::string& kernel, const Arguments& arguments);

  // Runs the calls in order. The caller keeps their tensors alive.
  void run(int threads) const;

 private:
  struct Call {
    const Kernel* kernel;
    Arguments arguments;
  };
  const Kernel* table_ = nullptr;
  std::vector<Call> calls_;
};

}  // namespace crg
