// kerf-run for a graph: from one safetensors file to another.
#pragma once

#include "Running.h"

#include "format/Bundle.h"
#include "format/Safetensors.h"
#include "support/Output.h"

namespace kerf {

/// Each by its name, else as `input.N`. A file's only tensor serves as a graph's only input.
inline std::vector<HostTensor> readInputs(const std::string &file,
                                          const std::vector<TensorSpec> &specs) {
  std::vector<StoredTensor> stored = readSafetensorsHeader(file);
  std::vector<HostTensor> inputs;
  for (const TensorSpec &spec : specs) {
    auto found = std::ranges::find(stored, spec.name, &StoredTensor::name);
    if (found == stored.end())
      found = std::ranges::find(stored, cat("input.", inputs.size()), &StoredTensor::name);
    if (stored.size() == 1 && specs.size() == 1)
      found = stored.begin();
    if (found == stored.end())
      fail(ErrorCode::NotFound, file, " has no tensor '", spec.name, "', which the graph takes as ",
           nameOf(spec.type), " ", formatShape(spec.shape));
    inputs.push_back(readTensor(*found));
  }
  return inputs;
}

inline int runGraph(EngineFlags &flags, const std::string &inputFile,
                    const std::string &outputFile) {
  kerf_graph *created = nullptr;
  check(kerf_graph_create(flags.bundle.c_str(), flags.complete(), &created));
  std::unique_ptr<kerf_graph, void (*)(kerf_graph *)> graph(created, kerf_graph_destroy);
  kerf_graph_info info{sizeof(info)};
  check(kerf_graph_get_info(created, &info));
  if (info.rank != 0) {
    check(kerf_graph_serve(created));
    return 0;
  }

  checkWritable(outputFile);
  Manifest manifest = Bundle(flags.bundle).manifest();
  std::vector<HostTensor> inputs = readInputs(inputFile, manifest.inputs);
  std::vector<kerf_tensor> tensors;
  tensors.reserve(inputs.size());
  for (const HostTensor &input : inputs)
    tensors.push_back({sizeof(kerf_tensor), static_cast<kerf_dtype>(input.type), input.shape.size(),
                       input.shape.data(), input.bytes.data()});
  kerf_outputs *results = nullptr;
  check(kerf_graph_run(created, tensors.data(), tensors.size(), &results));
  std::unique_ptr<kerf_outputs, void (*)(kerf_outputs *)> owner(results, kerf_outputs_release);

  std::vector<NamedTensor> outputs;
  for (const TensorSpec &spec : manifest.outputs) {
    kerf_tensor tensor{sizeof(tensor)};
    check(kerf_outputs_get(results, outputs.size(), &tensor));
    Shape shape(tensor.shape, tensor.shape + tensor.dims);
    auto bytes = static_cast<size_t>(countElements(shape) * sizeOf(spec.type));
    outputs.push_back(
        {spec.name, shape, {static_cast<const std::byte *>(tensor.data), bytes}, spec.type});
  }
  writeSafetensors(outputFile, outputs);
  return 0;
}

} // namespace kerf
