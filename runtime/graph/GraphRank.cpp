#include "graph/GraphRank.h"

#include "format/Graph_generated.h"

namespace kerf::runtime {
namespace {

template <typename T>
std::vector<T> copyOf(const flatbuffers::Vector<T> *stored) {
  return {stored->begin(), stored->end()};
}

Node readNode(const fb::Node &stored, const Operations &operations) {
  auto operation = operations.find(stored.op()->str());
  std::optional<ScalarType> type = parseScalarType(stored.type()->str());
  if (operation == operations.end() || !type)
    fail(ErrorCode::InvalidFile, "the bundle has a ", stored.op()->str(), " of ",
         stored.type()->str(), ", which this Kerf cannot run; upgrade Kerf");
  return {stored.name()->str(),
          stored.text() ? stored.text()->str() : "",
          operation->second,
          copyOf(stored.inputs()),
          *type,
          copyOf(stored.shape()),
          copyOf(stored.integers()),
          copyOf(stored.reals())};
}

bool hasShape(const Tensor &tensor, const Shape &declared) {
  return std::ranges::equal(tensor.shape, declared, [](int64_t size, int64_t stated) {
    return stated < 0 || size == stated;
  });
}

} // namespace

GraphRank::GraphRank(const Model &model, const EngineOptions &options, ProcessGroup &group,
                     int threads)
    : group(group) {
  Target target = model.bundle.manifest().target;
  std::string stored;
  int64_t bytes = 0;
  together(group, [&] {
    stored = model.bundle.readProgram(group.rank);
    for (const fb::Parameter *parameter : *fb::GetGraph(stored.data())->parameters())
      addBytesOf(*parameter, bytes);
  });
  device = startDevice(target, options, group, threads, bytes);
  untilOneFails(group, [&] {
    space.emplace(*device, /*widensFloats=*/target == Target::Cpu);
    faultWord = reinterpret_cast<int64_t *>(device->allocate(sizeof(int64_t)));
    load(model, stored);
  });
  if (group.size > 1 || communicates)
    together(group, [&] { communicator = &device->connect(group, /*relays=*/false); });
}

void GraphRank::load(const Model &model, const std::string &stored) {
  const fb::Graph &graph = *fb::GetGraph(stored.data());
  Operations operations = movementOperations();
  operations.merge(arithmeticOperations());
  std::map<int, Matrix> loaded;
  std::shared_ptr<const WeightSource> weights = model.weightsOf(group.rank);
  lastUses.resize(model.bundle.manifest().inputs.size());
  auto use = [&](int32_t value, size_t by) {
    expectIntact(value >= 0 && value < std::ssize(lastUses));
    lastUses[value] = by;
  };
  for (const fb::Node *source : *graph.nodes()) {
    Node node = readNode(*source, operations);
    communicates |=
        source->op()->str().starts_with("all_") || source->op()->str() == "reduce_scatter";
    for (int32_t input : node.inputs)
      use(input, nodes.size());
    if (int index = source->parameter(); index >= 0) {
      group.checkAbandoned();
      expectIntact(std::cmp_less(index, graph.parameters()->size()));
      const fb::Parameter &parameter = *graph.parameters()->Get(index);
      if (!isFloat(node.type)) {
        node.weight = space->upload(weights->readIntegers(parameter));
      } else {
        weights->check(parameter);
        if (!loaded.contains(index))
          loaded[index] = weights->load(parameter, *device);
        const Matrix &weight = loaded[index];
        if (parameter.is_matrix())
          node.matrix = weight;
        else
          node.weight = space->reshape(
              {static_cast<ScalarType>(weight.type), {weight.rows}, {1}, weight.data}, node.shape);
      }
    }
    lastUses.push_back(nodes.size());
    nodes.push_back(std::move(node));
  }
  outputs = copyOf(graph.outputs());
  expectIntact(outputs.size() == model.bundle.manifest().outputs.size());
  for (int32_t output : outputs)
    use(output, SIZE_MAX);
}

void GraphRank::evaluate(std::vector<Tensor> &values) {
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node &node = nodes[index];
    Call call{node, {}, *space, group, communicator, {faultWord, static_cast<int64_t>(index) + 1}};
    for (int32_t input : node.inputs)
      call.inputs.push_back(values[input]);
    try {
      NamedRange range(*device, node.name.c_str());
      const Tensor &result = values.emplace_back(node.operation(call));
      expectIntact(hasShape(result, node.shape) && result.type == space->held(node.type));
    } catch (const InputRefused &) {
      throw;
    } catch (const Error &error) {
      fail(error.code, node.name, ": ", error.what());
    }
    for (int32_t input : node.inputs)
      if (lastUses[input] == index)
        values[input] = {};
  }
}

std::vector<HostTensor> GraphRank::run(const std::vector<HostTensor> &inputs) {
  int64_t fault = 0;
  device->upload(reinterpret_cast<std::byte *>(faultWord), &fault, sizeof(fault));
  std::vector<Tensor> values;
  values.reserve(lastUses.size());
  for (const HostTensor &input : inputs)
    values.push_back(space->upload(input));
  try {
    evaluate(values);
  } catch (const InputRefused &) {
    device->download(nullptr, nullptr, 0);
    throw;
  }
  device->download(&fault, reinterpret_cast<std::byte *>(faultWord), sizeof(fault));
  std::vector<HostTensor> results;
  if (group.rank != 0)
    return results;
  if (fault != 0)
    throw InputRefused(cat(nodes[fault - 1].name, nodes[fault - 1].text.empty()
                                                      ? ": an index is outside its tensor"
                                                      : ": an integer is divided by 0"));
  for (int32_t output : outputs)
    results.push_back(space->download(values[output]));
  return results;
}

} // namespace kerf::runtime
