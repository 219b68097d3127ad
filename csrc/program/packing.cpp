// From the input of an attention's projections on, a tensor of [batch, token, ...] is held as
// [1, kept tokens, ...], and the nodes that treat each token by itself run on that unchanged.
// Padding is never kept, except that each sequence's first token is. Past the last node that needs
// the others, the first tokens alone go on.

#include "program/packing.h"

#include "program/token_axes.h"

namespace intel_ext::program {
namespace {

// Which tokens a value holds.
enum class Level { firsts, kept };

// The results of program::find_tokens, as csrc/ops/packed_tokens.cpp describes them.
enum Finding { kGrid, kKept, kReal, kSegments, kFirsts, kFirstPlaces, kFirstSegments, kFindings };

class Packer {
 public:
  Packer(Graph& graph, bool zeroes_padding)
      : graph_(graph), editor_(graph), zeroes_padding_(zeroes_padding) {}

  // With a mask, from the first attention on. Otherwise only the last can gain.
  bool analyze() {
    std::vector<int32_t> attentions;
    for (int32_t i = 0; i < std::ssize(graph_.nodes); ++i) {
      if (is_attention(graph_.nodes[i])) attentions.push_back(i);
    }
    if (attentions.empty()) return false;
    last_attention_ = attentions.back();
    mask_ = graph_.nodes[last_attention_].operands[kAttentionMask];
    const bool is_masked = !editor_.is_none(mask_);
    // The values' way from their layer is the plainest.
    int32_t node =
        editor_.maker[graph_.nodes[is_masked ? attentions[0] : last_attention_].operands[2]];
    while (node >= 0 && !is_linear_layer(graph_.nodes[node]))
      node =
          graph_.nodes[node].operands.empty() ? -1 : editor_.maker[graph_.nodes[node].operands[0]];
    if (node < 0) return false;
    seed_ = graph_.nodes[node].operands[0];
    start_ = 1 + std::max(editor_.maker[seed_], editor_.maker[mask_]);
    return follow_tokens() && find_levels() &&
           (is_masked || level_of(graph_.nodes[last_attention_]) == Level::firsts);
  }

  void rewrite() {
    std::vector<Node> nodes(graph_.nodes.begin() + start_, graph_.nodes.end());
    graph_.nodes.erase(graph_.nodes.begin() + start_, graph_.nodes.end());
    for (Register& r : findings_) r = graph_.new_register();
    graph_.nodes.push_back({row("program::find_tokens", Kind::compute),
                            {seed_, mask_},
                            Registers(findings_.begin(), findings_.end())});
    for (size_t i = 0; i < nodes.size(); ++i) {
      Node& node = nodes[i];
      if (const auto wise = wise_.find(start_ + i); wise != wise_.end()) {
        pack(node, wise->second);
      } else {
        if (const auto factor = hiding_factors_.find(start_ + i); factor != hiding_factors_.end())
          add("program::check_hides_padding", Kind::alias, factor->second, {kGrid, kReal},
              axes_[node.operands[0]]);
        for (Register& r : node.operands) {
          if (is_packed(r))
            r = node.op.kind == Kind::size ? stand_in(r)
                                           : unpacked(r, takes_firsts_.contains(start_ + i));
        }
      }
      graph_.nodes.push_back(std::move(node));
    }
    for (Register& r : graph_.outputs) r = is_packed(r) ? unpacked(r, false) : r;
  }

 private:
  bool is_packed(Register r) const { return r != seed_ && axes_.contains(r); }
  bool is_list(Register r) const {
    return editor_.maker[r] >= 0 && is_named(graph_.nodes[editor_.maker[r]],
                                             {"prim::ListConstruct", "aten::unbind", "aten::chunk",
                                              "aten::split", "aten::split_with_sizes"});
  }

  bool follow_tokens() {
    axes_[seed_] = {0, 1, 3};
    for (int32_t i = start_; i < std::ssize(graph_.nodes); ++i) {
      const Node& node = graph_.nodes[i];
      if (node.op.kind == Kind::write || is_named(node, {"aten::as_strided"})) return false;
      if (is_attention(node) && !has_the_mask(node)) return false;
      if (const auto wise = token_wise(editor_, node, axes_)) {
        for (const Register r : node.results) axes_[r] = wise->axes;
        wise_[i] = *wise;
      }
    }
    return wise_.contains(last_attention_);
  }

  bool has_the_mask(const Node& attention) const {
    const Register mask = attention.operands[kAttentionMask];
    const IValue* is_causal = editor_.literal(attention.operands[5]);
    return (editor_.is_none(mask_) ? editor_.is_none(mask) : mask == mask_) && is_causal &&
           !is_causal->toBool();
  }

  // Backwards. False if something reads what would not be there.
  bool find_levels() {
    for (const Register r : graph_.outputs) {
      if (is_packed(r) && !(zeroes_padding_ && can_unpack(r))) return false;
      needs_all_.insert(r);
    }
    for (int32_t i = graph_.nodes.size(); i-- > start_;) {
      const Node& node = graph_.nodes[i];
      if (wise_.contains(i)) {
        // A list's tensors cannot be cut down to the first tokens afterwards.
        if (std::ranges::any_of(node.operands,
                                [&](Register r) { return is_packed(r) && is_list(r); }))
          needs_all_.insert(node.results.begin(), node.results.end());
        for (const size_t place : wise_[i].operands) {
          if (level_for(node, place) == Level::kept) needs_all_.insert(node.operands[place]);
        }
        continue;
      }
      for (const Register r : node.operands) {
        if (is_packed(r) && !can_serve(i, r)) return false;
      }
    }
    return true;
  }

