# From the bottom up. docs/architecture.md has the picture.
add_library(KerfRanges STATIC Planning/Ranges.cpp)
target_include_directories(KerfRanges PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

kerf_layer(KerfDialect Dialect USES format support
  SOURCES Kerf/AttentionOps.cpp Kerf/Attrs.cpp Kerf/Bytecode.cpp Kerf/Dialect.cpp
          Kerf/ExpertOps.cpp Kerf/Folders.cpp Kerf/Matrices.cpp Kerf/MeshOps.cpp Kerf/Ops.cpp Kerf/Quantization.cpp
          Kerf/RecurrentOps.cpp Kerf/ResultTypes.cpp Kerf/Rules.cpp
          Kerf/ShardingRule.cpp Kerf/TensorBuilder.cpp Kerf/TensorOps.cpp Kerf/TensorRules.cpp
          Kerf/UpstreamRules.cpp Runtime/Runtime.cpp)
add_dependencies(KerfDialect KerfGenerated)
target_include_directories(KerfDialect SYSTEM PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(KerfDialect PUBLIC KerfRanges Kerf::MLIR)

# Planning is plain C++, so that it can be tested and reused without MLIR.
kerf_layer(KerfPlanning Planning USES format support
  SOURCES Assigner.cpp Assignment.cpp Cost.cpp Hardware.cpp OutOfMemory.cpp PlanReport.cpp
          Presets.cpp RankLoads.cpp Roofline.cpp Search.cpp Selection.cpp Stages.cpp)
target_link_libraries(KerfPlanning PUBLIC KerfRanges)

kerf_layer(KerfImport Import USES Dialect format support
  SOURCES Config.cpp Decoder.cpp Families/Falcon.cpp Families/Gemma.cpp Families/Gpt2.cpp
          Families/GptNeox.cpp Families/Llama.cpp Families/Olmo2.cpp Families/Phi3.cpp
          Families/Qwen.cpp HuggingFace.cpp ModelBuilder.cpp QuantizationConfig.cpp Rope.cpp)
# The verifier is worth having because it shares nothing with the planner.
kerf_layer(KerfVerify Verify USES Dialect format support
  SOURCES Alignment.cpp Arithmetic.cpp Batch.cpp Collectives.cpp Gradients.cpp Holdings.cpp Indices.cpp
          Interpreter.cpp Original.cpp Order.cpp OtherDialects.cpp SplitNorms.cpp Tokens.cpp)
kerf_layer(KerfAnalysis Analysis USES Dialect Planning format support
  SOURCES AxisGraph.cpp Blocks.cpp Constants.cpp FunctionAxes.cpp Layers.cpp Magnitudes.cpp
          Patterns.cpp PerExpert.cpp Shapes.cpp Shares.cpp Sizes.cpp Work.cpp)
kerf_layer(KerfUpstream Upstream USES Analysis Dialect format support
  SOURCES Booleans.cpp Bytes.cpp Calls.cpp Choices.cpp Complex.cpp ComplexLinalg.cpp
          ComplexStableHlo.cpp Constants.cpp ControlFlow.cpp Decompose.cpp Elementwise.cpp
          FromLinalg.cpp FromShape.cpp FromStableHlo.cpp FromStableHloReductions.cpp FromTensor.cpp
          FromTosa.cpp IndexVectors.cpp Indexing.cpp Inlining.cpp Overwrite.cpp Primitives.cpp
          Scalars.cpp Scatter.cpp ShardingHints.cpp StandIns.cpp ToLinalg.cpp Translate.cpp)
kerf_layer(KerfRaise Raise USES Analysis Dialect format support
  SOURCES Algebra.cpp Attention.cpp Batches.cpp Contractions.cpp Gathers.cpp Groups.cpp HeadLoops.cpp Heads.cpp
          KnownSizes.cpp Latents.cpp Layers.cpp Layouts.cpp Normalize.cpp Norms.cpp Raise.cpp
          Rotations.cpp Shapes.cpp Softmax.cpp Views.cpp Weights.cpp)
kerf_layer(KerfTransforms Transforms
  USES Analysis Dialect Planning Raise Upstream Verify format support
  SOURCES DeriveGradients.cpp DetectPatterns.cpp ExtractRank.cpp InsertCollectives.cpp
          OuterAxis.cpp Overlap.cpp PartialSums.cpp Partition.cpp Plan.cpp PrintRules.cpp
          Quantize.cpp Raise.cpp ReadTpPlan.cpp Replicate.cpp SetDType.cpp ShardExperts.cpp
          SinkGathers.cpp SplitContext.cpp SplitStages.cpp ToLinalg.cpp VerifySharding.cpp)
kerf_layer(KerfConversion Conversion USES Analysis Dialect Upstream Verify format support
  SOURCES AddProbes.cpp ChosenExperts.cpp Formula.cpp FuseKernels.cpp Graph/Buffers.cpp
          Graph/Elementwise.cpp Graph/Kernels.cpp Graph/Tensor.cpp LowerCollectives.cpp LowerGraph.cpp
          LowerPrimitives.cpp LowerSequenceOps.cpp LowerToRuntime.cpp Lowering.cpp MergeLinears.cpp
          PlanArena.cpp SelectOutputs.cpp SplitSampling.cpp)
kerf_layer(KerfTarget Target USES Analysis Dialect Import Planning Verify format support
  SOURCES Manifest.cpp Packing.cpp Parameters.cpp Plan.cpp PlanTable.cpp Program.cpp
          Report.cpp Training.cpp)
kerf_layer(KerfCompiler Pipelines
  USES Analysis Conversion Dialect Import Planning Target Transforms Upstream Verify format support
  SOURCES Choose.cpp Compile.cpp Dialects.cpp LowerRanks.cpp Nesting.cpp Pipelines.cpp
          ReleasedGraph.cpp)

set(mlir_layers Analysis Compiler Conversion Dialect Import Raise Target Transforms Upstream Verify)
foreach(name ${mlir_layers})
  # Most of a compile's time goes into MLIR's own library, so -O3 would only slow the build.
  target_compile_options(Kerf${name} PRIVATE $<$<CONFIG:Release>:-O2>)
endforeach()
# Both dialects' generated code is large, and they have ops of the same names. The checkpoint's
# headers overload functions that other files of the dialect pass by name.
set_source_files_properties(Dialect/Runtime/Runtime.cpp Dialect/Kerf/Quantization.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(SKBUILD)
  return()
endif()

# For stock mlir-opt, as both its dialect plugin and its pass plugin.
add_library(kerf_mlir_plugin MODULE Pipelines/Plugin.cpp)
target_link_libraries(kerf_mlir_plugin PRIVATE KerfCompiler)
install(TARGETS kerf_mlir_plugin LIBRARY DESTINATION lib)

target_compile_features(KerfCompiler INTERFACE cxx_std_20)
foreach(name ${mlir_layers} Format Planning Ranges Support)
  set_target_properties(Kerf${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS Kerf${name} EXPORT KerfCompiler INCLUDES DESTINATION include include/kerf/detail)
endforeach()
install(EXPORT KerfCompiler NAMESPACE Kerf:: DESTINATION lib/cmake/Kerf)
foreach(header Dialect/Kerf/Kerf.h Dialect/Kerf/SequenceState.h Dialect/Kerf/ShardingRule.h
               Import/HuggingFace.h Pipelines/Compile.h Pipelines/Pipelines.h
               Pipelines/SearchOptions.def Pipelines/ShardingOptions.def Planning/Ranges.h
               Transforms/Passes.h Upstream/Upstream.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ../include/kerf/${header} DESTINATION include/kerf/${folder})
endforeach()
foreach(folder Dialect/Kerf Transforms)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/include/kerf/${folder}/ DESTINATION include/kerf/${folder}
          FILES_MATCHING PATTERN *.h.inc)
endforeach()
install(FILES ../runtime/format/DType.h ../runtime/format/Mesh.h ../runtime/format/Target.h
        DESTINATION include/kerf/detail/format)
