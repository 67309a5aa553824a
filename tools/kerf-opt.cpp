#include "kerf/Pipelines/Pipelines.h"

#include "mlir/IR/AsmState.h"
#include "mlir/Support/Timing.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

namespace cl = llvm::cl;

int main(int argc, char **argv) {
  // The shared LLVM library registers hundreds of code generation options that mean nothing here.
  for (auto &entry : cl::getRegisteredOptions())
    if (!entry.second->ArgStr.starts_with("help") && entry.second->ArgStr != "version")
      entry.second->setHiddenFlag(cl::ReallyHidden);

  mlir::DialectRegistry registry;
  kerf::registerDialects(registry);
  kerf::registerPassesAndPipelines();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  mlir::registerInlinerPass();
  mlir::registerSymbolDCEPass();
  mlir::MlirOptMainConfig::registerCLOptions(registry);
  mlir::registerAsmPrinterCLOptions();
  mlir::registerMLIRContextCLOptions();
  mlir::registerPassManagerCLOptions();
  mlir::registerDefaultTimingManagerCLOptions();
  cl::opt<std::string> input(cl::Positional, cl::desc("<input file>"), cl::init("-"));
  cl::opt<std::string> output("o", cl::desc("Output file"), cl::value_desc("file"), cl::init("-"));
  cl::SetVersionPrinter([](llvm::raw_ostream &out) { out << "kerf-opt " KERF_VERSION "\n"; });

  if (!cl::ParseCommandLineOptions(argc, argv,
                                   "Runs Kerf's passes on model IR.\n\n"
                                   "Example:\n  kerf-opt model.mlir --kerf-auto-shard='tp=3'\n",
                                   &llvm::errs()))
    return 2;
  return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, input, output, registry));
}
