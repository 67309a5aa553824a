// Writes one rank's files of a trace folder.
#pragma once

#include "exec/Binding.h"
#include "exec/Options.h"
#include "format/Bundle.h"
#include "trace/TraceFolder.h"

#include <set>

namespace kerf::runtime {

class Summary;

/// Refuses filters that leave nothing to trace, and a folder that is something else. All ranks call
/// it, before anything is loaded.
void checkTrace(const TraceOptions &options, ProcessGroup &group, const fb::Program &program);

class Tracer {
public:
  Tracer(TraceOptions options, const Manifest &manifest, const WeightSource &weights,
         ProcessGroup &group, Device &device);

  /// `step` is in host memory, and stays there until `endStep`. All ranks call it.
  void beginStep(const StepView &step);
  /// `rows` has the place of each of the buffer's rows among the step's.
  void record(const std::string &op, const Probe &probe, std::span<const int32_t> rows);
  /// All ranks call it, so that no request ends well unless every rank has written its step.
  void endStep();
  /// All ranks call it, unless the run has failed.
  void finish();

private:
  void openFiles();
  void readWeight(const fb::Parameter &weight, Summary &summary) const;
  std::vector<float> readTokens(const Probe &probe, std::span<const int32_t> rows) const;

  TraceOptions options;
  const Manifest &manifest;
  const WeightSource &weights;
  ProcessGroup &group;
  Device &device;
  /// Empty until the first step, so that a refused run leaves nothing.
  std::optional<TraceFolder> folder;
  TraceFolder::Stream *records = nullptr, *index = nullptr, *values = nullptr, *steps = nullptr;
  int64_t recordCount = 0;
  StepView step;
  int32_t stepNumber = -1;
  bool isRecording = false;
  std::set<const fb::Probe *> weightsSeen;
};

} // namespace kerf::runtime
