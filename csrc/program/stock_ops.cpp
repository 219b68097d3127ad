#include "program/stock_ops.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "overrides/overrides.h"

namespace intel_ext::program {
namespace {

using Literals = c10::ArrayRef<std::optional<IValue>>;

bool is_listed(std::string_view name, std::string_view names) {
  return (" " + std::string(names) + " ").find(" " + std::string(name) + " ") != std::string::npos;
}

// TorchScript's own ops on numbers and lists, and on what a tensor is.
constexpr std::string_view kArithmetic =
    "add sub mul div floordiv remainder neg pow sqrt ceil floor eq ne lt le gt ge min max Int "
    "Float Bool ScalarImplicit IntImplicit __not__ __and__ __or__ len slice __getitem__ list";
constexpr std::string_view kSizes = "size sym_size dim numel sym_numel len dtype device";
// Most composite ops may return an operand, though their schemas do not say so. These never do.
constexpr std::string_view kHonest =
    "adaptive_avg_pool2d batch_norm cat concat conv1d conv2d conv3d convolution _convolution "
    "group_norm instance_norm layer_norm linear log_softmax matmul max_pool2d relu6 rms_norm "
    "scaled_dot_product_attention softmax stack upsample_bilinear2d upsample_nearest2d where";

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType || type->kind() == c10::TypeKind::VarType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

int64_t count_tensors(const std::vector<c10::Argument>& arguments) {
  return std::ranges::count_if(arguments, holds_tensors, &c10::Argument::type);
}

// Whether it has such an argument, which is known to be None, false or zero.
bool is_off(const c10::FunctionSchema& schema, Literals literals, const char* name) {
  const auto index = schema.argumentIndexWithName(name);
  if (!index || !literals[*index]) return false;
  const IValue& value = *literals[*index];
  return value.isNone() || (value.isScalar() && value.toScalar().equal(0.0)) ||
         (value.isBool() && !value.toBool());
}

std::optional<Kind> kind_in_script(const c10::FunctionSchema& schema, std::string_view name) {
  if (schema.is_mutable()) return {};
  if (name == "ConstantChunk") return Kind::view;
  if (name == "NumToTensor") return Kind::compute;
  if (is_listed(name, kSizes)) return Kind::size;
  if (!is_listed(name, kArithmetic)) return {};
  if (count_tensors(schema.arguments()) == 0) return Kind::size;
  // `Int` of a tensor reads its element.
  const bool of_lists = is_listed(name, "slice __getitem__ list add") &&
                        schema.arguments()[0].type()->kind() == c10::TypeKind::ListType;
  return of_lists ? Kind::regroup : Kind::alias;
}

std::optional<Kind> kind_in_aten(const c10::OperatorHandle& op, std::string_view name,
                                 Literals literals) {
  const c10::FunctionSchema& schema = op.schema();
  const auto off = [&](const char* argument) { return is_off(schema, literals, argument); };
  const auto has = [&](const char* argument) { return schema.argumentIndexWithName(argument); };
  if (name.ends_with("dropout") || name.ends_with("dropout_")) {
    const bool idle = off("train") && schema.returns().size() == 1;
    return idle ? std::optional(Kind::view) : std::nullopt;
  }
  if ((op.hasTag(at::Tag::nondeterministic_seeded) && !off("dropout_p")) ||
      op.hasTag(at::Tag::inplace_view) || has("running_min") || schema.returns().empty() ||
      (has("running_mean") && !off("running_mean") && !off("training") &&
       !off("use_input_stats")) ||
      is_listed(name, "requires_grad_ detach_ set_ copy_sparse_to_sparse_ _coalesced_ data")) {
    return {};
  }
  if (schema.is_mutable()) {
    const auto is_written = [](const c10::Argument& a) {
      return a.alias_info() && a.alias_info()->isWrite();
    };
    const bool in_place = name.ends_with('_') && is_written(schema.arguments()[0]) &&
                          std::ranges::count_if(schema.arguments(), is_written) == 1;
    return in_place ? std::optional(Kind::write) : std::nullopt;
  }
  if (is_listed(name, kSizes)) return Kind::size;
  // A second tensor may say where the view lies, as for `narrow`.
  const bool is_view = name == "_unsafe_view" || schema.returns()[0].alias_info();
  if (is_view) {
    const bool by_strides = count_tensors(schema.arguments()) == 1 || name.ends_with("_as");
    return by_strides && holds_tensors(schema.arguments()[0].type()) ? Kind::view : Kind::alias;
  }
  const bool is_primitive =
      (op.hasTag(at::Tag::core) || op.hasTag(at::Tag::pointwise)) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      name != "conj_physical";
  return is_primitive || is_listed(name, kHonest) ? Kind::compute : Kind::alias;
}

}  // namespace

std::optional<Op> describe(const torch::jit::Operator& op, Literals literals,
                           const torch::jit::Node* node) {
  c10::OperatorName name = op.schema().operator_name();
  const std::string space = name.name.substr(0, name.name.find("::"));
  const std::string bare = name.name.substr(space.size() + 2);
  Op found = {c10::toString(name), Kind::compute};
  found.emit = ops::find_row(found.name);

  if (space == "intel_ext" && found.emit) {
    if (op.schema().hasAnyAliasInfo()) found.kind = Kind::view;
  } else {
    if (space == "intel_ext") {
      name.name = "aten::" + bare;
      if (!overrides::has_namesake(name)) return {};
      found.name = c10::toString(name);
      found.emit = ops::find_row(found.name);
    } else if (space != "aten" && space != "prim") {
      return {};
    }
    const auto handle = op.isC10Op() ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    const auto kind =
        handle ? kind_in_aten(*handle, bare, literals) : kind_in_script(op.schema(), bare);
    if (!kind) return {};
    found.kind = *kind;
    found.is_override = true;
  }
  found.twin = op.getOperation(node);
  return found;
}

std::optional<Op> describe(const std::string& name, Literals literals) {
  const auto op = torch::jit::findOperatorFor(torch::jit::parseName(name));
  TORCH_CHECK_VALUE(op && op->schema().arguments().size() == literals.size(), "intel_ext: no op ",
                    name, " takes ", literals.size(), " arguments");
  return describe(*op, literals);
}

Op pack_list(c10::TypePtr element) {
  return {"prim::ListConstruct", Kind::regroup, nullptr, [element](Stack& stack) {
            c10::impl::GenericList list(element);
            list.reserve(stack.size());
            for (IValue& item : stack) list.push_back(std::move(item));
            stack.assign(1, std::move(list));
          }};
}

Op unpack_list(size_t count) {
  return {"prim::ListUnpack", Kind::regroup, nullptr, [count](Stack& stack) {
            const IValue list = torch::jit::pop(stack);
            TORCH_CHECK(list.toListRef().size() == count, "expected ", count, " items");
            stack.assign(list.toListRef().begin(), list.toListRef().end());
          }};
}

}  // namespace intel_ext::program
