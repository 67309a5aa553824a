// What goes into the weight files of a packed bundle.
#pragma once

#include "kerf/Target/Plan.h"

#include "format/Packed.h"

namespace kerf {

/// Throws unless `checkpoint` has each of the function's weights, in the form that it reads.
void checkWeights(mlir::func::FuncOp original, const Checkpoint &checkpoint);

/// The ranks' parts of each stored tensor.
mlir::FailureOr<std::map<std::string, Holders>> findHolders(const Plan &plan,
                                                            const Checkpoint &checkpoint);

/// The configs, tokenizer and licence in a checkpoint's folder, by name.
std::map<std::string, std::filesystem::path> findCompanions(const std::filesystem::path &folder);
/// The names of what else is there, other than weights and hidden files.
std::vector<std::string> findUnpacked(const std::filesystem::path &folder);

/// The quantization_config of the weights that are quantised from floats. Empty if there are none.
std::string describeQuantization(mlir::func::FuncOp original);

} // namespace kerf
