// The input is a config.json. What the importer accepts must be valid IR.
#include "Target.h"

#include "kerf/Import/HuggingFace.h"

#include "mlir/IR/Verifier.h"

using namespace kerf;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  std::filesystem::path path = test::scratchFolder() / "config.json";
  writeFile(path, {{reinterpret_cast<const char *>(data), size}});
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  std::string message;
  context.getDiagEngine().registerHandler(
      [&](mlir::Diagnostic &diagnostic) { message = diagnostic.str(); });
  auto module = importHuggingFace(path, {}, &context);
  // The importer turns any exception into a diagnostic, but only its own name the file.
  if (module ? failed(mlir::verify(*module)) : !message.starts_with(path.string()))
    llvm::report_fatal_error(llvm::Twine(message));
  return module ? 0 : test::refused(message);
}
