#include "ops/table.h"

#include <unordered_map>

namespace intel_ext::ops {
namespace {

std::unordered_map<std::string, Emit>& rows() {
  static auto* table = new std::unordered_map<std::string, Emit>;
  return *table;
}

}  // namespace

Row::Row(const std::string& name, Emit emit) { rows().emplace(name, std::move(emit)); }

Emit find_row(const std::string& name) {
  const auto found = rows().find(name);
  return found == rows().end() ? nullptr : found->second;
}

}  // namespace intel_ext::ops
