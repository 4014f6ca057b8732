// Registers the kernels for CUDA tensors, on the tensor's device and its current stream.
#include <torch/csrc/stable/accelerator.h>

#include <map>

#include "operators.h"

namespace aa::gpu {
namespace {

// `device` is current.
Gpu cached_gpu(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> gpus;
  const std::lock_guard lock(mutex);
  if (!gpus.count(device)) gpus[device] = describe_gpu(device);
  return gpus[device];
}

class CudaContext : public TensorContext {
 public:
  explicit CudaContext(const Tensor& tensor) : TensorContext(tensor), guard_(device_of(tensor)) {
    gpu = cached_gpu(tensor.get_device_index());
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream));
  }

 private:
  // The dispatcher comes here if any one of the arguments is on a GPU.
  static int device_of(const Tensor& tensor) {
    AA_REQUIRE(tensor.is_cuda());
    return tensor.get_device_index();
  }

  torch::stable::accelerator::DeviceGuard guard_;
};

}  // namespace

STABLE_TORCH_LIBRARY(aa_kernels_cuda, library) { define_gpu_operators(library); }

STABLE_TORCH_LIBRARY_IMPL(aa_kernels_cuda, CUDA, library) {
  Launcher<CudaContext>::implement(library);
}

}  // namespace aa::gpu
