// One group's update, for intel_ext/optim: the checks that torch's one-pass kernels leave out, and
// their call.

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_fused_adagrad.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <torch/csrc/Exceptions.h>

#include "cpu/table.h"
#include "cpu/updates.h"
#include "ops/host.h"
#include "python/bindings.h"

namespace intel_ext::python {
namespace {

using Tensors = std::vector<at::Tensor>;

// Those of a group's parameters that have gradients, and their state.
class Operands {
 public:
  // The kernels walk all their tensors in memory order. False if these would not bear that.
  bool gather(py::handle parameters, const py::dict& state, const std::vector<const char*>& names,
              bool has_counts) {
    buffers.resize(names.size());
    for (const py::handle parameter : parameters) {
      if (!is_plain_tensor(parameter.ptr())) return false;
      const at::Tensor& weight = THPVariable_Unpack(parameter.ptr());
      if (!weight.grad().defined()) continue;
      // In low precision they round otherwise than the plain steps do.
      if ((weight.scalar_type() != at::kFloat && weight.scalar_type() != at::kDouble) ||
          !take(weights, weight, weight) || !take(gradients, weight.grad(), weight))
        return false;
      PyObject* own = names.empty() ? nullptr : PyDict_GetItem(state.ptr(), parameter.ptr());
      const auto entry = [&](const char* name) {
        PyObject* found = own && PyDict_Check(own) ? PyDict_GetItemString(own, name) : nullptr;
        return found && is_plain_tensor(found) ? THPVariable_Unpack(found) : at::Tensor();
      };
      for (size_t i = 0; i < names.size(); ++i) {
        if (!take(buffers[i], entry(names[i]), weight)) return false;
      }
      if (has_counts && !take_count(entry("step"))) return false;
    }
    // The kernels order their reads and writes otherwise than the plain steps do.
    std::ranges::sort(spans_);
    const auto overlap = [](const auto& a, const auto& b) { return a.second > b.first; };
    return std::ranges::adjacent_find(spans_, overlap) == spans_.end();
  }

  void count_step() const {
    for (const at::Tensor& count : counts) {
      count.scalar_type() == at::kFloat ? ++*count.mutable_data_ptr<float>()
                                        : ++*count.mutable_data_ptr<double>();
    }
  }

  // Unlike the plain steps, the kernels do not tell autograd that earlier graphs are now stale.
  void mark_written() const {
    for (const at::Tensor& weight : weights) weight.unsafeGetTensorImpl()->bump_version();
  }

  Tensors weights, gradients, counts;
  std::vector<Tensors> buffers;

 private:
  bool take(Tensors& list, const at::Tensor& t, const at::Tensor& like) {
    const auto format =
        like.is_contiguous() ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast;
    if (!t.defined() || !t.is_cpu() || t.layout() != at::kStrided || t.is_nested() ||
        at::isTensorSubclassLike(t) || t.is_neg() || t.is_inference() || t._is_zerotensor() ||
        t.scalar_type() != like.scalar_type() || t.sizes() != like.sizes() ||
        !t.is_contiguous(format) || !ops::is_within_storage(t))
      return false;
    const auto start = reinterpret_cast<uintptr_t>(t.const_data_ptr());
    spans_.emplace_back(start, start + t.nbytes());
    list.push_back(t);
    return true;
  }

  // Checkpoints hold other kinds too, which only the plain steps take.
  bool take_count(const at::Tensor& t) {
    return t.defined() && t.dim() == 0 &&
           (t.scalar_type() == at::kFloat || t.scalar_type() == at::kDouble) && take(counts, t, t);
  }

  std::vector<std::pair<uintptr_t, uintptr_t>> spans_;
};

class Settings {
 public:
  explicit Settings(const py::dict& group) : group_(group) {}

  double number(py::handle value) {
    are_plain &= PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr());
    return are_plain ? value.cast<double>() : 0;
  }
  double operator[](const char* name) { return number(group_[name]); }
  bool is_on(const char* name) const { return group_.contains(name) && py::bool_(group_[name]); }

