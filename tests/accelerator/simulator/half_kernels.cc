// The 16-bit kernels that the CPU wheel lacks. Each widens its inputs, runs the float32 kernel and rounds once, which
// is what a GPU's does. Like a GPU's, it refuses an input in float32.

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "numbers.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace {

using phi::DataType;
using Context = const phi::DeviceContext&;
using In = const phi::DenseTensor&;
using Ins = const std::vector<const phi::DenseTensor*>&;
using Out = phi::DenseTensor*;
using Outs = std::vector<Out>;
using Scalar = const phi::Scalar&;
using Ints = const phi::IntArray&;

bool IsHalf(const phi::DenseTensor* tensor) {
  return tensor && (tensor->dtype() == DataType::FLOAT16 || tensor->dtype() == DataType::BFLOAT16);
}
C_DataType HalfType(In tensor) { return tensor.dtype() == DataType::FLOAT16 ? FLOAT16 : BFLOAT16; }

// An argument as the float32 kernel takes it. `Finish` rounds an output into the caller's tensor.
template <class Argument>
struct Widened {
  Argument value;
  Widened(Context, Argument given) : value(given) {}
  Argument Get() { return value; }
  void Finish(Context) {}
};

template <>
struct Widened<In> {
  phi::DenseTensor value;
  Widened(Context context, In given) {
    if (given.dtype() == DataType::FLOAT32) throw std::runtime_error("a 16-bit kernel was given a float32 input");
    if (!IsHalf(&given)) {
      value = given;
      return;
    }
    float* wide = context.Alloc<float>(&value.Resize(given.dims()));
    if (!given.initialized()) return;  // A gradient's kernel may need only this input's shape.
    const void* narrow = given.data();
    C_DataType type = HalfType(given);
    for (int64_t i = 0, count = given.numel(); i < count; ++i) wide[i] = Load(narrow, i, type);
  }
  In Get() { return value; }
  void Finish(Context) {}
};

template <>
struct Widened<Out> {
  Out target;
  phi::DenseTensor value;
  Widened(Context, Out given) : target(given) {
    if (IsHalf(target)) value.Resize(target->dims());
  }
  Out Get() { return IsHalf(target) ? &value : target; }
  void Finish(Context context) {
    if (!IsHalf(target) || !value.has_allocation()) return;
    void* narrow = context.Alloc(&target->Resize(value.dims()), target->dtype());
    const float* wide = static_cast<const float*>(value.data());
    C_DataType type = HalfType(*target);
    for (int64_t i = 0, count = value.numel(); i < count; ++i) Store(narrow, i, type, wide[i]);
  }
};

template <>
struct Widened<Ins> {
  std::vector<Widened<In>> parts;
  std::vector<const phi::DenseTensor*> pointers;
  Widened(Context context, Ins given) {
    for (auto* tensor : given) parts.emplace_back(context, *tensor);
  }
  Ins Get() {
    for (auto& part : parts) pointers.push_back(&part.Get());
    return pointers;
  }
  void Finish(Context) {}
};

template <>
struct Widened<Outs> {
  std::vector<Widened<Out>> parts;
  Widened(Context context, Outs given) {
    for (Out tensor : given) parts.emplace_back(context, tensor);
  }
  Outs Get() {
    Outs pointers;
    for (auto& part : parts) pointers.push_back(part.Get());
    return pointers;
  }
  void Finish(Context context) {
    for (auto& part : parts) part.Finish(context);
  }
};

phi::Kernel& CpuKernel(const char* name, DataType type) {
  return phi::KernelFactory::Instance().kernels().at(name)[{phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, type}];
}

// Makes `function` the kernel for `type`, with the arguments of the float32 one.
void Register(const char* name, DataType type, void* function) {
  phi::Kernel kernel([](phi::KernelContext*) { throw std::runtime_error("a legacy operator needs a kernel"); }, function);
  auto& arguments = *kernel.mutable_args_def() = CpuKernel(name, DataType::FLOAT32).args_def();
  for (auto& input : arguments.input_defs()) input.dtype = input.dtype == DataType::FLOAT32 ? type : input.dtype;
  for (auto& output : arguments.output_defs()) output.dtype = output.dtype == DataType::FLOAT32 ? type : output.dtype;
  CpuKernel(name, type) = kernel;
}

