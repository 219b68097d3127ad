// Each rewrite is tried on every node, as the last of its pattern. Its row decides as it runs
// whether it fits the operands' shapes and dtypes, so a match need not.

#include "program/rewrites.h"

#include <cmath>
#include <map>

#include "ops/as_written.h"
#include "ops/checks.h"
#include "ops/layout.h"
#include "ops/plain_calls.h"
#include "ops/quantized/call.h"
#include "program/match.h"
#include "program/stages.h"
#include "program/token_axes.h"

namespace intel_ext::program {
namespace {

// `body(a, b)` or `body(b, a)`, of a product's or a sum's two operands.
template <class Body>
bool either_way(const Match& match, const Registers& operands, const Body& body) {
  Match first = match, second = match;
  return body(first, operands[0], operands[1]) || body(second, operands[1], operands[0]);
}

bool is_last_axis(const Editor& e, Register axes) {
  const IValue* list = e.literal(axes);
  return list && list->isIntList() && list->toIntVector() == std::vector<int64_t>{-1};
}

// weight * (wide * rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(dtype)
template <bool kWithSum>
bool rms_norm(Match& match) {
  if (!is_named(match.last(), {"aten::mul.Tensor"})) return false;
  return either_way(
      match, match.last().operands, [](Match& outer, Register weight, Register scaled) {
        const Registers* narrow = outer.take(scaled, {"aten::to.dtype"});
        const Registers* product = outer.take(narrow ? (*narrow)[0] : scaled, {"aten::mul.Tensor"});
        return product &&
               either_way(outer, *product, [&](Match& m, Register wide, Register inverse) {
                 Editor& e = m.editor;
                 const Registers* root = m.take(inverse, {"aten::rsqrt"});
                 const Registers* sum = root ? m.take((*root)[0], {"aten::add"}) : nullptr;
                 const Registers* mean =
                     is_plain_sum(e, sum) ? m.take((*sum)[0], {"aten::mean.dim"}) : nullptr;
                 const Registers* square =
                     mean ? m.take((*mean)[0], {"aten::pow.Tensor_Scalar"}) : nullptr;
                 if (!square || e.number((*square)[1]) != 2.0 || !e.number((*sum)[1]) ||
                     !is_last_axis(e, (*mean)[1]) || !e.literal((*mean)[2]) ||
                     !e.literal((*mean)[2])->toBool() || !e.is_none((*mean)[3])) {
                   return false;
                 }
                 // T5 widens only what it squares, and the product promotes the rest.
                 const Registers* widen = m.take((*square)[0], {"aten::to.dtype"});
                 if ((*square)[0] != wide && (!widen || (*widen)[0] != wide)) return false;
                 if (widen &&
                     !(e.is_int((*widen)[1], {int64_t(at::kFloat)}) && e.is_none((*widen)[4])))
                   return false;
                 if (narrow && !e.is_none((*narrow)[4])) return false;
                 // Without both casts it is the kernel's formula only in float32.
                 const Register dtype =
                     narrow && widen ? (*narrow)[1] : e.graph.new_register(at::kFloat);
                 if (narrow && !widen && !e.is_int((*narrow)[1], {int64_t(at::kFloat)}))
                   return false;
                 const Register epsilon = e.graph.new_register(*e.number((*sum)[1]));
                 const Registers operands = {widen ? (*widen)[0] : wide, weight, epsilon, dtype};
                 return kWithSum
                            ? m.replace_norm("program::rms_norm", "program::add_rms_norm", operands)
                            : m.replace("program::rms_norm", operands);
               });
      });
}

// One of stock's norms, after a residual sum.
bool summed_norm(Match& m) {
  const bool is_rms = is_named(m.last(), {"aten::rms_norm"});
  return (is_rms || is_named(m.last(), {"aten::layer_norm"})) &&
         m.replace_norm("", is_rms ? "program::add_rms_norm.stock" : "program::add_layer_norm",
                        m.last().operands);
}

// x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin
bool rotary(Match& m) {
  Editor& e = m.editor;
  const Registers& sum = m.last().operands;
  if (!is_named(m.last(), {"aten::add.Tensor"}) || !is_plain_sum(e, &sum)) return false;
  const Registers *straight = m.take(sum[0], {"aten::mul.Tensor"}),
                  *turned = m.take(sum[1], {"aten::mul.Tensor"});
  const Registers* cat = straight && turned ? m.take((*turned)[0], {"aten::cat"}) : nullptr;
  const Registers* halves =
      cat && e.is_int((*cat)[1], {-1, 3}) ? m.take((*cat)[0], {"prim::ListConstruct"}) : nullptr;
  const Registers* negated =
      halves && halves->size() == 2 ? m.take((*halves)[0], {"aten::neg"}) : nullptr;
  if (!negated) return false;
  const Register x = (*straight)[0];
  const Registers *high = m.take((*negated)[0], {"aten::slice.Tensor"}),
                  *low = m.take((*halves)[1], {"aten::slice.Tensor"});
  for (const Registers* slice : {low, high}) {
    if (!slice || (*slice)[0] != x || !e.is_int((*slice)[1], {-1, 3}) ||
        !e.is_int((*slice)[4], {1}))
      return false;
  }
  if (!(e.is_none((*low)[2]) || e.is_int((*low)[2], {0})) ||
      !(e.is_none((*high)[3]) || e.is_int((*high)[3], {INT64_MAX}))) {
    return false;
  }
  return m.replace("program::rotary", {x, (*straight)[1], (*turned)[1], (*low)[3], (*high)[2]});
}

// softmax(query @ keys * factor + mask) @ value, with casts, and a dropout that drops nothing.
bool attention(Match& m) {
  Editor& e = m.editor;
  const std::initializer_list<std::string_view> products = {"aten::matmul", "aten::bmm"};
  if (!is_named(m.last(), products)) return false;
  Register r = m.last().operands[0];
  // Takes the step that makes `r`, and moves on to its first operand.
  const auto step = [&](std::initializer_list<std::string_view> names) {
    const Registers* operands = m.take(r, names);
    if (operands) r = (*operands)[0];
    return operands;
  };
  step({"aten::dropout"});
  const Registers* cast = step({"aten::to.dtype"});
  const Registers* softmax = step({"aten::softmax.int"});
  if (!softmax || (cast && !e.is_none((*cast)[4]))) return false;
  // A mask for each window of an image is added to a view of the scores, after their bias.
  const Registers* merged = step({"aten::view"});
  const Registers* windowed = merged ? step({"aten::add.Tensor"}) : nullptr;
  const Registers* split = windowed ? step({"aten::view"}) : nullptr;
  if (merged && (!split || !is_plain_sum(e, windowed))) return false;
  const Registers* fill = step({"aten::masked_fill.Scalar"});
  const Registers* sum = fill ? nullptr : step({"aten::add.Tensor"});
  if ((fill && e.number((*fill)[2]) != -INFINITY) || (sum && !is_plain_sum(e, sum))) return false;
  const Registers* quotient = step({"aten::div.Scalar", "aten::div.Tensor"});
  const Registers* scaled = quotient ? quotient : step({"aten::mul.Scalar", "aten::mul.Tensor"});
  const Registers* scores = step(products);
  if (!scores) return false;

  r = (*scores)[0];
  if (!scaled && e.reads[r] == 1) scaled = step({"aten::mul.Scalar"});
  if (Match trial = m; !scaled && e.reads[r] == 1) {
    const Registers* product = trial.take(r, {"aten::mul.Tensor"});
    if (product && e.number((*product)[1])) scaled = step({"aten::mul.Tensor"});
  }
  Register factor = scaled ? (*scaled)[1] : e.graph.new_register(1.0);
  if (const auto number = e.number(factor)) factor = e.graph.new_register(*number);
  const Register none = e.graph.new_register(IValue());
  // A factor that is a tensor has no row, nor has a mask that is a number.
  const ops::Emit emit = [row = ops::find_row("program::attention")](ops::Emitter& emitter,
                                                                     Stack& stack) {
    return stack[3].isScalar() && (stack[11].isTensor() || stack[11].isNone()) &&
           row(emitter, stack);
  };
  return m.replace(
      "program::attention",
      {r, (*scores)[1], m.last().operands[1], factor, e.graph.new_register(quotient != nullptr),
       sum ? (*sum)[1] : none, fill ? (*fill)[1] : none, (*softmax)[1], (*softmax)[2],
       cast ? (*cast)[1] : none, merged ? (*split)[1] : none, merged ? (*windowed)[1] : none,
       merged ? (*merged)[1] : none},
      emit);
}

bool is_zero_padding(const Editor& e, const Node& node) {
  const Registers& a = node.operands;
  const bool is_constant = is_named(node, {"aten::constant_pad_nd"}) ||
                           (is_named(node, {"aten::pad"}) && e.literal(a[2]) &&
                            e.literal(a[2])->toStringRef() == "constant");
  return is_constant && (e.is_none(a.back()) || e.number(a.back()) == 0.0);
}

// Takes the convolution's operands, and then the amounts as `pad` has them: the last axis first.
bool convolve_padded(const ops::Emit& convolve, ops::Emitter& emit, Stack& stack) {
  enum { kInput, kWeight, kPadding = 4, kTransposed = 6, kChannelsLast = 9 };
  const at::DimVector amounts = torch::jit::pop(stack).toDimVector(),
                      own = stack[kPadding].toDimVector();
  const at::Tensor& input = stack[kInput].toTensor();
  const size_t axes = std::max<int64_t>(stack[kWeight].toTensor().dim() - 2, 0);
  if (stack[kTransposed].toBool() || (stack.back().toInt() & ops::kSamePadding) ||
      input.numel() == 0 || size_t(input.dim()) != axes + 2 || amounts.size() % 2 ||
      amounts.size() > 2 * axes || (own.size() != 1 && own.size() != axes)) {
    return false;
  }
  // Padding gives its result plain strides, by which stock chooses a layout.
  const bool is_ambiguous = input.size(1) == 1 || input.numel() == input.size(0) * input.size(1);
  if (!stack[kChannelsLast].toBool() && (is_ambiguous || axes != 2)) return false;
  std::vector<int64_t> padding(2 * axes);
  for (size_t i = 0; i < 2 * axes; ++i) {
    const size_t axis = i % axes, place = 2 * (axes - 1 - axis) + i / axes;
    const int64_t amount = place < amounts.size() ? amounts[place] : 0;
    if (amount < 0 || amount > INT16_MAX || own[axis % own.size()] < 0) return false;
    padding[i] = own[axis % own.size()] + amount;
  }
  stack[kPadding] = padding;
  return convolve(emit, stack);
}

// A tensor with the sizes and strides that stock gives to a padded one, and any elements.
ops::OptionalTensor like_padded(ops::Emitter& emit, const at::Tensor& input,
                                at::IntArrayRef amounts) {
  if (amounts.empty() || amounts.size() % 2 || std::ssize(amounts) > 2 * input.dim() ||
      std::ranges::min(amounts) < 0 || std::ranges::max(amounts) > INT16_MAX)
    return {};
  if (std::ranges::max(amounts) == 0)
    return input.is_non_overlapping_and_dense() ? ops::OptionalTensor(input) : std::nullopt;
  at::DimVector sizes(input.sizes());
  for (size_t i = 0; i < amounts.size(); ++i) sizes[sizes.size() - 1 - i / 2] += amounts[i];
  return ops::looks_channels_last(input)
             ? ops::empty_channels_last(sizes, input.scalar_type(), emit)
             : emit.result(sizes, input.scalar_type());
}

// Has those that only ask about the layout of a padded tensor ask about one that is never filled.
void spare_layout_questions(Editor& e) {
  for (int32_t i = 0; i < std::ssize(e.graph.nodes); ++i) {
    if (!is_zero_padding(e, e.graph.nodes[i])) continue;
    Node empty = e.graph.nodes[i];
    std::vector<Register*> questions;
    for (Node& reader : e.graph.nodes) {
      const bool matches = is_named(reader, {"intel_ext::match_layout"});
      for (size_t k = matches;
           k < reader.operands.size() && (matches || reader.op.kind == Kind::size); ++k) {
        if (reader.operands[k] == empty.results[0]) questions.push_back(&reader.operands[k]);
      }
    }
    if (questions.empty()) continue;
    empty.results = {e.graph.new_register()};
    for (Register* question : questions) *question = empty.results[0];
    empty.op = {"program::like_padded", Kind::alias,
                [row = ops::unboxed(like_padded)](ops::Emitter& emit, Stack& stack) {
                  stack.resize(2);
                  return row(emit, stack);
                },
                empty.op.twin};
    e.insert(i++, std::move(empty));
  }
}

// Zeros around a convolution's input, which its kernel need not be given.
bool padding(Match& m) {
  if (!is_named(m.last(), {ops::kConvolution})) return false;
  Registers operands = m.last().operands;
  const Registers* pad = m.take(operands[0], {"aten::pad", "aten::constant_pad_nd"});
  if (!pad || !is_zero_padding(m.editor, m.editor.graph.nodes[m.editor.maker[operands[0]]]))
    return false;
  operands[0] = (*pad)[0];
  operands.push_back((*pad)[1]);
  return m.replace(ops::kConvolution, operands, std::bind_front(convolve_padded, m.last().op.emit));
}

// A BatchNorm and its activation ahead of a layer, as in DenseNet.
bool activated_norm(Match& m) {
  const Node& last = m.last();
  if (last.operands.size() != 1) return false;
  for (const std::string name : {"relu", "silu", "hardswish", "mish"}) {
    if (!is_named(last, {"aten::" + name, "aten::" + name + "_"})) continue;
    const Registers* norm = m.take(last.operands[0], {"aten::batch_norm"});
    if (!norm) return false;
    Registers operands = *norm;
    operands.push_back(m.editor.graph.new_register(name));
    return m.replace_with_stand_ins("program::activated_norm", operands, {last.operands[0]});
  }
  return false;
}

// A product that a convolution alone reads, as at the end of squeeze-and-excite.
bool gate(Match& m) {
  if (!is_named(m.last(), {ops::kConvolution})) return false;
  Registers operands = m.last().operands;
  const Registers* product = m.take(operands[0], {"aten::mul.Tensor"});
  if (!product) return false;
  operands[0] = (*product)[0];
  operands.push_back((*product)[1]);
  return m.replace_with_stand_ins("program::gated_convolution", operands, {m.last().operands[0]});
}

// Convolutions that a `cat` alone reads.
bool cat_in_place(Match& m) {
  Editor& e = m.editor;
  const Registers* pieces = is_named(m.last(), {"aten::cat"})
                                ? m.take(m.last().operands[0], {"prim::ListConstruct"})
                                : nullptr;
  if (!pieces || !e.is_int(m.last().operands[1], {1, -3})) return false;
  Registers operands = {m.last().operands[1]}, unmade;
  for (const Register piece : *pieces) {
    const Registers* layer =
        e.element_reads(piece) == 1 ? m.take(piece, {ops::kConvolution}) : nullptr;
    operands.push_back(layer ? e.graph.new_register(IValue()) : piece);
    if (!layer) continue;
    operands.insert(operands.end(), layer->begin(), layer->end());
    unmade.push_back(piece);
  }
  return !unmade.empty() && m.replace_with_stand_ins("program::cat_in_place", operands, unmade);
}

// A boolean mask that several layers' attention reads is made an addend ahead of the first.
void convert_masks_once(Editor& e) {
  std::map<Register, std::pair<Register, int32_t>> addends;  // with the node that makes each
  for (int32_t i = 0; i < std::ssize(e.graph.nodes); ++i) {
    if (e.is_taken[i] || !is_attention(e.graph.nodes[i])) continue;
    Node attention = e.graph.nodes[i];
    const Register mask = attention.operands[kAttentionMask];
    if (e.is_none(mask) || e.reads[mask] < 2) continue;
    if (!addends.contains(mask) || e.may_be_written(mask, addends[mask].second, i)) {
      const ops::Emit convert = [row = ops::find_row("program::additive_mask")](ops::Emitter& emit,
                                                                                Stack& stack) {
        if (stack[0].isTensor()) return row(emit, stack);
        stack.pop_back();  // None stays None
        return true;
      };
      addends[mask] = {e.graph.new_register(), i};
      e.insert(i++, {{"program::additive_mask", Kind::alias, convert},
                     {mask, e.graph.new_register(false)},
                     {addends[mask].first}});
    }
    attention.operands[kAttentionMask] = addends[mask].first;
    e.replace({i}, std::move(attention));
  }
}

// Attention need be no more exact than the layers that make its operands.
void loosen_attention(Editor& e) {
  enum Source { kNoLayer, kRounded, kExact };
  std::vector<Source> sources(e.graph.literals.size());  // the most exact of each register's last
  for (Node& node : e.graph.nodes) {
    const std::string& name = node.op.name;
    const Registers& a = node.operands;
    Source source = kNoLayer;
    if (name == ops::kLinear) {
      source = e.is_int(a[ops::kLinearDtype], {int64_t(at::kBFloat16)}) ? kRounded : kExact;
    } else if (name.starts_with(ops::kQuantizedLinear)) {
      source = name.ends_with(".none") ? kExact : kRounded;
    } else if (is_named(node, {ops::kConvolution, "aten::linear", "aten::addmm"})) {
      source = kExact;
    } else if (node.op.kind != Kind::size) {
      for (const Register r : a) source = std::max(source, sources[r]);
    }
    for (const Register r : node.results) sources[r] = source;
    if (!node.op.emit ||
        !(is_attention(node) ||
          is_named(node, {"program::attention", "program::packed_attention"})) ||
        sources[a[0]] != kRounded || sources[a[1]] == kExact || sources[a[2]] == kExact)
      continue;
    node.op.emit = [row = std::move(node.op.emit)](ops::Emitter& emit, Stack& stack) {
      emit.is_among_rounded = !ops::autocast_is_turned_off(at::kCPU);
      return row(emit, stack);
    };
  }
}

void apply(Editor& editor, std::initializer_list<bool (*)(Match&)> rules) {
  for (const auto rule : rules) {
    for (size_t i = 0; i < editor.graph.nodes.size(); ++i) {
      if (Match match(editor, i); !editor.is_taken[i]) rule(match);
    }
  }
}

}  // namespace

Graph rewritten_for_gradients(Graph graph) {
  Editor editor(graph);
  apply(editor, {rms_norm<false>, rotary});
  return graph;
}

void rewrite(Graph& graph) {
  Editor editor(graph);
  spare_layout_questions(editor);
  apply(editor, {rms_norm<true>, summed_norm, rotary, attention, padding, activated_norm, gate,
                 cat_in_place});
  convert_masks_once(editor);
  loosen_attention(editor);
  join_linear_layers(editor);
}

}  // namespace intel_ext::program
