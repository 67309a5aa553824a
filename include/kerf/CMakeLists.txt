set(generated)

macro(kerf_tablegen_pair input stem kind)
  kerf_tablegen(${input} ${stem}.h.inc -gen-${kind}-decls ${ARGN})
  kerf_tablegen(${input} ${stem}.cpp.inc -gen-${kind}-defs ${ARGN})
endmacro()

set(base Dialect/Kerf/KerfBase.td)
kerf_tablegen_pair(${base} Dialect/Kerf/KerfDialect dialect)
kerf_tablegen_pair(${base} Dialect/Kerf/KerfEnums enum)
kerf_tablegen_pair(${base} Dialect/Kerf/KerfAttrs attrdef)
kerf_tablegen_pair(${base} Dialect/Kerf/KerfInterfaces op-interface)
kerf_tablegen_pair(Dialect/Kerf/KerfOps.td Dialect/Kerf/KerfOps op)

set(runtime Dialect/Runtime/RuntimeOps.td)
kerf_tablegen_pair(${runtime} Dialect/Runtime/RuntimeDialect dialect -dialect=kerf_rt)
kerf_tablegen_pair(${runtime} Dialect/Runtime/RuntimeTypes typedef)
kerf_tablegen_pair(${runtime} Dialect/Runtime/RuntimeOps op)
kerf_tablegen_pair(Dialect/Runtime/RuntimeEnums.td Dialect/Runtime/RuntimeEnums enum)

kerf_tablegen(Transforms/Passes.td Transforms/Passes.h.inc -gen-pass-decls -name KerfTransforms)
kerf_tablegen(Conversion/Passes.td Conversion/Passes.h.inc -gen-pass-decls -name KerfConversion)
add_custom_target(KerfGenerated DEPENDS ${generated})

# docs/reference/ holds copies of these. `make docs` refreshes them, and a test compares them.
set(generated)
set(docs ${PROJECT_BINARY_DIR}/reference)
kerf_tablegen(Dialect/Kerf/KerfOps.td ${docs}/kerf-dialect.md -gen-dialect-doc)
kerf_tablegen(${runtime} ${docs}/runtime-dialect.md -gen-dialect-doc -dialect=kerf_rt)
kerf_tablegen(Transforms/Passes.td ${docs}/sharding-passes.md -gen-pass-doc)
kerf_tablegen(Conversion/Passes.td ${docs}/lowering-passes.md -gen-pass-doc)
add_custom_target(KerfReference ALL DEPENDS ${generated})
