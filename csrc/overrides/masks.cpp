#include "overrides/masks.h"

#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include "cpu/table.h"
#include "ops/generator.h"

namespace intel_ext::overrides {
namespace {

at::Tensor draw(int64_t count, double probability, at::CPUGeneratorImpl& generator) {
  at::Tensor mask = empty_result({cpu::mask_bytes(count)}, at::kByte);
  uint8_t* bits = mask.mutable_data_ptr<uint8_t>();
  std::fill(bits + count / 8, bits + mask.numel(), 0);
  ops::with_twister(generator, [&](cpu::Twister& twister) {
    ops::kernels().bernoulli(twister, probability, bits, count);
  });
  return mask;
}

}  // namespace

// Some builds of torch draw from MKL's generator instead.
bool draws_as_stock() {
  static const bool same = [] {
    at::Generator ours = at::detail::createCPUGenerator(1), theirs = ours.clone();
    at::Tensor mine = empty_result({999}, at::kFloat), stock = empty_result({999}, at::kFloat);
    apply_mask(mine, {}, draw(999, 0.4, *ours.get<at::CPUGeneratorImpl>()), 1);
    at::cpu::bernoulli_(stock, 0.4, theirs);
    return std::memcmp(mine.const_data_ptr(), stock.const_data_ptr(), mine.nbytes()) == 0 &&
           ours.get<at::CPUGeneratorImpl>()->random() ==
               theirs.get<at::CPUGeneratorImpl>()->random();
  }();
  return same;
}

at::Tensor draw_mask(int64_t count, double probability) {
  return draw(count, probability,
              *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>());
}

void apply_mask(const at::Tensor& out, const at::Tensor& input, const at::Tensor& mask,
                float factor) {
  TORCH_CHECK(mask.numel() == cpu::mask_bytes(out.numel()),
              "intel_ext: a dropout's mask has changed its size");
  ops::kernels().dropout(
      {input.defined() ? input.const_data_ptr() : nullptr, out.mutable_data_ptr(),
       ops::dtype_of(out), out.numel(), mask.const_data_ptr<uint8_t>(), factor},
      threads());
}

}  // namespace intel_ext::overrides
