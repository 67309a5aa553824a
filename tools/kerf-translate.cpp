#include "Diagnostics.h"

#include "kerf/Import/HuggingFace.h"

#include "support/Output.h"

using namespace kerf;

int main(int argc, char **argv) {
  Command command("kerf-translate", "Translates a checkpoint into model IR.",
                  "kerf-translate --import-hf ./SmolLM2-135M -o model.mlir");
  std::string model, output = "-", dtype;
  command.add_option("--import-hf", model, "A Hugging Face folder, or a config alone")
      ->required()
      ->type_name("MODEL");
  command.add_option("-o", output, "Where to write the IR (default: standard output)")
      ->type_name("FILE");
  command.add_option("--dtype", dtype, "The tensors' type (default: the checkpoint's)")
      ->check(anyDType());

  return command.run(argc, argv, [&] {
    mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
    context.getDiagEngine().registerHandler([&](mlir::Diagnostic &d) { report(command, d); });
    auto module = importHuggingFace(model, {.dtype = parseDType(dtype)}, &context);
    if (!module)
      return kExitRefused;
    std::string text;
    llvm::raw_string_ostream out(text);
    // Locations carry the ops' names in the model.
    module->print(out, mlir::OpPrintingFlags().enableDebugInfo().useLocalScope());
    out << "\n";
    if (output == "-")
      std::cout << text;
    else
      writeFile(output, {text});
    return 0;
  });
}
