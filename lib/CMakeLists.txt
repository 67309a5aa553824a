# Planning is plain C++, so that it can be tested and reused without MLIR.
add_library(KerfPlanning STATIC
  Planning/Advice.cpp
  Planning/Cost.cpp
  Planning/Deal.cpp
  Planning/Dealer.cpp
  Planning/Hardware.cpp
  Planning/Misfit.cpp
  Planning/Portions.cpp
  Planning/Presets.cpp
  Planning/Ranges.cpp
  Planning/Roofline.cpp
  Planning/Search.cpp
  Planning/Selection.cpp
  Planning/Stages.cpp)
target_include_directories(KerfPlanning PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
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
target_include_directories(KerfImport SYSTEM PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_link_libraries(KerfImport PUBLIC KerfPlanning Kerf::MLIR)

add_library(KerfCompiler STATIC
  Analysis/AxisGraph.cpp
  Analysis/Blocks.cpp
  Analysis/FunctionAxes.cpp
  Analysis/Layers.cpp
  Analysis/Patterns.cpp
  Analysis/Shares.cpp
  Analysis/Work.cpp
  Conversion/AddProbes.cpp
  Conversion/ChosenExperts.cpp
  Conversion/FuseKernels.cpp
  Conversion/LowerCollectives.cpp
  Conversion/LowerToRuntime.cpp
  Conversion/Lowering.cpp
  Conversion/MergeLinears.cpp
  Conversion/PlanArena.cpp
  Conversion/SelectOutputs.cpp
  Conversion/SplitSampling.cpp
  Dialect/Runtime/Runtime.cpp
  Pipelines/Choose.cpp
  Pipelines/Compile.cpp
  Pipelines/Dialects.cpp
  Pipelines/Nesting.cpp
  Pipelines/Pipelines.cpp
  Raise/Attention.cpp
  Raise/Layers.cpp
  Raise/Raise.cpp
  Raise/Shapes.cpp
  Target/Graph.cpp
  Target/Manifest.cpp
  Target/Packing.cpp
  Target/Parameters.cpp
  Target/Plan.cpp
  Target/PlanTable.cpp
  Target/Program.cpp
  Target/Report.cpp
  Transforms/DetectPatterns.cpp
  Transforms/ExtractRank.cpp
  Transforms/InsertCollectives.cpp
  Transforms/OuterAxis.cpp
  Transforms/Overlap.cpp
  Transforms/Partition.cpp
  Transforms/Plan.cpp
  Transforms/PrintRules.cpp
  Transforms/ReadTpPlan.cpp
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
# Reading MLIR's headers is two thirds of the work on a file. A precompiled header holds absolute
# paths, so ccache could not share it between checkouts.
option(KERF_UNITY "Compile each folder of MLIR code at once: faster from cold, slower after an edit" ON)
foreach(library KerfImport KerfCompiler)
  set_target_properties(${library} PROPERTIES UNITY_BUILD ${KERF_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${library} SOURCES)
  foreach(source ${sources})
    string(REGEX MATCH "^[A-Za-z]+" folder ${source})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  # Most of a compile's time goes into MLIR's own library, so -O3 would only slow the build.
  target_compile_options(${library} PRIVATE $<$<CONFIG:Release>:-O2>)
endforeach()

if(SKBUILD)
  return()
endif()

# For stock mlir-opt, as both its dialect plugin and its pass plugin.
add_library(kerf_mlir_plugin MODULE Pipelines/Plugin.cpp)
target_link_libraries(kerf_mlir_plugin PRIVATE KerfCompiler)
install(TARGETS kerf_mlir_plugin LIBRARY DESTINATION lib)

target_compile_features(KerfCompiler INTERFACE cxx_std_20)
foreach(name Compiler Format Import Planning)
  set_target_properties(Kerf${name} PROPERTIES EXPORT_NAME ${name})
endforeach()
install(TARGETS KerfCompiler KerfFormat KerfImport KerfPlanning EXPORT KerfCompiler
        INCLUDES DESTINATION include include/kerf/detail)
install(EXPORT KerfCompiler NAMESPACE Kerf:: DESTINATION lib/cmake/Kerf)
foreach(header Dialect/Kerf/Kerf.h Dialect/Kerf/ShardingRule.h Import/HuggingFace.h Pipelines/Compile.h
               Pipelines/Pipelines.h Planning/Ranges.h Transforms/Passes.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ../include/kerf/${header} DESTINATION include/kerf/${folder})
endforeach()
foreach(folder Dialect/Kerf Transforms)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/include/kerf/${folder}/ DESTINATION include/kerf/${folder}
          FILES_MATCHING PATTERN *.h.inc)
endforeach()
install(FILES ../runtime/format/DType.h ../runtime/format/Mesh.h ../runtime/format/Target.h
        DESTINATION include/kerf/detail/format)
