#include "kerf/Dialect/Runtime/Runtime.h"
#include "kerf/Pipelines/Pipelines.h"
#include "kerf/Upstream/Upstream.h"

#include "mlir/Dialect/Func/Extensions/InlinerExtension.h"

using namespace mlir;

namespace kerf {

void registerDialects(DialectRegistry &registry) {
  registry.insert<KerfDialect, rt::RuntimeDialect>();
  registerUpstreamDialects(registry);
  func::registerInlinerExtension(registry);
}

} // namespace kerf
