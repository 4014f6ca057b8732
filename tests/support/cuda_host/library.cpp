// Registers the CUDA kernels for CPU tensors, on an emulated GPU.
#include "../../../csrc/cuda/operators.h"
#include "threads.h"

namespace aa::gpu {
namespace {

struct EmulatedContext : TensorContext {
  explicit EmulatedContext(const Tensor& tensor) : TensorContext(tensor) { gpu = machine.gpu; }
};

void emulate(int64_t multiprocessors, int64_t shared_bytes, int64_t cluster, bool warpgroups,
             bool reversed) {
  machine.gpu = {int(multiprocessors), int(shared_bytes), int(cluster), warpgroups};
  machine.reversed = reversed;
}

// The kernels launched since the last call, one per line.
std::string take_launched() {
  std::string names;
  for (const std::string& name : std::exchange(machine.launched, {})) names += name + "\n";
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY(aa_kernels_emulated, library) {
  define_gpu_operators(library);
  library.def(
      "emulate(int multiprocessors, int shared_bytes, int cluster, bool warpgroups, bool reversed) "
      "-> ()");
  library.impl("emulate", TORCH_BOX(&emulate));
  library.def("take_launched() -> str");
  library.impl("take_launched", TORCH_BOX(&take_launched));
}

STABLE_TORCH_LIBRARY_IMPL(aa_kernels_emulated, CPU, library) {
  Launcher<EmulatedContext>::implement(library);
}

}  // namespace aa::gpu
