#include "kerf/Analysis/Blocks.h"
#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Transforms/Passes.h"

#include "format/Json.h"
#include "support/Error.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace kerf {

#define GEN_PASS_DEF_READTPPLANPASS
#include "kerf/Transforms/Passes.h.inc"

namespace {

/// What a style makes of each kind of op, where it applies.
struct Style {
  std::optional<Pin> linear, lookup, dispatch, combine, other;
  /// Whether it may name a module above the ops. Those of them to which it does not apply are left.
  bool isOfModule = false;
};

std::map<std::string, Style> knownStyles() {
  using enum Pin;
  std::map<std::string, Style> styles;
  auto add = [&](std::initializer_list<const char *> names, Style style) {
    for (const char *name : names)
      styles[name] = style;
  };
  add({"colwise", "local_colwise", "packed_colwise", "unit_colwise"},
      {Columns, Gathered, Columns, Columns});
  add({"colwise_gather_output", "colwise_rep"}, {Gathered, Gathered, Gathered, Gathered});
  add({"rowwise", "local_rowwise", "unit_rowwise"}, {Rows, Rows, Rows, Rows});
  add({"rowwise_split_input", "rowwise_rep"}, {Sliced, Rows, Sliced, Sliced});
  // transformers once kept stacked experts transposed, and named their split after that.
  add({"packed_rowwise", "local_packed_rowwise"}, {Rows, Rows, Columns, Rows});
  add({"embedding_colwise"}, {.lookup = Gathered});
  add({"embedding_rowwise"}, {.lookup = Rows});
  add({"replicate", "replicated_with_grad_allreduce"}, {Whole, Whole, Whole, Whole, Whole, true});
  add({"sequence_parallel"}, {.other = Tokens});
  add({"ep_router"}, {.linear = Whole});
  add({"grouped_gemm", "ep_dispatch_experts"},
      {.dispatch = Experts, .combine = Experts, .isOfModule = true});
  // These only say where transformers puts a collective.
  add({"all_reduce", "gather", "local", "local_params", "mla_kv_a_proj", "moe_tp_experts"},
      {.isOfModule = true});
  return styles;
}

std::optional<Pin> pinFor(const Style &style, Operation *op) {
  return isa<LinearOp>(op)      ? style.linear
         : isa<EmbeddingOp>(op) ? style.lookup
         : isa<DispatchOp>(op)  ? style.dispatch
         : isa<CombineOp>(op)   ? style.combine
                                : style.other;
}

StringRef moduleOf(StringRef name) {
  return name.ends_with(".weight") || name.ends_with(".bias") ? name.rsplit('.').first : name;
}

/// What a plan may call an op that reads a weight. Empty for any other op.
std::vector<std::string> namesOf(Operation *op) {
  std::vector<std::string> names;
  if (op->getNumResults() != 1 || sourceOf(op->getResult(0)) != op->getResult(0))
    return names;
  bool hasWeight = isa<LinearOp, EmbeddingOp>(op);
  for (Value operand : op->getOperands()) {
    auto weight = sourceOf(operand).getDefiningOp<WeightOp>();
    hasWeight |= weight != nullptr;
    // A tied head does not answer to the embedding's name.
    if (weight &&
        (isa<EmbeddingOp>(op) || llvm::none_of(weight->getUsers(), llvm::IsaPred<EmbeddingOp>)))
      names.push_back(moduleOf(weight.getName()).str());
  }
  if (hasWeight)
    names.push_back(getDisplayName(op));
  // transformers 5 renames and stacks the experts of a checkpoint as it loads them.
  for (std::string name : std::vector(names)) {
    if (size_t at = name.find(".block_sparse_moe."); at != std::string::npos)
      names.push_back(name.replace(at, std::strlen(".block_sparse_moe."), ".mlp."));
    if (size_t at = name.find(".{}."); at != std::string::npos)
      names.push_back(name.substr(0, at) + (isa<CombineOp>(op) ? ".down_proj" : ".gate_up_proj"));
  }
  return names;
}

/// A plan's keys by their parts from last to first, so that a name meets only those that may match.
class KeyTree {
public:
  void add(StringRef key, size_t number) {
    KeyTree *node = this;
    SmallVector<StringRef> parts(llvm::split(key, '.'));
    for (StringRef part : llvm::reverse(parts))
      node = &node->children[part.str()];
    node->keys.push_back(number);
  }

  /// Finds the keys that match the last of `parts`. A key may leave out the start of a name, as the
  /// plans of base models do.
  void match(ArrayRef<StringRef> parts, function_ref<void(size_t)> found) const {
    llvm::for_each(keys, found);
    if (parts.empty())
      return;
    for (StringRef part : {parts.back(), StringRef("*")})
      if (auto child = children.find(part); child != children.end())
        child->second.match(parts.drop_back(), found);
  }

private:
  std::map<std::string, KeyTree, std::less<>> children;
  std::vector<size_t> keys;
};

class PlanReader {
public:
  PlanReader(ModuleOp module, std::string file)
      : context(module.getContext()), file(std::move(file)) {
    for (auto function : module.getOps<func::FuncOp>())
      for (Operation &op : function.getOps())
        if (std::vector<std::string> names = namesOf(&op); !names.empty())
          targets.push_back({&op, std::move(names)});
  }

