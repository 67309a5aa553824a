#include "kerf/Pipelines/Compile.h"

#include "LowerRanks.h"
#include "ReleasedGraph.h"
#include "Running.h"

#include "kerf/Conversion/Passes.h"
#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Import/HuggingFace.h"
#include "kerf/Import/Weights.h"
#include "kerf/Pipelines/Choose.h"
#include "kerf/Pipelines/Nesting.h"
#include "kerf/Target/Packing.h"
#include "kerf/Target/Program.h"
#include "kerf/Target/Report.h"
#include "kerf/Transforms/Passes.h"
#include "kerf/Upstream/Upstream.h"
#include "kerf/Verify/Holdings.h"

#include "format/Quantize.h"
#include "support/Error.h"
#include "support/Units.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SourceMgr.h"

#include <future>

using namespace mlir;
namespace fs = std::filesystem;

namespace kerf {
namespace {

LogicalResult runPasses(ModuleOp module, function_ref<void(PassManager &)> add) {
  return success(succeeded(runUnchecked(module, add)) && succeeded(verify(module)));
}

bool isConfig(const fs::path &model) {
  return StringRef(model.extension().c_str()).equals_insensitive(".json");
}

/// Such a file, or a folder that has one and no config.
bool isGguf(const fs::path &model) {
  auto isOne = [](const fs::path &file) { return file.extension() == ".gguf"; };
  std::error_code ignored;
  return isOne(model) || (!fs::exists(model / "config.json", ignored) &&
                          std::ranges::any_of(fs::directory_iterator(model, ignored), isOne));
}

FailureOr<OwningOpRef<ModuleOp>> unlessNull(OwningOpRef<ModuleOp> module) {
  if (!module)
    return failure();
  return module;
}

FailureOr<OwningOpRef<ModuleOp>> parseModel(const fs::path &file, MLIRContext &context) {
  auto content = llvm::MemoryBuffer::getFile(file.string());
  if (!content)
    return diagnose(&context, "cannot open ", file.string(), ": ", content.getError().message());
  if (failed(checkNesting(**content, &context)))
    return failure();
  auto sources = std::make_shared<llvm::SourceMgr>();
  sources->AddNewSourceBuffer(packBooleans(std::move(*content)), llvm::SMLoc());
  return unlessNull(parseSourceFile<ModuleOp>(sources, &context));
}

FailureOr<OwningOpRef<ModuleOp>> load(const CompileOptions &options, MLIRContext &context) {
  const fs::path &model = options.model;
  if (!fs::exists(model))
    return diagnose(&context, model.string(), " does not exist. MODEL is a folder, a config or ",
                    "model IR; for a name on the Hugging Face hub, use 'kerf compile'");
  if (isGguf(model))
    return diagnose(&context, model.string(), ": Kerf does not read GGUF. ", kReadableLayouts);
  if (fs::is_directory(model) || isConfig(model))
    return unlessNull(importHuggingFace(model, {options.dtype, !options.bundle.empty()}, &context));
  if (llvm::is_contained({".safetensors", ".bin"}, model.extension().string()))
    return diagnose(
        &context, model.string(),
        " holds only weights; name the folder that has config.json and model.safetensors");
  FailureOr<OwningOpRef<ModuleOp>> module = parseModel(model, context);
  if (succeeded(module) && hasUpstreamTensorOps(**module) &&
      (failed(runPasses(**module, [](PassManager &pm) { pm.addPass(createRaisePass()); })) ||
       failed(embedConstants(**module, !options.bundle.empty() || options.dtype))))
    return failure();
  if (failed(module) || !options.dtype)
    return module;
  std::string dtype(nameOf(*options.dtype));
  if (failed(
          runPasses(**module, [&](PassManager &pm) { pm.addPass(createSetDTypePass({dtype})); })))
    return failure();
  return module;
}

FailureOr<func::FuncOp> findEntry(ModuleOp module, const fs::path &model) {
  SmallVector<func::FuncOp> candidates;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (isOriginal(function) && function.getName() == "main")
      return function;
    if (isOriginal(function) && function.isPublic())
      candidates.push_back(function);
  }
  if (candidates.size() != 1)
    return diagnose(module.getContext(), model.string(), " has ", candidates.size(),
                    " public functions; it needs exactly one, or one named @main");
  return candidates.front();
}

bool needsChoice(const CompileOptions &options) {
  return options.predicts || !options.search.isEmpty() || !options.sharding.tpPlan.empty();
}

LogicalResult shard(const CompileOptions &options, ModuleOp module, func::FuncOp entry,
                    std::optional<Choice> &choice) {
  // Detection does not look into calls. The inliner would drop a private entry.
  entry.setPublic();
  if (!entry.getOps<func::CallOp>().empty() &&
      failed(runPasses(module, [](PassManager &pm) { pm.addPass(createInlinerPass()); })))
    return failure();
  if (needsChoice(options)) {
    choice = choosePlan(entry, options.sharding, options.search, options.target, options.onRefusal);
    if (!choice)
      return failure();
    if (choice->isForGpus && options.target == Target::Cpu && !options.bundle.empty())
      emitWarning(UnknownLoc::get(module.getContext()),
                  "the plan is for GPUs, but the bundle is for the CPU; add --target cuda");
  }
  return runPasses(module, [&](PassManager &pm) {
    buildAutoShardPipeline(pm, choice ? choice->sharding : options.sharding);
  });
}

/// For IR that has its rank functions already.
LogicalResult checkSharded(MLIRContext *context, const CompileOptions &options,
                           ArrayRef<func::FuncOp> ranks) {
  Mesh mesh = getMesh(*llvm::find_if(ranks, [](func::FuncOp rank) {
                return rank != nullptr;
              })).value_or(Mesh());
  ShardingOptions same;
  for (MeshAxis axis : kMeshAxes)
    same.ranksAlong(axis) = mesh[axis];
  if ((options.sharding != same && options.sharding != ShardingOptions()) || needsChoice(options))
    return diagnose(
        context, options.model.string(), " is already sharded, for ", mesh.str(),
        "; leave out the mesh and planning options, or compile the IR that it was made from");
  if (llvm::is_contained(ranks, nullptr))
    return diagnose(context, options.model.string(), " lacks the function of rank ",
                    llvm::find(ranks, nullptr) - ranks.begin());
  // The plan is written beside the verifier, and so cannot leave this to it.
  for (auto [rank, function] : llvm::enumerate(ranks))
    if (Mesh own = getMesh(function).value_or(Mesh()); own != mesh)
      return diagnose(context, options.model.string(), " has the mesh ", mesh.str(),
                      " for rank 0, and ", own.str(), " for rank ", rank);
  if (mesh.ranks() != std::ssize(ranks))
    return diagnose(context, options.model.string(), " has the mesh ", mesh.str(), ", but ",
                    ranks.size(), " ranks");
  return success();
}

/// Empty if there are none.
FailureOr<fs::path> findWeights(MLIRContext *context, const CompileOptions &options) {
  bool hasOwn = fs::is_directory(options.model) && Checkpoint::hasWeights(options.model);
  if (hasOwn && !options.weights.empty())
    return diagnose(context, options.model.string(),
                    " has weights of its own; for others, name its config.json");
  fs::path folder = hasOwn ? options.model : options.weights;
  if (options.pack && (options.bundle.empty() || folder.empty()))
    return diagnose(context, "--pack needs ",
                    folder.empty() ? "a model with weights, or --weights DIR"
                                   : "a bundle; give -o");
  return folder;
}

/// The hub's cache keeps a commit's files in models--OWNER--NAME/snapshots/COMMIT.
Manifest::Source findSource(const fs::path &folder) {
  std::string name = folder.parent_path().parent_path().filename().string();
  StringRef repository = name;
  if (folder.parent_path().filename() != "snapshots" || !repository.consume_front("models--"))
    return {};
  return {llvm::join(llvm::split(repository, "--"), "/"), folder.filename().string()};
}

/// The folder or file that the user named, also where the compiler was given its export.
const fs::path &originOf(const CompileOptions &options) {
  return options.exportedFrom.empty() ? options.model : options.exportedFrom;
}

/// Its name on the hub, or its path from the current folder.
fs::path locateModel(const CompileOptions &options) {
  fs::path path = fs::absolute(originOf(options) / "").lexically_normal().parent_path();
  std::string repository =
      findSource(fs::is_directory(path) ? path : path.parent_path()).repository;
  return repository.empty() ? path.lexically_proximate(fs::current_path()) : fs::path(repository);
}

std::string commandFor(const CompileOptions &options, const Choice &choice) {
  return cat("kerf compile ", quoteForShell(locateModel(options).string()), " ",
             choice.planReport.entries.front().options,
             options.dtype ? cat(" --dtype ", nameOf(*options.dtype)) : "",
             options.quantize.empty() ? "" : " --quantize " + options.quantize,
             choice.isForGpus || options.target == Target::Cuda ? " --target cuda" : "",
             " -o model.bundle");
}

PackedFiles packWeights(const CompileOptions &options, PackingJob job, const fs::path &staged) {
  const fs::path &model = originOf(options);
  if (fs::is_directory(model))
    for (const auto &[name, path] : findCompanions(model))
      job.copies[name] = path;
  else if (isConfig(model))
    job.copies["config.json"] = model;
  return pack(job, staged);
}

/// The weights that a bundle is checked against, and packs.
class BundledWeights {
public:
  BundledWeights(const CompileOptions &options, ModuleOp module, func::FuncOp entry, fs::path given)
      : folder(std::move(given)) {
    if (options.bundle.empty() || (!options.pack && options.weights.empty()))
      return;
    checkWeights(entry, stored.emplace(folder));
    if (!options.weights.empty() && isLanguageModel(entry))
      checkUnread(entry, *stored);
    quantization = options.pack ? describeQuantization(entry) : "";
    if (!quantization.empty())
      quantizeNow(module, entry, *stored);
  }

