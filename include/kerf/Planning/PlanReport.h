// A choice of plan with its reasons, for people and for pipelines.
#pragma once

#include "kerf/Planning/Search.h"

#include "support/Columns.h"
#include "support/Error.h"
#include "support/Numbers.h"

#include <cmath>

namespace kerf {

constexpr int kChoiceVersion = 1;

/// No plan fits. `json` is the report of the closest one, with the message.
struct NoPlanFits : Error {
  NoPlanFits(const std::string &message, std::string json)
      : Error(ErrorCode::OutOfMemory, message), json(std::move(json)) {}

  std::string json;
};

struct PlanReport {
  struct Entry : Outcome {
    /// The options of kerf-compile that pin it.
    std::string options;
    /// Why it lost, or what it is.
    std::string reason;
  };

  /// Of the layout alone.
  PlanReport(CostModel &costs, const Outcome &outcome);

  /// The best that fits. If none does, it throws a NoPlanFits that says what would.
  static PlanReport search(CostModel &costs, const Constraints &constraints);
  /// For a mesh that is given. With `mustFit`, it throws as `search` does.
  static PlanReport forMesh(CostModel &costs, const Constraints &constraints, bool mustFit);

  /// Adds the same layout of another problem, for comparison.
  void compareWith(CostModel &other, const std::string &name);

  /// What fits and how fast it is, as sentences.
  std::vector<std::string> summarize() const;
  /// A heading, then a row for each entry.
  std::vector<TableRow> toRows() const;
  std::string toText() const;
  /// As docs/choosing.md specifies.
  std::string toJson() const;

  std::string hardware;
  Workload workload;
  bool sequenceParallel, expertParallel, shardExperts;
  /// The choice first.
  std::vector<Entry> entries;
  std::vector<std::string> notes;
  /// Empty if the choice fits, or need not.
  std::string refusal;
  std::vector<RankMemory> memory;
  std::vector<CostModel::Span> prefillTimeline, decodeTimeline;
};

inline std::string formatEstimate(double bytes) { return formatBytes(std::llround(bytes)); }

std::string describe(const Workload &workload);

/// As "--mesh tp=2 --split 3,1".
std::string optionsOf(const Problem &problem, const Layout &layout);

/// Which limit `closest` fails, by how much, and what would fit.
std::string explainOutOfMemory(const Problem &problem, const Constraints &constraints,
                               bool searches, const Outcome &closest);

} // namespace kerf
