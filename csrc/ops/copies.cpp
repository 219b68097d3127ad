// Stock ops that only move elements. Here they run on the team and write into the workspace, so
// neither they nor their readers are bound again on each call.

#include <ATen/InferSize.h>
#include <ATen/TensorIterator.h>
#include <ATen/TensorUtils.h>
#include <c10/util/strides.h>

#include <cstring>

#include "ops/checks.h"
#include "ops/host.h"
#include "ops/layout.h"
#include "ops/table.h"

namespace intel_ext::ops {
namespace {

// Stock's vector loop beats a call of memcpy for each run that is shorter.
constexpr int64_t kShortestRun = 64;  // bytes

// Stock copies fewer elements on the calling thread, and a program may then keep the result.
bool is_large(const at::Tensor& t) { return t.numel() > at::internal::GRAIN_SIZE; }

// A copy between two views of one shape, as runs of adjacent bytes.
class Runs {
 public:
  Runs(const at::Tensor& from, at::IntArrayRef to_strides)
      : from_(static_cast<const char*>(from.const_data_ptr())), bytes_(from.element_size()) {
    const int64_t unit = bytes_;
    for (int64_t i = from.dim(); i-- > 0;) {
      const Axis axis = {from.size(i), from.stride(i) * unit, to_strides[i] * unit};
      if (axes_.empty() && axis.from == bytes_ && axis.to == bytes_) {
        bytes_ *= axis.size;
      } else if (axis.size > 1) {
        axes_.push_back(axis);
        count_ *= axis.size;
      }
    }
  }

  bool are_long() const { return bytes_ >= kShortestRun; }

  void launch(Emitter& emit, void* to) const {
    emit.launch([*this, to] {
      share_bytes(count_ * bytes_, [&](int64_t at, int64_t end) { copy(at, end, (char*)to); });
    });
  }

 private:
  struct Axis {
    int64_t size, from, to;
  };

  // From byte `at` of the runs, laid end to end.
  void copy(int64_t at, int64_t end, char* to) const {
    at::DimVector place(axes_.size());
    const char* from = from_;
    int64_t run = at / bytes_;
    for (size_t i = 0; i < axes_.size(); run /= axes_[i++].size) {
      place[i] = run % axes_[i].size;
      from += place[i] * axes_[i].from, to += place[i] * axes_[i].to;
    }
    for (int64_t skipped = at % bytes_; at < end; at += bytes_ - std::exchange(skipped, 0)) {
      std::memcpy(to + skipped, from + skipped, std::min(bytes_ - skipped, end - at));
      for (size_t i = 0; i < axes_.size(); ++i) {
        const int64_t move = ++place[i] < axes_[i].size ? 1 : 1 - std::exchange(place[i], 0);
        from += move * axes_[i].from, to += move * axes_[i].to;
        if (move == 1) break;
      }
    }
  }

