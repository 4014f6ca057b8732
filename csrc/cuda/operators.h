// Connects the shared operator schemas to the launchers.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <mutex>
#include <string>
#include <utility>

#include "../common/schemas.h"
#include "base/context.h"

namespace aa::gpu {

// The process's `Tuning`. A backward pass reads it from another thread.
class SharedTuning {
 public:
  static Tuning get() {
    const std::lock_guard lock(mutex_);
    return tuning_;
  }

  // Returns the value that was replaced.
  static int64_t set(std::string name, int64_t value) {
    const std::lock_guard lock(mutex_);
    for (const Knob& knob : kKnobs) {
      if (name != knob.name) continue;
      STD_TORCH_CHECK(value >= knob.low && value <= knob.high && value % knob.step == 0, name,
                      " must be a multiple of ", knob.step, " between ", knob.low, " and ",
                      knob.high, ", got ", value);
      return std::exchange(tuning_.*knob.field, int(value));
    }
    STD_TORCH_CHECK(false, "there is no tuning option ", name);
  }

 private:
  struct Knob {
    const char* name;
    int Tuning::* field;
    int low, high, step;
  };

  static constexpr Knob kKnobs[] = {
      {"threads", &Tuning::threads, 32, 256, 32},
      {"strip", &Tuning::strip, 1, 1024, 1},
      {"planar_threads", &Tuning::planar_threads, 32, 256, 32},
      {"planar_strip", &Tuning::planar_strip, 1, 1024, 1},
      {"stage_kib", &Tuning::stage_kib, 0, 1024, 1},
      {"cluster", &Tuning::cluster, 0, 8, 1},
      {"cluster_kib", &Tuning::cluster_kib, 0, 1024, 1},
      {"power_steps", &Tuning::power_steps, 1, 1024, 1},
      {"tile_cells", &Tuning::tile_cells, 16, 256, 1},
      {"waves", &Tuning::waves, 1, 64, 1},
      {"walks", &Tuning::walks, 0, 1, 1},
  };

  static inline std::mutex mutex_;
  static inline Tuning tuning_;
};

// Takes scratch memory from PyTorch, whose allocator follows streams and graph capture.
class TensorContext : public Context {
 public:
  explicit TensorContext(const Tensor& tensor) : tensor_(tensor) { tuning = SharedTuning::get(); }

 private:
  void* allocate(int64_t bytes) override {
    return scratch_.emplace_back(torch::stable::new_empty(tensor_, {bytes}, ScalarType::Byte))
        .data_ptr();
  }

  const Tensor& tensor_;
  std::vector<Tensor> scratch_;
};

// `DeviceContext` is a `TensorContext` that fills in the GPU and the stream.
template <class DeviceContext>
struct Launcher {
  template <class Tag, class Params>
  static void launch(Tag tag, const Params& params, const Tensor& tensor) {
    DeviceContext context(tensor);
    find(tag, params)(context, params);
  }

  static void implement(Library& library) { implement_operators<Launcher>(library); }

 private:
  static auto find(kernel::Blur, const BlurParams&) { return blur; }
  static auto find(kernel::BlurTranspose, const BlurParams&) { return blur_transpose; }
  static auto find(kernel::Polyphase, const PolyphaseParams&) { return polyphase; }
  static auto find(kernel::MaxBlur, const MaxBlurParams&) { return max_blur; }
  static auto find(kernel::MaxBlurBackward, const MaxBlurParams&) { return max_blur_backward; }
  static auto find(kernel::Power, const PowerParams&) { return power; }
  static auto find(kernel::PowerBackward, const PowerParams&) { return power_backward; }

  static auto find(kernel::Conv, const ConvParams& p) {
    return is_depthwise(p) ? depthwise : dense;
  }

  static auto find(kernel::ConvInputGrad, const ConvParams& p) {
    return is_depthwise(p) ? depthwise_input_grad : dense_input_grad;
  }

  static auto find(kernel::ConvWeightGrad, const ConvParams& p) {
    return is_depthwise(p) ? depthwise_weight_grad : dense_weight_grad;
  }

  static bool is_depthwise(const ConvParams& p) {
    return p.groups == p.x.channels && p.groups == p.y.channels && p.conv.rows.width == 3;
  }
};

inline void define_gpu_operators(Library& library) {
  define_operators(library);
  library.def("tune(str name, int value) -> int");
  library.impl("tune", TORCH_BOX(&SharedTuning::set));
}

}  // namespace aa::gpu
