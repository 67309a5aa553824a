# Planning is plain C++, so that it can be tested and reused without MLIR.
add_library(KerfPlanning STATIC Planning/Deal.cpp Planning/Ranges.cpp Planning/Selection.cpp
                                Planning/Stages.cpp)
target_include_directories(KerfPlanning PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(KerfPlanning PUBLIC KerfFormat)

# The kerf dialect and the importers, which a fuzzer can build without the rest.
add_library(KerfImport STATIC
  Dialect/Kerf/Attrs.cpp
  Dialect/Kerf/Bytecode.cpp
  Dialect/Kerf/Dialect.cpp
  Dialect/Kerf/ExpertOps.cpp
  Dialect/Kerf/MeshOps.cpp
  Dialect/Kerf/Ops.cpp
  Dialect/Kerf/Rules.cpp
  Dialect/Kerf/ShardingRule.cpp
  Dialect/Kerf/TensorOps.cpp
  Dialect/Kerf/TensorRules.cpp
  Import/Config.cpp
  Import/Decoder.cpp
  Import/HuggingFace.cpp
  Import/ModelBuilder.cpp
  Import/Rope.cpp
  Import/Families/Falcon.cpp
  Import/Families/Gemma.cpp
  Import/Families/Gpt2.cpp
  Import/Families/GptNeox.cpp
  Import/Families/Llama.cpp
  Import/Families/Olmo2.cpp
  Import/Families/Phi3.cpp
  Import/Families/Qwen.cpp)
add_dependencies(KerfImport KerfGenerated)
target_include_directories(KerfImport SYSTEM PUBLIC
  ${PROJECT_BINARY_DIR}/include ${MLIR_INCLUDE_DIRS} ${LLVM_INCLUDE_DIRS})
target_link_libraries(KerfImport PUBLIC KerfPlanning MLIR LLVM)

add_library(KerfCompiler STATIC
  Analysis/AxisGraph.cpp
  Analysis/FunctionAxes.cpp
  Analysis/Layers.cpp
  Analysis/Patterns.cpp
  Analysis/Shares.cpp
  Conversion/AddProbes.cpp
  Conversion/ChosenExperts.cpp
  Conversion/FuseKernels.cpp
  Conversion/LowerCollectives.cpp
  Conversion/LowerToRuntime.cpp
  Conversion/Lowering.cpp
  Conversion/MergeLinears.cpp
  Conversion/PlanArena.cpp
  Conversion/SelectOutputs.cpp
  Dialect/Runtime/Runtime.cpp
  Pipelines/Compile.cpp
  Pipelines/Dialects.cpp
  Pipelines/Pipelines.cpp
  Raise/Attention.cpp
  Raise/Layers.cpp
  Raise/Raise.cpp
  Raise/Shapes.cpp
  Target/Graph.cpp
  Target/Manifest.cpp
  Target/Parameters.cpp
  Target/Plan.cpp
  Target/PlanTable.cpp
  Target/Program.cpp
  Transforms/DetectPatterns.cpp
  Transforms/ExtractRank.cpp
  Transforms/InsertCollectives.cpp
  Transforms/OuterAxis.cpp
  Transforms/Overlap.cpp
  Transforms/Partition.cpp
  Transforms/Plan.cpp
  Transforms/PrintRules.cpp
  Transforms/Replicate.cpp
  Transforms/SetDType.cpp
  Transforms/SplitContext.cpp
  Transforms/SplitStages.cpp
  Verify/Arithmetic.cpp
  Verify/Alignment.cpp
  Verify/Collectives.cpp
  Verify/Holdings.cpp
  Verify/Indices.cpp
  Verify/Interpreter.cpp
  Verify/Original.cpp
  Verify/SplitNorms.cpp
  Verify/Tokens.cpp
  Verify/VerifySharding.cpp)
target_link_libraries(KerfCompiler PUBLIC KerfImport)
# The time goes into MLIR's own library; optimising these files harder only slows the build.
foreach(library KerfImport KerfCompiler)
  target_compile_options(${library} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

# For stock mlir-opt, as both its dialect plugin and its pass plugin.
add_library(kerf_mlir_plugin MODULE Pipelines/Plugin.cpp)
target_link_libraries(kerf_mlir_plugin PRIVATE KerfCompiler)