  // For a node that is not token-wise.
  bool can_serve(int32_t reader, Register r) {
    const Node& node = graph_.nodes[reader];
    // Our own questions are about strides.
    if (node.op.kind == Kind::size) return !node.op.name.starts_with("program::") && !is_list(r);
    if (r != node.operands[0] || !can_unpack(r)) return false;
    if (takes_first_token(editor_, node, axes_[r])) return takes_firsts_.insert(reader).second;
    // As in mean pooling, where the factor is the mask.
    const Node& product = graph_.nodes[editor_.maker[r]];
    if (!sums_tokens(editor_, node, axes_[r]) || !is_named(product, {"aten::mul.Tensor"}))
      return false;
    needs_all_.insert(r);
    const Register factor = product.operands[is_packed(product.operands[0])];
    hiding_factors_[reader] = factor;
    return !axes_.contains(factor);
  }

  // A view of another would lose its strides.
  bool can_unpack(Register r) {
    Register source = r;
    while (is_packed(source) && passes_on(editor_, graph_.nodes[editor_.maker[source]]))
      source = graph_.nodes[editor_.maker[source]].operands[0];
    if (!is_packed(source)) return false;
    sources_[r] = source;
    const Node& maker = graph_.nodes[editor_.maker[source]];
    return axes_[r].batch == 0 && axes_[r].token == 1 &&
           (is_named(maker, {"aten::to"}) ? can_unpack(maker.operands[0])
                                          : maker.op.kind < Kind::view) &&
           !is_list(r);
  }

  Level level_of(const Node& node) const {
    const auto needs_all = [&](Register r) { return needs_all_.contains(r); };
    return std::ranges::any_of(node.results, needs_all) ? Level::kept : Level::firsts;
  }
  Level level_for(const Node& node, size_t place) const {
    return is_attention(node) && place > 0 ? Level::kept : level_of(node);
  }

  void pack(Node& node, const TokenWise& wise) {
    const Level level = level_of(node);
    const auto known =
        std::ranges::find_if(node.operands, [&](Register r) { return axes_.contains(r); });
    const TokenAxes axes = axes_[*known];
    for (const size_t place : wise.operands)
      node.operands[place] = at_level(node.operands[place], axes, level_for(node, place));
    for (const Register r : node.results) levels_[r] = level;
    if (is_attention(node)) {
      node.op = row("program::packed_attention", Kind::compute);
      node.operands[kAttentionMask] = findings_[level == Level::kept ? kSegments : kFirstSegments];
    } else if (is_reshape(node)) {
      const bool is_view = node.op.name == "aten::view";
      node.op = row(is_view ? "program::view_tokens" : "program::reshape_tokens", Kind::view);
      node.operands.push_back(findings_[kGrid]);
    }
  }

  Register at_level(Register r, TokenAxes axes, Level level) {
    if (graph_.literals[r] && !graph_.literals[r]->isTensor()) return r;
    if (is_packed(r) && levels_.at(r) == level) return r;
    if (!is_packed(r)) r = add("program::pack_tokens", Kind::alias, r, {kGrid, kKept}, axes);
    return level == Level::kept
               ? r
               : add("program::first_tokens", Kind::alias, r, {kGrid, kFirstPlaces}, axes);
  }

  Register stand_in(Register r) {
    return add("program::like_unpacked", Kind::view, r, {kGrid}, axes_[r]);
  }

  Register unpacked(Register given, bool firsts) {
    const Register r = sources_.at(given);
    const Register rows = at_level(r, axes_[r], firsts ? Level::firsts : Level::kept);
    return add("program::unpack_tokens", Kind::alias, rows, {kGrid, firsts ? kFirsts : kReal},
               axes_[r]);
  }

  static Op row(const std::string& name, Kind kind) { return {name, kind, ops::find_row(name)}; }

  // Unless there is such a node already.
  Register add(const std::string& name, Kind kind, Register r, std::vector<Finding> findings,
               TokenAxes axes) {
    const std::vector<int64_t> numbers = {axes.batch, axes.token, axes.rank};
    const auto [made, is_new] = added_.try_emplace({name, r, findings, numbers});
    if (!is_new) return made->second;
    Registers operands = {r, graph_.new_register(numbers)};
    for (const Finding finding : findings) operands.push_back(findings_[finding]);
    graph_.nodes.push_back({row(name, kind), operands, {made->second = graph_.new_register()}});
    return made->second;
  }

  Graph& graph_;
  const Editor editor_;  // of the graph as it was
  const bool zeroes_padding_;
  Register seed_ = 0, mask_ = 0;  // the seed stays whole too
  int32_t start_ = 0, last_attention_ = 0;
  AxesByRegister axes_;
  std::map<int32_t, TokenWise> wise_;           // by node
  std::set<int32_t> takes_firsts_;              // of the other nodes
  std::map<int32_t, Register> hiding_factors_;  // likewise
  std::map<Register, Register> sources_;        // of those that are unpacked
  std::set<Register> needs_all_;
  std::map<Register, Level> levels_;
  std::array<Register, kFindings> findings_;
  std::map<std::tuple<std::string, Register, std::vector<Finding>, std::vector<int64_t>>, Register>
      added_;
};

}  // namespace

std::optional<Graph> with_packed_tokens(Graph graph, bool zeroes_padding) {
  Packer packer(graph, zeroes_padding);
  if (!packer.analyze()) return {};
  packer.rewrite();
  return graph;
}

}  // namespace intel_ext::program
