// The C++ forms of the C API's options. kerf/runtime.h documents the fields; 0 is the default.
#pragma once

#include "format/Safetensors.h"

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace kerf::runtime {

enum class Launch : uint8_t { Auto, Threads, Mpi };

enum class Choice : uint8_t { Default, On, Off };

struct TraceOptions {
  std::filesystem::path folder;
  std::vector<int32_t> ranks, steps;
  std::vector<std::string> ops;
  bool values = false;
};

struct EngineOptions {
  std::filesystem::path bundle;
  std::filesystem::path weights;
  bool randomWeights = false;
  bool keepLogits = false;
  Launch launch = Launch::Auto;
  int threads = 0;
  int32_t maxContext = 0;
  int32_t maxBatch = 0;
  int32_t stepTokens = 0;
  int64_t kvMemory = 0;
  std::vector<int32_t> gpus;
  double timeoutSeconds = 0;
  std::optional<TraceOptions> trace;
  int32_t maxRequests = 0;
  const void *mpiCommunicator = nullptr;
  std::vector<StoredTensor> tensors;
  Choice prefixCache = Choice::Default;
  Choice timedChunks = Choice::Default;
  Choice speculation = Choice::Default;
  std::filesystem::path draftBundle;
};

/// As kerf_logit_rule.
struct LogitRule {
  int32_t token = 0;
  float bias = 0;
  int32_t first = 0, last = 0;
  std::vector<int32_t> after;
};

struct RequestOptions {
  std::vector<int32_t> prompt;
  int32_t maxNewTokens = 0;
  float temperature = 0;
  int32_t topK = 0;
  float topP = 0;
  uint64_t seed = 0;
  bool ignoreEos = false;
  bool keepLogits = false;
  std::vector<int32_t> stopTokens;
  float minP = 0;
  float repetitionPenalty = 0;
  float presencePenalty = 0;
  float frequencyPenalty = 0;
  std::vector<std::pair<int32_t, float>> logitBias;
  int32_t noRepeatNgramSize = 0;
  std::vector<LogitRule> logitRules;
  bool logprobs = false;
  int32_t topLogprobs = 0;
  int32_t scoreFrom = 0;
  bool constrained = false;
  std::string cacheSalt;
  /// For a draft: the number of the draw that picks its first token.
  int32_t firstDraw = 0;
};

} // namespace kerf::runtime
