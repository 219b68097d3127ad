// Script modules as objects. Other modules share the stock class of one, and so its graphs.

#include <torch/csrc/jit/api/function_impl.h>

#include <map>
#include <mutex>

#include "jit/rewrites.h"

namespace intel_ext::jit {
namespace {

using c10::ClassTypePtr;
using torch::jit::Function;

struct Origin {
  std::weak_ptr<c10::ClassType> stock;
  Options options;
};

// By the fused class, so that a module's copies find theirs too. A compilation unit owns both.
struct Origins {
  std::mutex mutex;
  std::map<std::weak_ptr<c10::ClassType>, Origin, std::owner_less<>> of;
} origins;

// Copies a method or hook of the class `from` for the class `to`.
Function* copy_function(Function& function, const ClassTypePtr& from, const ClassTypePtr& to) {
  const auto unit = to->compilation_unit();
  const c10::QualifiedName name(*to->name(), function.name());
  if (Function* copied = unit->find_function(name)) return copied;  // a hook may be listed twice
  const auto retype = [&](c10::TypePtr type) -> c10::TypePtr {
    if (type == from) return to;
    return type;
  };
  function.ensure_defined();
  const auto graph = torch::jit::toGraphFunction(function).graph()->copy();
  graph->remapTypes(retype);
  Function* copied = unit->create_function(name, graph);
  copied->setSchema(function.getSchema().cloneWithRemappedTypes(retype));
  return copied;
}

void copy_missing_methods(const ClassTypePtr& from, const ClassTypePtr& to) {
  for (Function* method : from->methods()) {
    if (!to->findMethod(method->name())) to->addMethod(copy_function(*method, from, to));
  }
}

// `Module::clone` would drop the hooks and properties, and clone every child.
ClassTypePtr copy_class(const ClassTypePtr& stock,
                        const std::shared_ptr<torch::jit::CompilationUnit>& unit) {
  c10::QualifiedName name = unit->mangle(*stock->name());
  while (unit->get_class(name)) name = unit->mangle(name);
  const ClassTypePtr copy = c10::ClassType::create(name, unit, /*is_module=*/true);
  unit->register_type(copy);
  for (size_t i = 0; i < stock->numAttributes(); ++i) {
    copy->addAttribute(stock->getAttributeName(i), stock->getAttribute(i), stock->is_parameter(i),
                       stock->is_buffer(i));
  }
  for (size_t i = 0; i < stock->numConstants(); ++i)
    copy->addConstant(stock->getConstantName(i), stock->getConstant(i));
  copy_missing_methods(stock, copy);
  for (Function* hook : stock->getForwardPreHooks())
    copy->addForwardPreHook(copy_function(*hook, stock, copy));
  for (Function* hook : stock->getForwardHooks())
    copy->addForwardHook(copy_function(*hook, stock, copy));
  for (const auto& [property, getter, setter] : stock->properties()) {
    copy->addProperty(property, copy_function(*getter, stock, copy),
                      setter ? copy_function(*setter, stock, copy) : nullptr);
  }
  return copy;
}

// Both classes have the same attributes, in the same order.
void set_class(const torch::jit::Module& module, const ClassTypePtr& type) {
  c10::ivalue::Object& object = *module._ivalue();
  const auto twin = c10::ivalue::Object::create(c10::StrongTypePtr(object.compilation_unit(), type),
                                                object.slots().size());
  for (size_t i = 0; i < object.slots().size(); ++i) twin->setSlot(i, object.getSlot(i));
  object = *twin;  // which leaves its counts of references alone
}

}  // namespace

void fuse_module(const torch::jit::Module& module, const Options& options) {
  unfuse_module(module);
  const ClassTypePtr stock = module.type(), fused = copy_class(stock, stock->compilation_unit());
  for (Function* method : fused->methods())
    fuse_method(torch::jit::toGraphFunction(*method).graph(), module, options);
  set_class(module, fused);
  const std::lock_guard lock(origins.mutex);
  std::erase_if(origins.of, [](const auto& entry) { return entry.first.expired(); });
  origins.of[fused] = {stock, options};
}

bool unfuse_module(const torch::jit::Module& module) {
  const std::lock_guard lock(origins.mutex);
  const auto found = origins.of.find(module.type());
  if (found == origins.of.end()) return false;
  const ClassTypePtr stock = found->second.stock.lock();
  copy_missing_methods(module.type(), stock);  // those that `define` has added since
  set_class(module, stock);
  return true;
}

std::optional<Options> options_of(const torch::jit::Module& module) {
  const std::lock_guard lock(origins.mutex);
  const auto found = origins.of.find(module.type());
  if (found == origins.of.end()) return {};
  return found->second.options;
}

std::optional<torch::jit::Module> stock_twin(const torch::jit::Module& module) {
  const torch::jit::Module same = module._ivalue()->copy();
  unfuse_module(same);
  // A class of its own has executors of its own, and they go when its unit does.
  const auto unit = std::make_shared<torch::jit::CompilationUnit>();
  const ClassTypePtr type = copy_class(same.type(), unit);
  type->addConstant(kStockMark, true);
  for (Function* method : type->methods()) {
    const auto graph = torch::jit::toGraphFunction(*method).graph();
    inline_calls(graph);
    if (std::ranges::any_of(all_nodes(graph->block()), is_our_op)) return {};
  }
  const auto& slots = same._ivalue()->slots();
  const auto twin = c10::ivalue::Object::create(c10::StrongTypePtr(unit, type), slots.size());
  for (size_t i = 0; i < slots.size(); ++i) twin->setSlot(i, slots[i]);
  return torch::jit::Module(twin);
}

torch::jit::Module copy_module(const torch::jit::Module& module,
                               const std::unordered_map<std::string, torch::jit::Module>& children,
                               const std::function<at::Tensor(at::Tensor)>& copy_tensor) {
  const auto copy = module._ivalue()->copy();
  c10::IValue::HashIdentityIValueMap memo;
  for (size_t i = 0; i < copy->slots().size(); ++i) {
    const c10::IValue value = copy->getSlot(i);
    if (value.isModule()) {
      const auto child = children.find(module.type()->getAttributeName(i));
      copy->setSlot(i, child != children.end()
                           ? child->second._ivalue()
                           : copy_module(value.toObject(), {}, copy_tensor)._ivalue());
      continue;
    }
    value.visit([&](const c10::IValue& part) {
      if (part.isTensor() && part.toTensor().defined()) memo[part] = copy_tensor(part.toTensor());
      return part.isCustomClass();
    });
    copy->setSlot(i, value.deepcopy(memo));
  }
  return copy;
}

}  // namespace intel_ext::jit
