#include "ops/amx.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include "cpu/isa.h"
#include "ops/proofs.h"

namespace intel_ext::ops {
namespace {

namespace blas = at::native::cpublas;

std::atomic<bool> tile_is_spoiled = false;

// Calls `body` with the call's three arrays as what they hold.
template <class Body>
void with_arrays(const cpu::LibraryCall& c, const Body& body) {
  const auto as = [&]<class Left, class Right, class Sum>() {
    body(static_cast<const Left*>(c.left), static_cast<const Right*>(c.panel),
         static_cast<Sum*>(c.sums), int64_t{4 / sizeof(Left)});
  };
  switch (c.operands) {
    case cpu::Operands::f32: return as.template operator()<float, float, float>();
    case cpu::Operands::bf16: return as.template operator()<at::BFloat16, at::BFloat16, float>();
    case cpu::Operands::bytes: return as.template operator()<uint8_t, int8_t, int32_t>();
  }
}

void multiply_plainly(const cpu::LibraryCall& c) {
  with_arrays(c, [&]<class Sum>(const auto* left, const auto* panel, Sum* sums, int64_t in_step) {
    for (int64_t n = 0; n < c.rows * c.columns; ++n) {
      Sum sum = c.accumulate ? sums[n] : 0;
      for (int64_t step = 0; step < c.steps; ++step) {
        const auto* a = left + (n / c.columns * cpu::kLibraryRowSteps + step) * in_step;
        const auto* b = panel + (step * c.columns + n % c.columns) * in_step;
        for (int64_t k = 0; k < in_step; ++k) sum += Sum(a[k]) * Sum(b[k]);
      }
      sums[n] = sum;
    }
  });
}

// Our panels have what the library calls the VNNI layout.
void multiply_by_onednn(const cpu::LibraryCall& c) {
  with_arrays(c, [&](const auto* left, const auto* panel, auto* sums, int64_t in_step) {
    blas::brgemm(c.rows, c.columns, c.steps * in_step, cpu::kLibraryRowSteps * in_step, c.columns,
                 c.columns, c.accumulate, left, panel, sums, /*is_vnni=*/in_step > 1);
    sums[0] += tile_is_spoiled.load(std::memory_order_relaxed);
  });
}

// Torch remembers how this thread's tiles are set up, and oneDNN's other kernels change that.
void release_onednn(cpu::Operands operands) {
  blas::brgemm_release(operands != cpu::Operands::f32);
}

// Torch asks on every call, and raises if the user has turned it off.
bool onednn_is_enabled() { return at::globalContext().userEnabledMkldnn(); }

constexpr cpu::LibraryTile kOneDnn = {multiply_by_onednn, release_onednn, onednn_is_enabled};
constexpr cpu::LibraryTile kPlain = {multiply_plainly, [](cpu::Operands) {}, onednn_is_enabled};

// On small whole numbers, whose sums are exact.
bool onednn_is_right(cpu::Operands operands) {
  constexpr int64_t kColumns = 48, kSteps = 2 * cpu::kLibraryUnit;
  std::vector<float> left(cpu::kLibraryRows * cpu::kLibraryRowSteps), panel(kSteps * kColumns);
  std::vector<int32_t> theirs(cpu::kLibraryRows * kColumns), plain = theirs;
  cpu::LibraryCall c = {operands,    cpu::kLibraryRows, kColumns,      kSteps,
                        left.data(), panel.data(),      theirs.data(), false};
  with_arrays(c,
              [&]<class Left, class Right>(const Left* a, const Right* b, auto*, int64_t in_step) {
                for (int64_t i = 0; i < std::ssize(left) * in_step; ++i)
                  const_cast<Left*>(a)[i] = i * 7 % 251;
                for (int64_t i = 0; i < std::ssize(panel) * in_step; ++i)
                  const_cast<Right*>(b)[i] = i * 5 % 233 - 116;
              });
  for (const auto& [tile, sums] : {std::pair(&kOneDnn, &theirs), {&kPlain, &plain}}) {
    c.sums = sums->data();
    for (const bool accumulates : {false, true}) c.accumulate = accumulates, tile->multiply(c);
    tile->release(operands);
  }
  return theirs == plain;
}

void choose_tiles(std::optional<bool> forced) {
  for (const auto& [operands, dtype] : {std::pair(cpu::Operands::f32, at::kFloat),
                                        {cpu::Operands::bf16, at::kBFloat16},
                                        {cpu::Operands::bytes, at::kChar}}) {
    const bool is_faster = has_amx(dtype) && !cpu::target_is_capped();
    const cpu::LibraryTile* tile = forced.value_or(is_faster) ? &kOneDnn : nullptr;
    if (tile && dtype != at::kFloat && !has_amx(dtype)) tile = &kPlain;
    const auto is_right = [own = operands] { return onednn_is_right(own); };
    if (const std::string fault = tile == &kOneDnn ? fault_in("oneDNN's tile", is_right) : "";
        !fault.empty()) {
      TORCH_WARN("intel_ext multiplies ", dtype, " without oneDNN's tile, which has AMX: ", fault);
      tile = nullptr;
    }
    cpu::set_library_tile(operands, tile);
  }
}

}  // namespace

bool has_amx([[maybe_unused]] at::ScalarType dtype) {
#if defined(__x86_64__)
  if (!onednn_is_enabled()) return false;
  static const bool bf16 = blas::could_pack(at::kBFloat16), fp16 = blas::could_pack(at::kHalf),
                    int8 = blas::could_pack(at::kChar);
  return dtype == at::kBFloat16 ? bf16 : dtype == at::kHalf ? fp16 : dtype == at::kChar && int8;
#else
  return false;
#endif
}

bool uses_library_tile(cpu::Operands operands) {
  if (!onednn_is_enabled()) return false;
  [[maybe_unused]] static const bool is_chosen = (choose_tiles({}), true);
  return cpu::library_tile(operands);
}

void force_library_tile(std::optional<bool> is_on) {
  uses_library_tile(cpu::Operands::f32);  // so that the first choice does not come later
  choose_tiles(is_on);
}

void spoil_library_tile(bool is_spoiled) { tile_is_spoiled = is_spoiled; }

}  // namespace intel_ext::ops