  bool are_plain = true;  // none that was read is a tensor, say

 private:
  const py::dict& group_;
};

// Returns whether it has made the update. If not, nothing has changed.
bool fused_update(const std::string& kind, const py::dict& group, const py::dict& state,
                  bool starts_momentum) {
  HANDLE_TH_ERRORS
  Settings s(group);
  Operands o;
  const double rate = s["lr"], decay = s["weight_decay"];
  const bool maximize = s.is_on("maximize");
  std::vector<const char*> names;
  std::function<void()> update;
  if (kind == "SGD") {
    const double momentum = s["momentum"], dampening = s["dampening"];
    if (momentum != 0) names = {"momentum_buffer"};
    update = [&, momentum, dampening, nesterov = s.is_on("nesterov")] {
      at::_fused_sgd_(o.weights, o.gradients, momentum != 0 ? o.buffers[0] : Tensors(), decay,
                      momentum, rate, dampening, nesterov, maximize, starts_momentum);
    };
  } else if (kind == "Adagrad") {
    names = {"sum"};
    update = [&, slowing = s["lr_decay"], epsilon = s["eps"]] {
      at::_fused_adagrad_(o.weights, o.gradients, o.buffers[0], o.counts, rate, slowing, decay,
                          epsilon, maximize);
    };
  } else {
    const bool keeps_peak = s.is_on("amsgrad"), decouples = s.is_on("decoupled_weight_decay");
    const py::sequence betas = group["betas"];
    names = {"exp_avg", "exp_avg_sq"};
    if (keeps_peak) names.push_back("max_exp_avg_sq");
    update = [&, keeps_peak, decouples, first = s.number(betas[0]), second = s.number(betas[1]),
              epsilon = s["eps"]] {
      const Tensors peaks = keeps_peak ? o.buffers[2] : Tensors();
      if (decouples) {
        return at::_fused_adamw_(o.weights, o.gradients, o.buffers[0], o.buffers[1], peaks,
                                 o.counts, rate, first, second, decay, epsilon, keeps_peak,
                                 maximize);
      }
      at::_fused_adam_(o.weights, o.gradients, o.buffers[0], o.buffers[1], peaks, o.counts, rate,
                       first, second, decay, epsilon, keeps_peak, maximize);
    };
  }
  if (!s.are_plain || !o.gather(group["params"], state, names, kind != "SGD") || o.weights.empty())
    return false;
  const py::gil_scoped_release release;
  o.count_step();
  update();
  o.mark_written();
  return true;
  END_HANDLE_TH_ERRORS_PYBIND
}

// Lamb's or Lars's, of one parameter, likewise. `settings` are the numbers of
// `cpu::LayerwiseUpdate`.
bool layerwise_update(py::handle parameter, const py::dict& state,
                      const std::vector<std::string>& buffers, std::array<double, 8> settings) {
  HANDLE_TH_ERRORS
  Operands o;
  std::vector<const char*> names;
  for (const std::string& name : buffers) names.push_back(name.c_str());
  if (!o.gather(py::make_tuple(parameter), state, names, false) ||
      o.weights.at(0).scalar_type() != at::kFloat || o.weights[0].numel() == 0)
    return false;
  const py::gil_scoped_release release;
  INTEL_EXT_RECORD("layerwise_update");
  const auto [rate, decay, epsilon, beta1, beta2, first_factor, second_factor, trust] = settings;
  ops::kernels().layerwise_update(
      {o.weights[0].mutable_data_ptr<float>(), o.gradients[0].const_data_ptr<float>(),
       o.buffers.at(0)[0].mutable_data_ptr<float>(),
       names.size() > 1 ? o.buffers[1][0].mutable_data_ptr<float>() : nullptr, o.weights[0].numel(),
       rate, decay, epsilon, beta1, beta2, first_factor, second_factor, trust},
      threads());
  o.mark_written();
  return true;
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

void bind_updates(py::module_& module) {
  module.def("fused_update", fused_update).def("layerwise_update", layerwise_update);
}

}  // namespace intel_ext::python
