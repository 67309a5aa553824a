#include "Diagnostics.h"

#include "kerf/Import/HuggingFace.h"
#include "kerf/Import/Weights.h"
#include "kerf/Target/Training.h"

#include "support/Output.h"

#include "mlir/Parser/Parser.h"

using namespace kerf;

namespace {

mlir::OwningOpRef<mlir::ModuleOp> readInput(mlir::MLIRContext &context) {
  context.loadDialect<KerfDialect, mlir::func::FuncDialect>();
  return mlir::parseSourceFile<mlir::ModuleOp>("-", &context);
}

/// The export knows only the weights' names and shapes.
mlir::OwningOpRef<mlir::ModuleOp> finishExport(const std::string &model, const std::string &weights,
                                               mlir::MLIRContext &context) {
  auto module = readInput(context);
  std::optional<Checkpoint> checkpoint;
  if (!weights.empty())
    checkpoint.emplace(weights);
  if (module)
    for (auto function : module->getOps<mlir::func::FuncOp>())
      markQuantized(function, model, checkpoint ? &*checkpoint : nullptr);
  return module;
}

std::optional<std::string> toText(mlir::OwningOpRef<mlir::ModuleOp> module) {
  if (!module)
    return std::nullopt;
  std::string text;
  llvm::raw_string_ostream out(text);
  // Locations carry the ops' names in the model.
  module->print(out, mlir::OpPrintingFlags().enableDebugInfo().useLocalScope());
  return text + "\n";
}

} // namespace

int main(int argc, char **argv) {
  Command command("kerf-translate",
                  "Translates a checkpoint into model IR, or sharded IR for a trainer.",
                  "kerf-translate --import-hf ./SmolLM2-135M -o model.mlir");
  std::string model, output = "-", dtype;
  auto *imports =
      command.add_option("--import-hf", model, "A Hugging Face folder, or a config alone")
          ->type_name("MODEL");
  std::optional<int64_t> trainer;
  command
      .add_option("--export-training", trainer,
                  "Take IR with derived gradients from standard input, and write this rank's "
                  "program as JSON")
      ->type_name("RANK")
      ->excludes(imports);
  command.parse_complete_callback([&] {
    if (imports->empty() && !trainer)
      throw CLI::RequiredError("--import-hf");
  });
  command.add_option("-o", output, "Where to write the IR (default: standard output)")
      ->type_name("FILE");
  command.add_option("--dtype", dtype, "The tensors' type (default: the checkpoint's)")
      ->check(anyDType());
  bool isExported = false;
  std::string weights;
  auto *exported = command.add_flag(
      "--exported", isExported, "Take MODEL's IR from standard input, and add its quantisation");
  command.add_option("--weights", weights, "The checkpoint that says which weights are quantised")
      ->type_name("DIR")
      ->needs(exported);

  return command.run(argc, argv, [&] {
    mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
    context.getDiagEngine().registerHandler([&](mlir::Diagnostic &d) { report(command, d); });
    std::optional<std::string> text;
    if (!trainer)
      text = toText(isExported ? finishExport(model, weights, context)
                               : importHuggingFace(model, {.dtype = parseDType(dtype)}, &context));
    else if (auto module = readInput(context))
      text = exportTraining(*module, *trainer);
    if (!text)
      return kExitRefused;
    if (output == "-")
      std::cout << *text;
    else
      writeFile(output, {*text});
    return 0;
  });
}
