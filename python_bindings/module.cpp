// crg_kernels._C. Tensors arrive as DLPack capsules.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "program.h"
#include "signatures.h"

namespace py = pybind11;

namespace {

// A program that keeps its tensors alive.
class BoundProgram {
 public:
  explicit BoundProgram(const std::string& instruction_set) : program_(instruction_set) {}

  void append(const std::string& kernel, const py::list& capsules, const py::tuple& scalars) {
    program_.append(kernel, crg::checked(kernel, capsules, scalars));
    capsules_.push_back(capsules);
  }

  void run(int threads) const {
    const py::gil_scoped_release release;
    program_.run(std::max(threads, 1));
  }

 private:
  crg::Program program_;
  std::vector<py::list> capsules_;
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::invalid_argument& error) {
      py::set_error(py::module_::import("crg_kernels.errors").attr("InputError"), error.what());
    }
  });
  module.def("instruction_sets", crg::instruction_sets);
  module.def("run", [](const std::string& instruction_set, int threads, const std::string& kernel,
                       const py::list& capsules, const py::tuple& scalars) {
    BoundProgram program(instruction_set);
    program.append(kernel, capsules, scalars);
    program.run(threads);
  });
  py::class_<BoundProgram>(module, "Program")
      .def(py::init<const std::string&>())
      .def("append", &BoundProgram::append)
      .def("run", &BoundProgram::run);
}