  const Checkpoint &toPack() const { return codes ? *codes : stored.value(); }

  const fs::path folder;
  /// As in PackingJob.
  std::string quantization;

private:
  /// From here on, the model has codes as if it had come with them.
  void quantizeNow(ModuleOp module, func::FuncOp entry, const Checkpoint &floats) {
    auto specs = llvm::map_to_vector<0>(getCheckpointWeights(entry), specOf);
    codes = quantized(floats, specs);
    module.walk([](WeightOp weight) {
      if (std::optional<Encoding> encoding = encodingOf(weight)) {
        encoding->isFromFloats = false;
        setEncoding(weight, *encoding);
      }
    });
  }

  std::optional<Checkpoint> stored, codes;
};

LogicalResult writeBundle(const CompileOptions &options, func::FuncOp entry,
                          const BundledWeights &bundled, const Plan &plan,
                          const std::string &planJson, const std::string &fault) {
  const fs::path &weights = bundled.folder;
  Manifest manifest{.target = options.target};
  manifest.fault = fault;
  FailureOr<std::vector<Bundle::Program>> programs = lowerRanks(entry, manifest);
  if (failed(programs))
    return failure();
  if (!weights.empty()) {
    manifest.weights = fs::canonical(weights);
    manifest.source = findSource(manifest.weights);
  }
  Bundle::Packer pack;
  if (options.pack) {
    FailureOr<std::map<std::string, Holders>> holders = findHolders(plan, bundled.toPack());
    if (failed(holders))
      return failure();
    if (std::vector<std::string> left = findUnpacked(weights); !left.empty())
      emitRemark(UnknownLoc::get(entry.getContext())) << "not packed: " << llvm::join(left, ", ");
    pack = [&, holders = std::move(*holders)](const fs::path &staged) {
      return packWeights(options,
                         {bundled.toPack(), plan.mesh.ranks(), holders, findCompanions(weights),
                          options.progress, bundled.quantization},
                         staged);
    };
  }
  Bundle::write(options.bundle, manifest, *programs, planJson, pack);
  return success();
}

/// Verifies the sharding, and readies the ranks for a bundle. It changes nothing until `reader`, a
/// thread that looks at them, has ended. Without verification, it returns what would have failed.
template <typename T>
FailureOr<std::string> verifyAndProbe(const CompileOptions &options, ModuleOp module,
                                      func::FuncOp entry, const std::future<T> &reader) {
  std::string fault;
  auto takeOver = [&](ModuleOp, AnalysisManager analyses) {
    if (const std::optional<verifier::Fault> &first =
            analyses.getChildAnalysis<verifier::HoldingsAnalysis>(entry).holdings.fault)
      fault = cat(getDisplayName(first->op), " ", first->message);
    reader.wait();
    eraseAlikeReplicas(entry, analyses);
    return success();
  };
  auto build = [&](PassManager &pm) {
    if (options.verify)
      pm.addPass(createVerifyShardingPass());
    if (!options.bundle.empty())
      pm.addPass(std::make_unique<Callback<ModuleOp>>(takeOver));
    if (!options.bundle.empty() && isLanguageModel(entry))
      pm.addPass(createAddProbesPass());
  };
  if (failed(runUnchecked(module, build)))
    return failure();
  return fault;
}

std::optional<CompileResult> runCompiler(const CompileOptions &options, MLIRContext &context) {
  if (std::error_code ignored; fs::exists(options.model / "bundle.json", ignored)) {
    if (Bundle(options.model).needsUpgrade())
      return upgradeGraph(options, context);
    if (!fs::exists(options.model / "config.json", ignored))
      fail(ErrorCode::InvalidArgument, options.model.string(),
           " is a bundle, which runs as it is and needs no upgrade; for another plan, compile its "
           "model");
  }
  if (!options.bundle.empty())
    Bundle::checkDestination(options.bundle, options.pack);
  FailureOr<OwningOpRef<ModuleOp>> loaded = load(options, context);
  if (failed(loaded))
    return std::nullopt;
  OwningOpRef<ModuleOp> &module = *loaded;
  if (!options.quantize.empty() && failed(runPasses(*module, [&](PassManager &pm) {
        pm.addPass(createQuantizePass({options.quantize}));
      })))
    return std::nullopt;
  FailureOr<fs::path> weights = findWeights(&context, options);
  if (failed(weights))
    return std::nullopt;
  FailureOr<func::FuncOp> found = findEntry(*module, options.model);
  if (failed(found))
    return std::nullopt;
  func::FuncOp entry = *found;
  SmallVector<func::FuncOp> ranks = getRankFunctions(entry);
  std::optional<Choice> choice;
  if (failed(ranks.empty() ? shard(options, *module, entry, choice)
                           : checkSharded(&context, options, ranks)))
    return std::nullopt;
  if (failed(Plan::checkSize(entry)))
    return std::nullopt;
  BundledWeights bundled(options, *module, entry, *weights);
  // Verifying has work for only one thread, so another writes out the plan.
  auto planning = std::async(
      context.isMultithreadingEnabled() ? std::launch::async : std::launch::deferred, [&] {
        Plan plan(entry);
        CompileResult texts{plan.toTable(), plan.toJson()};
        return std::pair(std::move(plan), std::move(texts));
      });
  FailureOr<std::string> fault = verifyAndProbe(options, *module, entry, planning);
  if (failed(fault))
    return std::nullopt;
  auto [plan, result] = planning.get();
  if (choice) {
    result.choiceText = choice->planReport.toText();
    result.choiceJson = choice->planReport.toJson();
    std::string name = fs::absolute(locateModel(options) / "")
                           .lexically_normal()
                           .parent_path()
                           .filename()
                           .string();
    result.report = makeReport(name, plan, choice->planReport, commandFor(options, *choice));
  }
  if (!options.bundle.empty() &&
      failed(writeBundle(options, entry, bundled, plan, result.planJson, *fault)))
    return std::nullopt;
  return result;
}

} // namespace

