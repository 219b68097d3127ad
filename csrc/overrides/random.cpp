// bernoulli_, which is most of the time that dropout takes.

#include "cpu/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_cpu_dispatch.h>

#include "cpu/table.h"
#include "overrides/kernels.h"

namespace intel_ext::overrides {
namespace {

void draw(const at::Tensor& out, double probability, at::CPUGeneratorImpl& generator) {
  const cpu::MutableRows to = {out.mutable_data_ptr(), ops::dtype_of(out)};
  const std::lock_guard lock(generator.mutex_);
  at::mt19937 engine = generator.engine();
  at::mt19937_data_pod data = engine.data();
  // Torch counts the words that are left, plus one.
  cpu::Twister twister = {{}, cpu::Twister::kWords + 1 - data.left_};
  std::ranges::copy(data.state_, twister.words);
  ops::kernels().bernoulli(twister, probability, to, out.numel());
  std::ranges::copy(twister.words, data.state_.begin());
  data.next_ = twister.next;
  data.left_ = cpu::Twister::kWords + 1 - twister.next;
  engine.set_data(data);
  generator.set_engine(engine);
}

// Some builds of torch draw from MKL's generator instead.
bool draws_as_stock() {
  static const bool same = [] {
    at::Generator ours = at::detail::createCPUGenerator(1), theirs = ours.clone();
    at::Tensor mine = empty_result({999}, at::kFloat), stock = empty_result({999}, at::kFloat);
    draw(mine, 0.4, *ours.get<at::CPUGeneratorImpl>());
    at::cpu::bernoulli_(stock, 0.4, theirs);
    return std::memcmp(mine.const_data_ptr(), stock.const_data_ptr(), mine.nbytes()) == 0 &&
           ours.get<at::CPUGeneratorImpl>()->random() ==
               theirs.get<at::CPUGeneratorImpl>()->random();
  }();
  return same;
}

}  // namespace

std::optional<std::reference_wrapper<at::Tensor>> bernoulli(at::Tensor& out, double probability,
                                                            std::optional<at::Generator> given) {
  // Copying the generator's state costs as much as 50 of stock's draws.
  if (!is_readable(out, out.scalar_type()) || out.numel() < 256 ||
      !out.is_non_overlapping_and_dense() || !(probability >= 0 && probability <= 1) ||
      (given && given->defined()) || !draws_as_stock()) {
    return {};
  }
  INTEL_EXT_RECORD("bernoulli");
  draw(out, probability, *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>());
  return out;
}

}  // namespace intel_ext::overrides