  LogicalResult run() {
    constexpr size_t kMaxKeyBytes = 1000;
    Json plan;
    if (failed(diagnoseExceptions(context, [&] { plan = readJsonObject(file); })))
      return failure();
    for (const char *key : {"tp_plan", "base_model_tp_plan"})
      if (plan.contains(key) && plan[key].is_object())
        plan = Json(plan[key]);
    if (plan.contains("model_type"))
      return diagnose(context, file, " is a config without a tp_plan or a base_model_tp_plan");
    for (const auto &[key, style] : plan.items())
      if (key.size() > kMaxKeyBytes)
        return refuse(key.substr(0, 40) + "...", "has more than ", kMaxKeyBytes, " characters");
    std::vector<Matches> matches = findMatches(plan);
    for (auto own = matches.begin(); const auto &[key, name] : plan.items()) {
      auto style = styles.find(name.is_string() ? name.get<std::string>() : "");
      if (style == styles.end())
        return refuse(key, "has the unknown style ", name.dump(), "; the styles are ",
                      llvm::join(llvm::make_first_range(styles), ", "));
      if (failed(apply(key, style->first, style->second, *own++)))
        return failure();
    }
    for (const Target &target : targets) {
      if (!target.rival.empty())
        return refuse(target.key, "and '", target.rival, "' give ", target.names[0],
                      " different styles");
      if (target.pin)
        target.op->setDiscardableAttr(
            attr::kPin, StringAttr::get(target.op->getContext(), stringifyPin(*target.pin)));
    }
    return success();
  }

private:
  struct Target {
    Operation *op;
    std::vector<std::string> names;
    std::optional<Pin> pin;
    /// The key that gave the pin, and one that is as specific and gives another.
    std::string key, rival;
    /// The parts of the name that the key stops short of, and its wildcards.
    std::pair<size_t, size_t> vagueness{SIZE_MAX, 0};
  };

  template <typename... Parts>
  LogicalResult refuse(const std::string &key, const Parts &...why) const {
    return diagnose(context, file, ": the key '", key, "' ", why...);
  }

  /// For the number of each target that a key matches, how many parts of its name follow the match.
  using Matches = std::map<size_t, size_t>;

  std::vector<Matches> findMatches(const Json &plan) const {
    KeyTree tree;
    for (size_t number = 0; const auto &[key, style] : plan.items())
      tree.add(moduleOf(key), number++);
    std::vector<Matches> matches(plan.size());
    for (size_t target = 0; target < targets.size(); ++target) {
      for (const std::string &name : targets[target].names) {
        SmallVector<StringRef> parts(llvm::split(name, '.'));
        for (size_t rest = 0; rest < parts.size(); ++rest) {
          tree.match(ArrayRef(parts).drop_back(rest), [&](size_t key) {
            size_t &least = matches[key].try_emplace(target, rest).first->second;
            least = std::min(least, rest);
          });
        }
      }
    }
    return matches;
  }

  LogicalResult apply(const std::string &key, const std::string &name, const Style &style,
                      const Matches &named) {
    SmallVector<StringRef> parts(llvm::split(moduleOf(key), '.'));
    bool matches = false;
    for (auto [number, rest] : named) {
      Target &target = targets[number];
      if (rest > 0 && !style.isOfModule)
        continue;
      std::optional<Pin> pin = pinFor(style, target.op);
      if (!pin && !style.isOfModule)
        return refuse(key, "names ", target.names[0], ", a '",
                      target.op->getName().getStringRef().str(), "', to which ", name,
                      " cannot apply");
      matches |= pin || !style.dispatch;
      std::pair<size_t, size_t> vagueness(rest, llvm::count(parts, "*"));
      if (pin && vagueness < target.vagueness)
        target = {target.op, std::move(target.names), pin, key, "", vagueness};
      else if (pin && vagueness == target.vagueness && pin != target.pin)
        target.rival = key;
    }
    if (!matches)
      return refuse(key, "matches no ", style.dispatch == Pin::Experts ? "experts" : "weight",
                    " of the model", suggest(key), ". Correct the key, or remove it");
    return success();
  }

  std::string suggest(StringRef key) const {
    auto distance = [&](const Target &target) {
      return key.edit_distance(StringRef(target.names[0]).take_back(key.size()));
    };
    auto closest = std::ranges::min_element(targets, {}, distance);
    if (closest == targets.end())
      return "";
    return "; the closest name is " + llvm::join(llvm::split(closest->names[0], "{}"), "*");
  }

  MLIRContext *context;
  std::string file;
  std::map<std::string, Style> styles = knownStyles();
  std::vector<Target> targets;
};

struct ReadTpPlanPass : impl::ReadTpPlanPassBase<ReadTpPlanPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(PlanReader(getOperation(), file).run()))
      signalPassFailure();
  }
};

} // namespace
} // namespace kerf
