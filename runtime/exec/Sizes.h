// The sizes of a graph's program, for one set of inputs.
#pragma once

#include "format/HostTensor.h"
#include "support/Error.h"

#include <map>
#include <optional>

namespace kerf::fb {
struct Program;
} // namespace kerf::fb

namespace kerf::runtime {

/// An error that leaves a graph ready for other inputs.
class InputRefused : public Error {
public:
  explicit InputRefused(const std::string &message) : Error(ErrorCode::InvalidArgument, message) {}
};

class Sizes {
public:
  /// All that they follow from.
  struct Given {
    std::vector<Shape> inputs;
    /// By index, those that have been read from the device so far.
    std::map<int, int64_t> measured;

    auto operator<=>(const Given &) const = default;
  };

  /// A language model has none.
  Sizes() = default;
  /// Throws InputRefused unless the program's requirements hold.
  Sizes(const fb::Program &program, const Given &given);

  /// Nothing if it depends on one that has not been measured.
  std::optional<int64_t> find(int64_t index) const;
  int64_t at(int64_t index) const;
  int64_t ofTerm(int64_t term) const { return term >= 0 ? term : at(~term); }

private:
  std::vector<std::optional<int64_t>> values;
};

} // namespace kerf::runtime