// A kernel is a plain function pointer, so each needs a type of its own to remember its float32 form in.
template <int unique, class... Arguments>
struct HalfKernel {
  static inline void (*in_float32)(Context, Arguments...);
  static void RunWidened(Context context, Widened<Arguments>... arguments) {
    in_float32(context, arguments.Get()...);
    (arguments.Finish(context), ...);
  }
  static void Run(Context context, Arguments... arguments) { RunWidened(context, {context, arguments}...); }
  static void Add(const char* name) {
    in_float32 = CpuKernel(name, DataType::FLOAT32).GetVariadicKernelFn<decltype(in_float32)>();
    for (DataType type : {DataType::FLOAT16, DataType::BFLOAT16}) Register(name, type, reinterpret_cast<void*>(Run));
  }
};
#define HALF_KERNEL(name, ...) HalfKernel<__COUNTER__, __VA_ARGS__>::Add(#name)

// A product's width is the least of its three sizes. Tests ask for that of the widest one in float32.
int64_t widest = 0;
void (*float32_matmul)(Context, In, In, bool, bool, Out);

void NotedMatmul(Context context, In x, In y, bool transpose_x, bool transpose_y, Out out) {
  auto least = [](In matrix) {
    int rank = matrix.dims().size();
    return rank < 2 ? 1 : std::min(matrix.dims()[rank - 1], matrix.dims()[rank - 2]);
  };
  widest = std::max(widest, std::min(least(x), least(y)));
  float32_matmul(context, x, y, transpose_x, transpose_y, out);
}

}  // namespace

extern "C" int64_t take_widest_float32_product() { return std::exchange(widest, 0); }

void AddHalfKernels() {
  HALF_KERNEL(add, In, In, Out);
  HALF_KERNEL(add_grad, In, In, In, int, Out, Out);
  HALF_KERNEL(c_embedding, In, In, int64_t, int64_t, Out);
  HALF_KERNEL(clip, In, Scalar, Scalar, Out);
  HALF_KERNEL(clip_grad, In, In, Scalar, Scalar, Out);
  HALF_KERNEL(concat_grad, Ins, In, Scalar, Outs);
  HALF_KERNEL(divide, In, In, Out);
  HALF_KERNEL(expand_grad, In, In, Ints, Out);
  HALF_KERNEL(gather, In, In, Scalar, Out);
  HALF_KERNEL(gather_grad, In, In, In, Scalar, Out);
  HALF_KERNEL(gather_nd, In, In, Out);
  HALF_KERNEL(gelu, In, bool, Out);
  HALF_KERNEL(gelu_grad, In, In, bool, Out);
  HALF_KERNEL(index_select, In, In, int, Out);
  HALF_KERNEL(index_select_grad, In, In, In, int, Out);
  HALF_KERNEL(matmul, In, In, bool, bool, Out);
  HALF_KERNEL(matmul_grad, In, In, In, bool, bool, Out, Out);
  HALF_KERNEL(multiply, In, In, Out);
  HALF_KERNEL(multiply_grad, In, In, In, int, Out, Out);
  HALF_KERNEL(scatter, In, In, In, bool, Out);
  HALF_KERNEL(sigmoid, In, Out);
  HALF_KERNEL(sigmoid_grad, In, In, Out);
  HALF_KERNEL(silu, In, Out);
  HALF_KERNEL(silu_grad, In, In, In, Out);
  HALF_KERNEL(softmax, In, int, Out);
  HALF_KERNEL(softmax_grad, In, In, int, Out);
  HALF_KERNEL(subtract, In, In, Out);
  HALF_KERNEL(subtract_grad, In, In, In, int, Out, Out);
  HALF_KERNEL(sum_grad, In, In, Ints, bool, bool, Out);
  HALF_KERNEL(tile, In, Ints, Out);
  HALF_KERNEL(tile_grad, In, In, Ints, Out);
  HALF_KERNEL(where, In, In, In, Out);
  HALF_KERNEL(where_grad, In, In, In, In, Out, Out);

  float32_matmul = CpuKernel("matmul", DataType::FLOAT32).GetVariadicKernelFn<decltype(float32_matmul)>();
  Register("matmul", DataType::FLOAT32, reinterpret_cast<void*>(NotedMatmul));
}
