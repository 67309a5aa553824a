// All of kerf-compile, for a host to call.
#pragma once

#include "kerf/Pipelines/Pipelines.h"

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
};

struct CompileResult {
  std::string planTable;
  std::string planJson;
};

/// Reports errors and remarks as diagnostics of `context`, which has `registerDialects`' dialects.
std::optional<CompileResult> compile(const CompileOptions &options, mlir::MLIRContext &context);

/// Parses "tp=2,pp=1" into `options`. Throws an Error that says what would work.
void parseMesh(std::string_view mesh, ShardingOptions &options);

} // namespace kerf
