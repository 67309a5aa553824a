#include "kerf/Pipelines/Nesting.h"
#include "kerf/Pipelines/Pipelines.h"
#include "kerf/Upstream/Upstream.h"

#include "support/Error.h"
#include "support/Output.h"

#include "mlir/IR/AsmState.h"
#include "mlir/Support/Timing.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

#include <csignal>

namespace cl = llvm::cl;

namespace {

/// MlirOptMain's own handling of files would delete an earlier output when a pass fails.
mlir::LogicalResult run(const std::string &input, const std::string &output,
                        mlir::DialectRegistry &registry, const mlir::MlirOptMainConfig &config) {
  auto content = llvm::MemoryBuffer::getFileOrSTDIN(input);
  if (!content)
    kerf::fail(kerf::ErrorCode::NotFound, "cannot open ", input, ": ",
               content.getError().message());
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.getDiagEngine().registerHandler(
      [](mlir::Diagnostic &error) { llvm::errs() << "kerf-opt: error: " << error << "\n"; });
  if (failed(kerf::checkNesting(**content, &context)))
    return mlir::failure();
  *content = kerf::packBooleans(std::move(*content));
  if (output == "-")
    return mlir::MlirOptMain(llvm::outs(), std::move(*content), registry, config);
  kerf::checkWritable(output);
  std::string result;
  llvm::raw_string_ostream stream(result);
  if (failed(mlir::MlirOptMain(stream, std::move(*content), registry, config)))
    return mlir::failure();
  // A limit on the size of files then fails the write, which cleans up, and does not kill.
  std::signal(SIGXFSZ, SIG_IGN);
  kerf::writeFile(output, {result});
  return mlir::success();
}

} // namespace

int main(int argc, char **argv) {
  // The shared LLVM library registers hundreds of code generation options that mean nothing here.
  for (auto &entry : cl::getRegisteredOptions())
    if (!entry.second->ArgStr.starts_with("help") && entry.second->ArgStr != "version")
      entry.second->setHiddenFlag(cl::ReallyHidden);

  mlir::DialectRegistry registry;
  kerf::registerDialects(registry);
  kerf::registerStandInDialects(registry);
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
  auto config = mlir::MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, input, "-", registry));
  llvm::InitLLVM withStackTraces(argc, argv);
  try {
    return mlir::asMainReturnCode(run(input, output, registry, config));
  } catch (const std::exception &error) {
    llvm::errs() << "kerf-opt: error: " << error.what() << "\n";
    return 1;
  }
}
