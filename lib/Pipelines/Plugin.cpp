// The entry points that mlir-opt's --load-dialect-plugin and --load-pass-plugin look for.
#include "kerf/Pipelines/Pipelines.h"
#include "kerf/Upstream/Upstream.h"

#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Kerf", KERF_VERSION, [](mlir::DialectRegistry *registry) {
            kerf::registerDialects(*registry);
            kerf::registerStandInDialects(*registry);
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Kerf", KERF_VERSION, kerf::registerPassesAndPipelines};
}
