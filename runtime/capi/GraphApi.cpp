#include "capi/Guard.h"
#include "serve/GraphEngine.h"

using namespace kerf;
using namespace kerf::runtime;
using namespace kerf::runtime::api;

// NOLINTBEGIN(readability-identifier-naming): the C API's names

struct kerf_graph : GraphEngine {
  using GraphEngine::GraphEngine;
  Owner owner;
};

struct kerf_outputs {
  std::vector<HostTensor> tensors;
};

static_assert(static_cast<int>(ScalarType::Bool) == KERF_BOOL);

kerf_status *kerf_graph_create(const char *bundle, const kerf_engine_options *options,
                               kerf_graph **graph) {
  return guard([&] {
    require(bundle && graph, "bundle or graph is NULL");
    *graph = nullptr;
    *graph = new kerf_graph(readOptions(bundle, options));
  });
}

void kerf_graph_destroy(kerf_graph *graph) {
  if (graph && graph->owner.isThisProcess())
    delete graph;
}

kerf_status *kerf_graph_get_info(const kerf_graph *graph, kerf_graph_info *info) {
  return guard([&] {
    require(graph, "graph is NULL");
    const Manifest &manifest = graph->manifest();
    writeStruct(info, {0, graph->rank(), manifest.mesh.ranks(), manifest.inputs.size(),
                       manifest.outputs.size(), graph->device.c_str()});
  });
}

kerf_status *kerf_graph_serve(kerf_graph *graph) {
  return guard([&] {
    require(graph, "graph is NULL");
    graph->owner.check();
    graph->serve();
  });
}

kerf_status *kerf_graph_run(kerf_graph *graph, const kerf_tensor *inputs, size_t count,
                            kerf_outputs **outputs) {
  return guard([&] {
    require(graph && outputs, "graph or outputs is NULL");
    *outputs = nullptr;
    graph->owner.check();
    std::vector<HostTensor> copies;
    for (size_t index = 0; index < count; ++index) {
      kerf_tensor given = readStructAt(inputs, index);
      require(given.dtype >= KERF_F32 && given.dtype <= KERF_BOOL, "a dtype is unknown");
      HostTensor &copy = copies.emplace_back();
      copy.type = static_cast<ScalarType>(given.dtype);
      copy.shape = copyArray(given.shape, given.dims);
      copy.bytes = copyArray(static_cast<const std::byte *>(given.data),
                             countElements(copy.shape) * sizeOf(copy.type));
    }
    *outputs = new kerf_outputs{graph->run(std::move(copies))};
  });
}

kerf_status *kerf_outputs_get(const kerf_outputs *outputs, size_t index, kerf_tensor *tensor) {
  return guard([&] {
    require(outputs && index < outputs->tensors.size(), "outputs is NULL, or has no such index");
    const HostTensor &own = outputs->tensors[index];
    writeStruct(tensor, {0, static_cast<kerf_dtype>(own.type), own.shape.size(), own.shape.data(),
                         own.bytes.data()});
  });
}

void kerf_outputs_release(kerf_outputs *outputs) { delete outputs; }

// NOLINTEND(readability-identifier-naming)
