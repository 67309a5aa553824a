#include "serve/Checks.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace kerf::runtime {
namespace {

template <typename... Parts>
void require(bool holds, const Parts &...why) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, why...);
}

void checkSampling(const RequestOptions &options, int32_t vocabSize) {
  auto requireId = [&](const char *what, int32_t token) {
    require(token >= 0 && token < vocabSize, what, token,
            " is outside the vocabulary, whose ids are 0 to ", vocabSize - 1);
  };
  for (int32_t token : options.stopTokens)
    requireId("the stop token ", token);
  std::set<int32_t> banned;
  for (auto [token, bias] : options.logitBias) {
    requireId("the biased token ", token);
    require(bias < INFINITY, "the logit bias of token ", token, " is ", bias,
            ", but must be a number or minus infinity");
    if (std::isinf(bias))
      banned.insert(token);
  }
  for (const LogitRule &rule : options.logitRules) {
    requireId("the biased token ", rule.token);
    require(!std::isnan(rule.bias), "the logit bias of token ", rule.token, " is not a number");
  }
  require(std::ssize(banned) < vocabSize, "the logit biases ban every token");
  require(std::isfinite(options.temperature) && options.temperature >= 0,
          "the temperature must be 0 (greedy) or more, not ", options.temperature);
  require(options.topK >= 0, "top-k must be 0 (off) or more, not ", options.topK);
  require(options.topP >= 0 && options.topP <= 1, "top-p must be above 0 and at most 1, not ",
          options.topP);
  require(options.minP >= 0 && options.minP <= 1, "min-p must be from 0 to 1, not ", options.minP);
  require(std::isfinite(options.repetitionPenalty) && options.repetitionPenalty >= 0,
          "the repetition penalty must be above 0, not ", options.repetitionPenalty);
  require(std::isfinite(options.presencePenalty) && std::isfinite(options.frequencyPenalty),
          "the presence and frequency penalties must be finite");
  require(options.noRepeatNgramSize >= 0, "the size of n-grams not to repeat is negative");
}

} // namespace

std::shared_ptr<Request> makeRequest(RequestOptions options, const SchedulerLimits &limits) {
  int64_t length = std::ssize(options.prompt), room = limits.maxContext - length + 1;
  const char *cause =
      limits.cacheLimitsContext ? " (the KV cache holds no more; see --kv-memory)" : "";
  require(length > 0, "the prompt is empty; it needs at least one token");
  require(room > 0, "the prompt has ", length, " tokens, which is past the context length of ",
          limits.maxContext, cause);
  for (const int32_t &token : options.prompt)
    require(token >= 0 && token < limits.vocabSize, "token ", token, " at position ",
            &token - options.prompt.data(), " is outside the vocabulary, whose ids are 0 to ",
            limits.vocabSize - 1);
  require(options.maxNewTokens >= 0, "the number of tokens to generate is negative");
  require(!options.ignoreEos || options.maxNewTokens <= room, "a prompt of ", length,
          " tokens and ", options.maxNewTokens, " new ones are past the context length of ",
          limits.maxContext, cause, "; at most ", room, " can be generated");
  checkSampling(options, limits.vocabSize);
  require(!options.keepLogits || limits.keepLogits,
          "a request can keep its logits only in an engine that was created with keep_logits");
  require(options.topLogprobs >= 0 &&
              options.topLogprobs <= std::min(kMostLikeliest, limits.vocabSize),
          "top_logprobs must be from 0 to ", std::min(kMostLikeliest, limits.vocabSize), ", not ",
          options.topLogprobs);
  require(options.scoreFrom >= 0 && options.scoreFrom <= length,
          "score_from must be from 1 to the prompt's length of ", length, ", not ",
          options.scoreFrom);
  options.logprobs |= options.topLogprobs > 0 || options.scoreFrom > 0;
  int64_t limit = options.maxNewTokens ? std::min<int64_t>(options.maxNewTokens, room) : room;
  return std::make_shared<Request>(std::move(options), static_cast<int32_t>(limit),
                                   limits.vocabSize);
}

} // namespace kerf::runtime
