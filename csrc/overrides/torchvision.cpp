// torchvision's ROIAlign and NMS. We do not link with it, and so reach its ops by name.

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <mutex>

#include "overrides/kernels.h"
#include "overrides/overrides.h"

namespace intel_ext::overrides {
namespace {

// Makes our op's arguments of theirs.
using Respell = void (*)(torch::jit::Stack& stack);

struct Handover final : c10::OperatorKernel {
  Handover(const c10::OperatorHandle& theirs, const char* name, Respell respell)
      : stock(theirs.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)),
        ours(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")),
        respell(respell) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    // In other dtypes torchvision rounds its boxes, or refuses.
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto fits = [&](int i) { return is_readable(arguments[i].toTensor(), at::kFloat); };
    if (!is_live(kStockOps) || !fits(0) || !fits(1)) return stock.callBoxed(op, keys, stack);
    if (respell) respell(*stack);
    ours.callBoxed(stack);
  }

  c10::SafeKernelFunction stock;
  c10::OperatorHandle ours;
  Respell respell;
};

// From (gradient, rois, scale, bins down, bins across, batch, channels, height, width, ratio,
// aligned).
void respell_backward(torch::jit::Stack& stack) {
  const std::vector<c10::IValue> a = torch::jit::pop(stack, 11);
  const std::vector<int64_t> sizes = {a[5].toInt(), a[6].toInt(), a[7].toInt(), a[8].toInt()};
  torch::jit::push(stack, a[0], a[1], a[2], sizes, a[9], a[10], false);
}

// Has the name and arguments of one of torchvision's ops, so that archives which call it load. As
// another overload it leaves that library free to define its own, which then runs.
struct StandIn final : c10::OperatorKernel {
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const std::string& name = op.operator_name().name;
    auto& dispatcher = c10::Dispatcher::singleton();
    if (const auto theirs = dispatcher.findSchema({name, ""})) return theirs->callBoxed(stack);
    const std::string ours = "intel_ext" + name.substr(name.find("::"));
    const auto namesake = dispatcher.findSchema({ours, ""});
    TORCH_CHECK(namesake, name, " needs torchvision's library: link with it, or load it");
    namesake->callBoxed(stack);
  }
};

// There `torch.ops.torchvision.nms` would show the stand-in, and an import must change nothing.
bool is_in_python() {
  const auto has_started = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
  return has_started && has_started();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchvision, m) {
  if (is_in_python()) return;
  for (const char* schema :
       {"nms.intel_ext(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
        "roi_align.intel_ext(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, "
        "SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
        // Every detector names it, in a branch of `box_iou` that it does not take.
        "box_iou_rotated.intel_ext(Tensor boxes1, Tensor boxes2) -> Tensor"}) {
    m.def(schema, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<StandIn>()));
  }
}

void cover_torchvision() {
  static std::mutex mutex;
  static torch::Library* library = nullptr;
  const std::lock_guard lock(mutex);
  const auto find = [](const std::string& name) {
    const auto op = c10::Dispatcher::singleton().findSchema({"torchvision::" + name, ""});
    return op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ? op : std::nullopt;
  };
  if (library || !find("nms")) return;
  library = new torch::Library(torch::Library::IMPL, "torchvision", c10::DispatchKey::CPU, __FILE__,
                               __LINE__);
  Quiet quiet;
  const auto cover = [&](const char* theirs, size_t arguments, const char* ours, Respell respell) {
    const auto op = find(theirs);
    if (!op || op->schema().arguments().size() != arguments) return;
    library->impl(theirs, torch::CppFunction::makeFromBoxedFunctor(
                              std::make_unique<Handover>(*op, ours, respell)));
  };
  cover("nms", 3, "intel_ext::nms", nullptr);
  cover("roi_align", 7, "intel_ext::roi_align", nullptr);
  cover("_roi_align_backward", 11, "intel_ext::_roi_align_backward", respell_backward);
}

}  // namespace intel_ext::overrides
