// What a block asks as it runs, to learn the layout that stock would have given a result.
// intel_ext/fusion/layout.py says when.
#pragma once

#include "ops/calls.h"
#include "python/bindings.h"

namespace intel_ext::python {

inline bool is_tracing() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// Through the dispatcher, so that a trace records it.
at::Tensor traced_match_layout(const at::Tensor& input, const ops::OptionalTensor& source = {},
                               const ops::OptionalTensor& leader = {});

// Whether stock's result of a `FusedCall`'s convolution alone is channels-last.
using LayoutQuestion = std::function<bool(const ops::Operands&)>;
LayoutQuestion convolution_layout(py::handle fused_call);

}  // namespace intel_ext::python
