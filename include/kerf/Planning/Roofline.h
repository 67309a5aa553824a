// The time of one op or collective in one step. docs/choosing.md has the formulas.
#pragma once

#include "kerf/Planning/Hardware.h"
#include "kerf/Planning/Work.h"

#include "format/Mesh.h"

namespace kerf {

/// One step of one replica. Its counts are averages.
struct StepShape {
  double rows = 1, outputs = 1;
  /// The requests whose caches it reads, and their length.
  double requests = 1, length = 1;
  /// Whether its rows lie anywhere in that length, and not at the end.
  bool isPrefill = false;
};

class Roofline {
public:
  Roofline(const ModelWork &work, const Hardware &hardware, const Mesh &mesh, StepShape step);

  /// For a rank that has `part` of the op and `cachePart` of its cache. 0 for a collective.
  double compute(const OpWork &op, double part, double cachePart, const Speed &speed) const;
  /// Of a collective along tp, or of those that attention needs along cp and experts along dp.
  double transfer(const OpWork &op) const;
  /// Of handing so many elements of each token to the next stage.
  double send(double elements) const;
  double collective(Transfer kind, MeshAxis axis, double bytes) const;

private:
  double rowsOf(const OpWork &op) const;
  double chanceOf(const OpWork &op) const;
  Link linkAlong(MeshAxis axis) const;

  const Hardware &hardware;
  Mesh mesh;
  StepShape step;
  bool isF32;
  double activationBytes;
  /// The replicas that share out the experts, or 1.
  int sharers;
};

} // namespace kerf
