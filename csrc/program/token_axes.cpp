#include "program/token_axes.h"

#include <numeric>

#include "ops/checks.h"
#include "ops/plain_calls.h"
#include "ops/quantized/call.h"

namespace intel_ext::program {
namespace {

bool is_quantized_linear(const Node& node) {
  return node.op.name.starts_with(ops::kQuantizedLinear);
}

bool is_pointwise(const Node& node) {
  return is_named(
      node, {"aten::add.Tensor",        "aten::add.Scalar", "aten::sub.Tensor", "aten::sub.Scalar",
             "aten::mul.Tensor",        "aten::mul.Scalar", "aten::div.Tensor", "aten::div.Scalar",
             "aten::pow.Tensor_Scalar", "aten::neg",        "aten::rsqrt",      "aten::tanh",
             "aten::sigmoid",           "aten::gelu",       "aten::silu",       "aten::relu",
             "aten::dropout",           "aten::alias",      "aten::contiguous", "aten::to.dtype",
             "intel_ext::match_layout"});
}

// Reads a node's literals, for an operand with these axes.
struct Reader {
  std::optional<int64_t> axis(size_t place) const {
    const IValue* value = editor.literal(node.operands.at(place));
    if (!value || !value->isInt() || value->toInt() < -in.rank || value->toInt() >= in.rank)
      return {};
    return (value->toInt() + in.rank) % in.rank;
  }
  std::optional<int64_t> feature_axis(size_t place) const {
    return axis(place) == in.batch || axis(place) == in.token ? std::nullopt : axis(place);
  }
  std::vector<int64_t> list(size_t place) const {
    const IValue* value = editor.literal(node.operands.at(place));
    return value && value->isIntList() ? value->toIntVector() : std::vector<int64_t>();
  }
  int64_t list_length(size_t place) const {
    const int32_t maker = editor.maker[node.operands.at(place)];
    const bool is_made = maker >= 0 && is_named(editor.graph.nodes[maker], {"prim::ListConstruct"});
    return is_made ? editor.graph.nodes[maker].operands.size() : list(place).size();
  }
  bool ends_in_features(int64_t count) const {
    return count > 0 && std::max(in.batch, in.token) < in.rank - count;
  }
  bool slices_from_start() const {
    const Registers& a = node.operands;
    return is_named(node, {"aten::slice.Tensor"}) &&
           (editor.is_none(a[2]) || editor.is_int(a[2], {0})) && editor.is_int(a[4], {1});
  }

  // For an op whose other operands are settings or weights.
  std::optional<TokenAxes> result() const {
    const auto same_if = [&](bool holds) { return holds ? std::optional(in) : std::nullopt; };
    if (is_reshape(node)) {
      if (in.batch != 0 || in.token != 1 || list_length(1) < 3) return {};
      return TokenAxes{0, 1, list_length(1)};
    }
    if (is_named(node, {"aten::transpose.int", "aten::permute"})) {
      std::vector<int64_t> order(in.rank), given = list(1);
      std::iota(order.begin(), order.end(), 0);
      if (node.operands.size() == 3) {
        if (!axis(1) || !axis(2)) return {};
        std::swap(order[*axis(1)], order[*axis(2)]);
      } else {
        if (!std::ranges::is_permutation(order, given)) return {};
        order = given;
      }
      const auto place = [&](int64_t axis) {
        return std::ranges::find(order, axis) - order.begin();
      };
      return TokenAxes{place(in.batch), place(in.token), in.rank};
    }
    if (is_named(node, {"aten::select.int", "aten::unbind.int"})) {
      const auto gone = feature_axis(1);
      if (!gone || in.rank <= 3) return {};
      return TokenAxes{in.batch - (in.batch > *gone), in.token - (in.token > *gone), in.rank - 1};
    }
    if (is_named(node, {"aten::slice.Tensor"}))
      return same_if(feature_axis(1) || passes_on(editor, node));
    if (is_named(node, {"aten::chunk", "aten::split", "aten::split_with_sizes"}))
      return same_if(feature_axis(2).has_value());
    if (is_named(node, {"aten::cat"})) return same_if(feature_axis(1).has_value());
    if (is_named(node, {"aten::layer_norm", "aten::rms_norm"}))
      return same_if(ends_in_features(list_length(1)));
    if (is_named(node, {"aten::mean.dim"})) {
      const IValue* keeps = editor.literal(node.operands[2]);
      return same_if(list(1) == std::vector<int64_t>{-1} && ends_in_features(1) && keeps &&
                     keeps->toBool());
    }
    return same_if(is_named(node, {"prim::ListUnpack", "aten::__getitem__.t"}));
  }

