#include "exec/Sizes.h"

#include "format/Program_generated.h"
#include "format/SizeKind.h"
#include "hal/Portable.h"
#include "weights/Parameters.h"

#include <utility>

namespace kerf::runtime {
namespace {

std::optional<int64_t> evaluate(const fb::Size &size, const Sizes &earlier) {
  std::array operands{size.first(), size.second(), size.third()};
  for (int64_t &operand : operands) {
    std::optional<int64_t> value = earlier.find(operand);
    if (!value)
      return std::nullopt;
    operand = *value;
  }
  std::array<int64_t, 2> fault{};
  int64_t result = portable::apply(static_cast<MapFunction>(size.function()), operands.data(),
                                   {fault.data(), 1});
  if (fault[0] != 0)
    throw InputRefused("a size is divided by 0");
  return result;
}

} // namespace

Sizes::Sizes(const fb::Program &program, const Given &given) {
  requireIntact(program.sizes() && program.requirements(), "a graph has no sizes");
  for (const fb::Size *size : *program.sizes()) {
    auto kind = static_cast<SizeKind>(size->kind());
    std::optional<int64_t> value;
    if (kind == SizeKind::Number) {
      value = size->first();
    } else if (kind == SizeKind::Input) {
      auto input = static_cast<size_t>(size->first()), dim = static_cast<size_t>(size->second());
      requireIntact(input < given.inputs.size() && dim < given.inputs[input].size(),
                    "a size is of no input");
      value = given.inputs[input][dim];
    } else if (kind == SizeKind::Function) {
      value = evaluate(*size, *this);
    } else if (auto known = given.measured.find(static_cast<int>(values.size()));
               known != given.measured.end()) {
      value = known->second;
    }
    values.push_back(value);
  }
  for (const fb::Requirement *rule : *program.requirements())
    if (auto first = find(rule->first()), second = find(rule->second());
        first && second && first != second)
      throw InputRefused(rule->message()->str() +
                         (rule->shows_sizes() ? cat(*first, " and ", *second) : ""));
}

std::optional<int64_t> Sizes::find(int64_t index) const {
  requireIntact(index >= 0 && index < std::ssize(values), "a size is missing");
  return values[index];
}

int64_t Sizes::at(int64_t index) const {
  std::optional<int64_t> value = find(index);
  requireIntact(value.has_value(), "a size is used before it is measured");
  return value.value_or(0);
}

} // namespace kerf::runtime
