// Where two traces part, by more than rounding explains.
#pragma once

#include "Trace.h"

namespace kerf::diff {

/// One op in one step.
struct Measurement {
  OpId op;
  int64_t step = 0;
  /// The relative error of its worst output, and the most that rounding explains there.
  double error = 0, allowed = 0;
};

struct Finding {
  OpId op;
  int64_t step = 0;
  /// Lines that say what differs.
  std::vector<std::string> details;
};

struct Comparison {
  /// `tolerance`, if given, is the error allowed in every input and output.
  Comparison(const Trace &first, const Trace &second, std::optional<double> tolerance);

  std::array<std::string, 2> titles;
  /// In the model's order: for the step of the finding, else each op's worst step.
  std::vector<Measurement> measurements;
  std::optional<Finding> finding;
  std::vector<std::string> notes;
  int64_t steps = 0, tensors = 0;

  /// One sentence.
  std::string verdict() const;
};

/// "3.1e-07"
std::string formatError(double error);

} // namespace kerf::diff