  const Editor& editor;
  const Node& node;
  TokenAxes in;
};

}  // namespace

bool is_attention(const Node& node) {
  return is_named(node, {"aten::scaled_dot_product_attention"});
}

bool is_reshape(const Node& node) {
  return node.op.name == "aten::view" || node.op.name == "aten::reshape";
}

bool is_linear_layer(const Node& node) {
  return is_named(node, {ops::kLinear}) || is_quantized_linear(node);
}

std::optional<TokenWise> token_wise(const Editor& editor, const Node& node,
                                    const AxesByRegister& known) {
  const Registers& a = node.operands;
  const auto is_known = [&](size_t place) { return known.contains(a[place]); };
  const auto first = std::ranges::find_if(a, [&](Register r) { return known.contains(r); });
  if (first == a.end()) return {};
  const Reader reader = {editor, node, known.at(*first)};
  TokenWise found = {reader.in, {0}};

  if (is_pointwise(node) || is_named(node, {"prim::ListConstruct"})) {
    found.operands.resize(a.size());
    std::iota(found.operands.begin(), found.operands.end(), 0);
    if (!is_pointwise(node) && !std::ranges::all_of(found.operands, is_known)) return {};
  } else if (!is_known(0)) {
    return {};
  } else if (is_attention(node)) {
    found.operands = {0, 1, 2};
    if (reader.in != TokenAxes{0, 2, 4} || !is_known(1) || !is_known(2) ||
        editor.number(a[4]) != 0.0)
      return {};
  } else if (is_linear_layer(node)) {
    // The residuals and, between them, the slope. A quantized layer has no settings among them.
    const auto [before, after] =
        is_quantized_linear(node) ? ops::kQuantizedResiduals : ops::kLinearResiduals;
    constexpr size_t kNormMean = 3;
    found.operands = {0, before, after};
    if (!reader.ends_in_features(1) || !editor.is_none(a[kNormMean]) ||
        !editor.is_none(a[after - 1]))
      return {};
  } else if (const auto axes = reader.result()) {
    found.axes = *axes;
  } else {
    return {};
  }
  for (size_t place = 0; place < a.size(); ++place) {
    if (is_known(place) &&
        (known.at(a[place]) != reader.in || !std::ranges::count(found.operands, place)))
      return {};
  }
  return found;
}

bool passes_on(const Editor& editor, const Node& node) {
  const Registers& a = node.operands;
  return is_named(node, {"aten::alias", "aten::dropout", "aten::contiguous",
                         "intel_ext::match_layout"}) ||
         (Reader{editor, node, {}}.slices_from_start() &&
          (editor.is_none(a[3]) || editor.is_int(a[3], {INT64_MAX})));
}

bool sums_tokens(const Editor& editor, const Node& node, TokenAxes axes) {
  return is_named(node, {"aten::sum.dim_IntList"}) &&
         Reader{editor, node, axes}.list(1) == std::vector{axes.token};
}

bool takes_first_token(const Editor& editor, const Node& node, TokenAxes axes) {
  const Reader reader = {editor, node, axes};
  const bool selects = is_named(node, {"aten::select.int"}) && editor.is_int(node.operands[2], {0});
  return (selects || (reader.slices_from_start() && editor.is_int(node.operands[3], {1}))) &&
         reader.axis(1) == axes.token;
}

}  // namespace intel_ext::program
