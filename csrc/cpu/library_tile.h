// Another library's micro-kernel, which stands in for our register tiles where it has AMX.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace intel_ext::cpu {

// What a step of four bytes holds: a float, a pair of bf16, or a quad of bytes. Those are unsigned
// in the rows and signed in the panel, and their sums are int32.
enum class Operands : uint8_t { f32, bf16, bytes };
inline constexpr int kOperandKinds = 3;

// The library compiles and keeps a kernel for each shape and stride, so we give it few. Rows and
// steps come in sixteens, as AMX's tiles hold them.
inline constexpr int64_t kLibraryUnit = 16;
inline constexpr int64_t kLibraryRows = 2 * kLibraryUnit;
inline constexpr int64_t kLibrarySteps = 16 * kLibraryUnit;
// The extra line keeps rows in different cache sets.
inline constexpr int64_t kLibraryRowSteps = kLibrarySteps + 16;

struct LibraryCall {
  Operands operands;
  int64_t rows;
  int64_t columns;
  int64_t steps;
  const void* left;   // [row][kLibraryRowSteps]
  const void* panel;  // [step][column]
  void* sums;         // [row][column]
  bool accumulate;
};

struct LibraryTile {
  void (*multiply)(const LibraryCall&);
  // After some calls, and before this thread runs any other code.
  void (*release)(Operands);
  bool (*is_enabled)();
};

// Null where our own tiles run.
const LibraryTile* library_tile(Operands operands);
void set_library_tile(Operands operands, const LibraryTile* tile);

}  // namespace intel_ext::cpu
#pragma GCC visibility pop
