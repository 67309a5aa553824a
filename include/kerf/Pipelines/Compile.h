// All of kerf-compile, for a host to call.
#pragma once

#include "kerf/Pipelines/Pipelines.h"

#include "format/DType.h"

#include <filesystem>
#include <functional>

namespace kerf {

struct CompileOptions {
  /// A Hugging Face folder, a config (`.json`), or model IR, which `--kerf-auto-shard` may have
  /// sharded already.
  std::filesystem::path model;
  /// Where to write the bundle. If empty, compilation stops after sharding.
  std::filesystem::path bundle;
  ShardingOptions sharding;
  Target target = Target::Cpu;
  /// By default the model's.
  std::optional<DType> dtype;
  /// Whether to run `--kerf-verify-sharding`.
  bool verify = true;
  /// A checkpoint's folder, for a model that has none.
  std::filesystem::path weights;
  /// Whether the bundle gets a file of weights for each rank, instead of referring to that folder.
  bool pack = false;
  /// While it packs, this gets the bytes that are done and those in all.
  std::function<void(int64_t, int64_t)> progress;
  /// Unless it is empty, it chooses what `sharding` leaves open.
  SearchOptions search;
  /// Whether to make `choiceJson` and `report` even for a plan that is given.
  bool predicts = false;
  /// If `model` is IR: the folder or config that it was made from, which a packed bundle copies.
  std::filesystem::path exportedFrom;
  /// If no plan fits, this gets what `choiceJson` would have said of the closest one.
  std::function<void(const std::string &)> onRefusal;
  /// "int4" or "fp8", to quantise weights of floats as they are loaded or packed.
  std::string quantize;
};

struct CompileResult {
  std::string planTable;
  std::string planJson;
  /// The prediction and the alternatives: as text, as JSON, and as a page with the plan.
  std::string choiceText, choiceJson, report;
  /// Whether the model was a graph bundle of Kerf 0.1.0, whose plan stays as it was.
  bool isUpgrade = false;
};

/// Reports errors and remarks as diagnostics of `context`, which has `registerDialects`' dialects.
std::optional<CompileResult> compile(const CompileOptions &options, mlir::MLIRContext &context);

/// Parses "tp=2,pp=1" into `options`, and returns which axes it names. Throws a std::runtime_error
/// that says what would work.
std::array<bool, kMeshAxes.size()> parseMesh(std::string_view mesh, ShardingOptions &options);

} // namespace kerf