std::optional<CompileResult> compile(const CompileOptions &options, MLIRContext &context) {
  std::optional<CompileResult> result;
  (void)diagnoseExceptions(&context, [&] { result = runCompiler(options, context); });
  return result;
}

std::array<bool, kMeshAxes.size()> parseMesh(std::string_view mesh, ShardingOptions &options) {
  auto refuse = [&](const auto &...why) {
    fail(ErrorCode::InvalidArgument, "the mesh '", mesh, "' ", why...);
  };
  std::array<bool, kMeshAxes.size()> named{};
  for (StringRef entry : llvm::split(mesh, ',')) {
    std::string axis = lowercase(entry.split('=').first.trim());
    int64_t size = 0;
    if (!entry.contains('=') || !parseMeshAxis(axis))
      refuse("is not a list of AXIS=RANKS with the axes tp, pp, dp and cp, such as tp=2");
    if (entry.split('=').second.trim().getAsInteger(10, size) || size < 1 || size > kMaxRanks)
      refuse("needs a whole number from 1 to ", kMaxRanks, " for ", axis);
    MeshAxis parsed = parseMeshAxis(axis).value_or(MeshAxis::Tp);
    if (std::exchange(named[static_cast<size_t>(parsed)], true))
      refuse("names ", axis, " twice");
    options.ranksAlong(parsed) = size;
  }
  if (int64_t ranks = options.tp * options.cp * options.pp * options.dp; ranks > kMaxRanks)
    refuse("has ", ranks, " ranks, and the limit is ", kMaxRanks);
  return named;
}

} // namespace kerf
