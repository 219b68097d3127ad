#include "ops/packed_layer.h"

#include "cpu/table.h"
#include "ops/host.h"
#include "ops/route.h"
#include "runtime/memory.h"
#include "runtime/weight_cache.h"

namespace intel_ext::ops {

void run_packed(cpu::Convolution c, const Tail& tail, const at::Tensor& weight, bool keep,
                c10::function_ref<void(void*)> pack, Emitter& emit) {
  using enum cpu::Method;
  const cpu::Kernels& k = kernels();
  const cpu::Filter& f = c.filter;
  keep = keep && can_be_watched(weight);
  if (const auto scaling = integer_scaling(weight, f.compute, keep))
    c.method = k.choose_for_convolution(c, *scaling);

  const auto room = [&](int64_t bytes) {
    return keep ? empty_bytes(bytes) : empty_result({bytes}, at::kByte);
  };
  const auto make_panels = [&] {
    at::Tensor panels = room(k.packed_bytes(f));
    pack(panels.mutable_data_ptr());
    return panels;
  };
  // Integers are marked by their dtype. Weights that they do not suit become `otherwise`.
  const auto scale = [&](const at::Tensor& panels, const at::Tensor& otherwise) {
    const at::Tensor scaled = room(k.scaled_bytes(f, c.method));
    const bool suits =
        k.scale_weights(f, c.method, panels.const_data_ptr(), scaled.mutable_data_ptr(), threads());
    return suits ? scaled.view(at::kShort) : otherwise;
  };
  const auto prepare = [&](Form::Kind kind, c10::function_ref<at::Tensor()> make) {
    const Form form = {kind, scalar_type_of(f.compute), &k, f.groups, f.far_apart};
    return emit.weight(weight, form, keep, make);
  };

  at::Tensor panels, scaled;
  if (c.method == int16) {
    scaled = panels = prepare(Form::Kind::int16, [&] {
      const at::Tensor floats = make_panels();
      return scale(floats, floats);
    });
  } else {
    panels = prepare(Form::Kind::panels, make_panels);
    if (c.method == int16_winograd)
      scaled = prepare(Form::Kind::transformed, [&] { return scale(panels, empty_bytes(0)); });
  }
  if (!scaled.defined() || scaled.scalar_type() != at::kShort) c.method = direct;
  if (c.method != direct) c.scaled = scaled.const_data_ptr();
  if (c.method != int16) c.packed = panels.const_data_ptr();
  const auto launch = [&] {
    return emit.launch([c, tail] {
      last_method() = kernels().convolution(c, tail.folded(), threads());
      return last_method() != none;
    });
  };
  if (launch()) return;

  // An input that is not finite, or nearly so, is too rare to keep a second copy for.
  keep = false;
  panels = prepare(Form::Kind::panels, make_panels);
  std::tie(c.packed, c.method) = std::pair(panels.const_data_ptr(), direct);
  launch();
}

}  // namespace intel_ext::ops
