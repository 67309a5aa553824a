// From a model's IR and the options for a search to the options of one plan.
#pragma once

#include "kerf/Pipelines/Pipelines.h"
#include "kerf/Planning/PlanReport.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace kerf {

struct Choice {
  ShardingOptions sharding;
  PlanReport planReport;
  bool isForGpus;
};

/// What the cost model needs of an unsharded function. Nothing after a diagnostic.
std::optional<ModelWork> findWork(mlir::func::FuncOp original, const ShardingOptions &options);

/// Gets the JSON of the closest plan, if none fits.
using RefusalHandler = std::function<void(const std::string &)>;

/// `function` is unsharded, and stays as it is. Nothing after a diagnostic.
std::optional<Choice> choosePlan(mlir::func::FuncOp function, const ShardingOptions &given,
                                 const SearchOptions &search, Target target,
                                 const RefusalHandler &onRefusal = {});

/// As one word of a POSIX shell.
std::string quoteForShell(llvm::StringRef word);

} // namespace kerf
