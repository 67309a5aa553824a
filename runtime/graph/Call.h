// One node of a graph, about to run.
#pragma once

#include "graph/Workspace.h"

namespace kerf::runtime {

/// A stored node, with its strings and weights resolved.
struct Node {
  std::string name, text;
  Tensor (*operation)(const struct Call &call) = nullptr;
  std::vector<int32_t> inputs;
  ScalarType type = ScalarType::F32;
  Shape shape, integers;
  std::vector<float> reals;
  std::optional<Matrix> matrix;
  Tensor weight;
};

/// An error that every rank meets at the same node, so that the graph can go on to other inputs.
class InputRefused : public Error {
public:
  explicit InputRefused(const std::string &message) : Error(ErrorCode::InvalidArgument, message) {}
};

struct Call {
  const Node &node;
  std::vector<Tensor> inputs;
  Workspace &space;
  ProcessGroup &group;
  /// Null for a single rank without collectives.
  Communicator *communicator;
  FaultFlag fault;

  const Tensor &input(size_t index) const { return at(inputs, index); }
  int64_t integer(size_t index) const { return at(node.integers, index); }
  float real(size_t index) const { return at(node.reals, index); }
  /// The value of an input that is one integer.
  int64_t scalar(size_t index) const;
  Tensor create(const Shape &shape) const { return space.create(node.type, shape); }

  /// The place of `node.text` in `names`.
  template <typename Enum, size_t N>
  Enum named(const std::array<std::string_view, N> &names) const {
    auto found = std::ranges::find(names, node.text);
    if (found == names.end())
      fail(ErrorCode::InvalidFile, "this Kerf has no function '", node.text, "'; upgrade Kerf");
    return static_cast<Enum>(found - names.begin());
  }

private:
  template <typename T>
  static const T &at(const std::vector<T> &list, size_t index) {
    expectIntact(index < list.size());
    return list[index];
  }
};

using Operations = std::map<std::string_view, Tensor (*)(const Call &)>;

// By the op's mnemonic. Each function says what it reads of its node.
Operations movementOperations();
Operations arithmeticOperations();

inline int64_t Call::scalar(size_t index) const {
  const Tensor &value = input(index);
  expectIntact(value.type == ScalarType::I64 && value.shape.empty());
  int64_t number = value.integer;
  if (value.data)
    space.device.download(&number, value.data, sizeof(number));
  return number;
}

} // namespace kerf::runtime
