#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <stdexcept>

#include "cpu/library_tile.h"
#include "cpu/quantized.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace intel_ext::cpu {

#define INTEL_EXT_DECLARE_TARGET(name) \
  namespace name {                     \
  extern const Kernels kKernels;       \
  }
INTEL_EXT_DECLARE_TARGET(portable)
INTEL_EXT_DECLARE_TARGET(avx2)
INTEL_EXT_DECLARE_TARGET(avx512)
INTEL_EXT_DECLARE_TARGET(avx512_bf16)
INTEL_EXT_DECLARE_TARGET(wide)

namespace {

#if defined(__x86_64__)
enum Register { eax, ebx, ecx, edx };

// For features that some supported compilers' __builtin_cpu_supports does not know.
bool cpuid_bit(unsigned leaf, unsigned subleaf, Register which, int bit) {
  unsigned r[4] = {};
  return __get_cpuid_count(leaf, subleaf, &r[eax], &r[ebx], &r[ecx], &r[edx]) &&
         (r[which] >> bit & 1);
}
#endif

std::vector<Target> detect_targets() {
  std::vector<Target> found = {{"portable", &portable::kKernels, true, true}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_f16c = cpuid_bit(1, 0, ecx, 29);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && cpuid_bit(7, 1, eax, 5);
  found.push_back({"avx2", &avx2::kKernels, has_avx2, true});
  found.push_back({"avx512", &avx512::kKernels, has_avx512, true});
  found.push_back({"avx512_bf16", &avx512_bf16::kKernels, has_bf16, true});
#if defined(INTEL_EXT_WIDE_TARGET)
  found.push_back({"wide", &wide::kKernels, has_avx2, false});
#endif
#endif
  return found;
}

const Target& find_target(std::string name, const char* source) {
  std::transform(name.begin(), name.end(), name.begin(),
                 [](unsigned char c) { return std::tolower(c); });
  std::string known;
  for (const Target& target : targets()) {
    if (name == target.name) return target;
    if (target.automatic) known += (known.empty() ? "" : ", ") + std::string(target.name);
  }
  throw std::invalid_argument(std::string(source) + " must be one of " + known + ", but is '" +
                              name + "'");
}

const Target& choose_target() {
  const Target* cap =
      target_is_capped() ? &find_target(std::getenv("INTEL_EXT_ISA"), "INTEL_EXT_ISA") : nullptr;
  const Target* best = &targets().front();
  for (const Target& target : targets()) {
    if (target.supported && (target.automatic || &target == cap)) best = &target;
    if (&target == cap) break;
  }
  return *best;
}

std::atomic<const Target*> active{nullptr};
std::atomic<const LibraryTile*> library_tiles[kOperandKinds];
std::atomic<bool> trusts_quads = true;

}  // namespace

const std::vector<Target>& targets() {
  static const auto* all = new std::vector<Target>(detect_targets());
  return *all;
}

bool target_is_capped() {
  static const bool capped = [] {
    const char* cap = std::getenv("INTEL_EXT_ISA");
    return cap != nullptr && *cap != '\0';
  }();
  return capped;
}

const Target& active_target() {
  const Target* target = active.load();
  if (target == nullptr) active.store(target = &choose_target());
  return *target;
}

void select_target(const std::string& name) {
  const Target& target = find_target(name, "the target");
  if (!target.supported) throw std::invalid_argument("this CPU cannot run " + name);
  active.store(&target);
}

void use_target(const Target& target) { active.store(&target); }

void distrust_quads() { trusts_quads = false; }

const LibraryTile* library_tile(Operands operands) {
  const LibraryTile* const tile = library_tiles[int(operands)];
  return tile && tile->is_enabled() ? tile : nullptr;
}

void set_library_tile(Operands operands, const LibraryTile* tile) {
  library_tiles[int(operands)] = tile;
}

#if defined(__x86_64__)
// CPUID traps to the hypervisor in a virtual machine, so each answer is kept.
bool has_vnni(bool wide) {
  static const bool on_512 = cpuid_bit(7, 0, ecx, 11), on_256 = cpuid_bit(7, 1, eax, 4);
  return (wide ? on_512 : on_256) && trusts_quads;
}
// Intel's cores have had two units for them since Skylake, and AMD's since Zen 3. Those brought
// CLFLUSHOPT and VAES.
bool has_fast_short_products() {
  static const bool fast = (__builtin_cpu_is("intel") && cpuid_bit(7, 0, ebx, 23)) ||
                           (__builtin_cpu_is("amd") && cpuid_bit(7, 0, ecx, 9));
  return fast;
}
#else
bool has_fast_short_products() { return false; }
bool has_vnni(bool) {
#if defined(__aarch64__)
  static const bool present = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return present && trusts_quads;
#else
  return false;
#endif
}
#endif

}  // namespace intel_ext::cpu
