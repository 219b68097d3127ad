#include "ops/proofs.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/layer_norm.h>
#include <c10/core/InferenceMode.h>

#include <numeric>

#include "cpu/quantized.h"
#include "cpu/table.h"
#include "ops/device/devices.h"
#include "ops/host.h"

namespace intel_ext::ops {

namespace {

std::mutex faults_mutex;
std::map<std::string, std::string> faults;

std::string attempt(c10::function_ref<bool()> is_right) {
  const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                               c10::default_excluded_set);
  const c10::InferenceMode without_gradients;
  const at::DisableRecordFunctionGuard unobserved;
  try {
    return is_right() ? "" : "it gave a wrong answer on a small input";
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

// One block of one panel, in which nothing is rounded. Every weight of an output has one level.
bool weight_only_is_exact(int bits) {
  constexpr int64_t kOutputs = cpu::kPanelOutputs, kInputs = cpu::kBlockInputs;
  std::vector<float> input(kInputs), ones(2 * kOutputs, 1), zeros(2 * kOutputs), out(kOutputs);
  std::iota(input.begin(), input.end(), -20.f);
  input[0] = bits == 4 ? -127 : -32767;
  std::vector<uint8_t> levels(kInputs * kOutputs), zero_points(kOutputs);
  for (size_t i = 0; i < levels.size(); ++i) levels[i] = i / 4 % kOutputs * (bits == 4 ? 17 : 1);
  const std::vector<uint16_t> scales(kOutputs, c10::Half(1).x);
  cpu::Epilogue epilogue;
  epilogue.scale = ones.data(), epilogue.shift = zeros.data();
  epilogue.out = {out.data(), cpu::Dtype::f32, kOutputs};
  const cpu::WeightOnlyLinear layer = {{input.data()},     1,       kInputs,       kOutputs,
                                       levels.data(),      bits,    scales.data(), cpu::Dtype::f16,
                                       zero_points.data(), kInputs, true};
  kernels().weight_only_linear({1, &layer, &epilogue}, threads());
  const float sum = std::accumulate(input.begin(), input.end(), 0.f);
  for (int64_t j = 0; j < kOutputs; ++j) {
    if (!(std::abs(out[j] - sum * j) <= 1e-6 * std::abs(sum * j))) return false;
  }
  return true;
}

}  // namespace

std::string fault_in(const std::string& route, c10::function_ref<bool()> is_right) {
  const std::string fault = attempt(is_right);
  const std::lock_guard lock(faults_mutex);
  if (!fault.empty()) faults[route] = fault;
  return fault;
}

std::map<std::string, std::string> take_failed_proofs() {
  const std::lock_guard lock(faults_mutex);
  return std::exchange(faults, {});
}

void prove_quads() {
  [[maybe_unused]] static const bool is_done = [] {
    if (!cpu::has_vnni(/*wide=*/false) || kernels().lanes == 16) return true;
    const auto is_right = [] { return weight_only_is_exact(4) && weight_only_is_exact(8); };
    if (const std::string fault = fault_in("the dot product of bytes", is_right); !fault.empty()) {
      cpu::distrust_quads();
      TORCH_WARN("intel_ext does without this CPU's dot product of bytes: ", fault);
    }
    return true;
  }();
}

// Both kinds of kernel: one that runs in threads, and one whose warps share sums.
std::string device_fault(const cuda::Library& library, c10::DeviceIndex index, c10::Device memory) {
  return fault_in(c10::str("the kernels of GPU ", int(index)), [&] {
    constexpr int64_t kRows = 3, kColumns = 2 * cuda::kWarp * cuda::kPack;
    const auto floats = at::TensorOptions(at::kFloat).device(memory);
    const at::Tensor x = at::arange(kRows * kColumns, floats).sin().view({kRows, kColumns});
    const at::Tensor y = x.square(), sum = x * 0, normalized = x * 0, finished = x * 0;
    library.launch(cuda::AddNorm{kRows,
                                 kColumns,
                                 true,
                                 values_of(x),
                                 values_of(y),
                                 {},
                                 {},
                                 values_of(sum),
                                 values_of(normalized),
                                 1e-5,
                                 false},
                   index);
    cuda::Epilogue e = {};
    e.rows = kRows, e.columns = kColumns, e.sweep = 2, e.packed = true;
    e.sums = values_of(x), e.before = values_of(y), e.out = values_of(finished);
    e.activation = cuda::Activation::sigmoid;
    library.launch(e, index);
    return normalized.allclose(at::layer_norm(x + y, kColumns), 1e-4, 1e-4) &&
           finished.allclose((x + y).sigmoid(), 1e-4, 1e-4);
  });
}

}  // namespace intel_ext::ops