  const char* from_;
  int64_t bytes_, count_ = 1;
  c10::SmallVector<Axis, 4> axes_;  // innermost first
};

OptionalTensor copy_in_order(Emitter& emit, const at::Tensor& input, at::IntArrayRef sizes) {
  const Runs runs(input, c10::contiguous_strides(input.sizes()));
  if (!runs.are_long()) return {};
  INTEL_EXT_RECORD("copy_runs");
  at::Tensor out = emit.result(sizes, input.scalar_type());
  runs.launch(emit, out.mutable_data_ptr());
  return out;
}

OptionalTensor contiguous(Emitter& emit, const at::Tensor& input, at::MemoryFormat format) {
  if (!is_large(input) || format != at::MemoryFormat::Contiguous || input.is_contiguous())
    return {};
  return copy_in_order(emit, input, input.sizes());
}

OptionalTensor reshape(Emitter& emit, const at::Tensor& input, at::IntArrayRef shape) {
  if (!is_large(input) || input.is_contiguous()) return {};
  const at::DimVector sizes = at::infer_size_dv(shape, input.numel());
  if (at::detail::computeStride(input.sizes(), input.strides(), sizes)) return {};
  return copy_in_order(emit, input, sizes);
}

// Of other tensors stock's copies may have other strides.
bool has_plain_strides(const at::Tensor& t) {
  return t.strides().equals(c10::contiguous_strides(t.sizes())) &&
         !std::ranges::count(t.sizes().slice(1), 1);
}

OptionalTensor pad_by_nothing(Emitter& emit, const at::Tensor& input, at::IntArrayRef amounts,
                              std::string mode, std::optional<double>) {
  if (!is_large(input) || !has_plain_strides(input) || mode != "constant" || amounts.size() % 2 ||
      std::ssize(amounts) > 2 * input.dim() || std::ranges::count(amounts, 0) < std::ssize(amounts))
    return {};
  return copy_in_order(emit, input, input.sizes());
}

OptionalTensor roll(Emitter& emit, const at::Tensor& input, at::IntArrayRef shifts,
                    at::IntArrayRef axes) {
  if (!is_large(input) || !has_plain_strides(input) || axes.empty() || shifts.size() != axes.size())
    return {};
  // Each axis cuts every block in two. A block goes to an offset in the result.
  std::vector<std::pair<at::Tensor, int64_t>> blocks = {{input, 0}};
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = at::maybe_wrap_dim(axes[i], input.dim()), size = input.size(axis);
    const int64_t shift = (shifts[i] % size + size) % size;
    for (size_t k = blocks.size(); k-- > 0 && shift;) {
      const auto [block, offset] = blocks[k];
      if (block.size(axis) != size) return {};
      blocks[k] = {block.narrow(axis, size - shift, shift), offset};
      blocks.emplace_back(block.narrow(axis, 0, size - shift), offset + shift * input.stride(axis));
    }
  }
  const auto runs_of = [&](const auto& block) { return Runs(block.first, input.strides()); };
  if (!std::ranges::all_of(blocks, &Runs::are_long, runs_of)) return {};
  INTEL_EXT_RECORD("copy_runs");
  at::Tensor out = emit.result(input.sizes(), input.scalar_type());
  char* to = static_cast<char*>(out.mutable_data_ptr());
  for (const auto& block : blocks)
    runs_of(block).launch(emit, to + block.second * input.element_size());
  return out;
}

// It gives up at an index that is out of range, and the stock op raises.
OptionalTensor take_rows(Emitter& emit, const at::Tensor& table, const at::Tensor& indices,
                         bool counts_back) {
  if (table.dim() != 2 || !has_kernels(table.scalar_type()) || !has_plain_strides(table) ||
      indices.scalar_type() != at::kLong || !indices.is_contiguous() || indices.dim() == 0 ||
      indices.numel() == 0 || table.numel() == 0)
    return {};
  INTEL_EXT_RECORD("take_rows");
  at::DimVector sizes(indices.sizes());
  sizes.push_back(table.size(1));
  at::Tensor out = emit.result(sizes, table.scalar_type());
  const bool stands = emit.launch(
      [from = static_cast<const char*>(table.const_data_ptr()), to = (char*)out.mutable_data_ptr(),
       picks = std::span(indices.const_data_ptr<int64_t>(), indices.numel()), rows = table.size(0),
       bytes = table.size(1) * table.element_size(), counts_back] {
        const auto [least, most] = std::ranges::minmax(picks);
        if (least < (counts_back ? -rows : 0) || most >= rows) return false;
        share_bytes(picks.size() * bytes, [&](int64_t at, int64_t end) {
          for (int64_t i = at / bytes; i < end / bytes; ++i)
            std::memcpy(to + i * bytes, from + (picks[i] + (picks[i] < 0) * rows) * bytes, bytes);
        });
        return true;
      });
  return stands ? OptionalTensor(std::move(out)) : std::nullopt;
}

OptionalTensor embedding(Emitter& emit, const at::Tensor& table, const at::Tensor& indices, int64_t,
                         bool, bool) {
  return take_rows(emit, table, indices, /*counts_back=*/false);
}

OptionalTensor index(Emitter& emit, const at::Tensor& table, c10::List<OptionalTensor> indices) {
  const OptionalTensor first = indices.size() == 1 ? indices.get(0) : std::nullopt;
  if (!given(first) || first->dim() != 1) return {};
  return take_rows(emit, table, *first, /*counts_back=*/true);
}

// Of channels-last images or volumes, by whole factors.
OptionalTensor repeat_pixels(Emitter& emit, const at::Tensor& input, at::OptionalIntArrayRef wanted,
                             std::optional<at::ArrayRef<double>> factors) {
  const size_t axes = wanted ? wanted->size() : factors ? factors->size() : 0;
  if (wanted.has_value() == factors.has_value() || size_t(input.dim()) != axes + 2 ||
      !is_plain(input) || !is_large(input) || input.is_contiguous() ||
      !is_dense_channels_last(input) || !looks_channels_last(input))
    return {};
  at::DimVector sizes(input.sizes()), spread = {sizes[0]};
  at::Tensor from = input.movedim(1, -1);
  for (size_t i = 0; i < axes; ++i) {
    const double factor = wanted ? double((*wanted)[i]) / sizes[i + 2] : (*factors)[i];
    // Stock finds each source in floats, which is exact for these.
    if (factor != 1 && factor != 2 && factor != 4 && factor != 8) return {};
    spread.append({sizes[i + 2], int64_t(factor)});
    sizes[i + 2] *= factor;
    from = from.unsqueeze(2 * i + 2);
  }
  spread.push_back(sizes[1]);
  const Runs runs(from.expand(spread), c10::contiguous_strides(spread));
  if (!runs.are_long()) return {};
  INTEL_EXT_RECORD("copy_runs");
  at::Tensor out = empty_channels_last(sizes, input.scalar_type(), emit);
  runs.launch(emit, out.mutable_data_ptr());
  return out;
}

const Row kCopyRows[] = {{"aten::upsample_nearest2d.vec", repeat_pixels},
                         {"aten::upsample_nearest3d.vec", repeat_pixels},
                         {"aten::contiguous", contiguous},
                         {"aten::reshape", reshape},
                         {"aten::pad", pad_by_nothing},
                         {"aten::roll", roll},
                         {"aten::embedding", embedding},
                         {"aten::index.Tensor", index}};

}  // namespace
}  // namespace intel_ext::ops
