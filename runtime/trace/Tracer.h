// Writes one rank's files of a trace folder.
#pragma once

#include "core/Binding.h"
#include "core/Options.h"
#include "format/Bundle.h"

#include <fstream>
#include <set>

namespace kerf::runtime {

class Summary;

/// Refuses filters that leave nothing to trace. For rank 0, before anything is loaded.
void checkTrace(const TraceOptions &options, const Manifest &manifest, const fb::Program &program);

/// Makes the folder, or clears an earlier trace from it. One rank on each host calls it.
void prepareTraceFolder(const TraceOptions &options, const Manifest &manifest);

class Tracer {
public:
  Tracer(TraceOptions options, int rank, const WeightSource &weights, Device &device);

  /// `step` is in host memory, and stays there until `endStep`.
  void beginStep(const StepView &step);
  void record(const std::string &op, const Probe &probe);
  /// Flushes, so that a run that fails later leaves its steps so far.
  void endStep();

private:
  class Output {
  public:
    void open(const std::filesystem::path &path);
    void write(std::string_view bytes);
    void flush();
    int64_t size = 0;

  private:
    void check();

    std::filesystem::path path;
    std::ofstream stream;
  };

  void readWeight(const fb::Parameter &weight, Summary &summary) const;
  std::vector<float> readTokens(const Probe &probe, int64_t rows) const;

  TraceOptions options;
  int rank;
  const WeightSource &weights;
  Device &device;
  Output records, values, steps;
  StepView step;
  int32_t stepNumber = -1;
  bool isRecording = false;
  std::set<const fb::Probe *> weightsSeen;
};

} // namespace kerf::runtime
