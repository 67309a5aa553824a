#include "serve/Drafts.h"

#include "serve/Engine.h"

#include <cmath>
#include <utility>

namespace kerf::runtime {

void Drafts::lookUp(std::span<const int32_t> sequence, int32_t most) {
  constexpr float kWorthARow = 0.3F;
  // A scan costs far less than the attention over the same tokens.
  int64_t size = std::ssize(sequence), next = 0;
  matched = count = known = 0;
  for (int64_t end = size - 1; end > 0 && matched < kLongestMatch; --end) {
    int32_t length = 0;
    while (length < std::min<int64_t>(end, kLongestMatch) &&
           sequence[end - 1 - length] == sequence[size - 1 - length])
      ++length;
    if (length > matched) {
      matched = length;
      next = end;
    }
  }
  for (float chance = 1; matched > 0 && known == count && known < kMost; ++known) {
    guesses[known] = next + known < size ? sequence[next + known] : guesses[next + known - size];
    chance *= chances[std::min(matched + known, kLongestMatch)];
    count += chance >= kWorthARow && count < most;
  }
}

int32_t Drafts::wish(int32_t most) {
  constexpr float kWorthAStep = 0.4F;
  constexpr int32_t kTryAgainAfter = 32;
  int32_t wanted = 0;
  while (wanted < kMost && std::pow(chances[0], wanted + 1) >= kWorthAStep)
    ++wanted;
  unasked = wanted > 0 ? 0 : (unasked + 1) % kTryAgainAfter;
  set({});
  return std::min(most, unasked == 0 ? std::max(wanted, 1) : 0);
}

void Drafts::set(std::span<const int32_t> drafted) {
  std::ranges::copy(drafted, guesses.begin());
  count = known = static_cast<int32_t>(drafted.size());
  matched = 0;
}

bool Drafts::check(int32_t place, int32_t token) {
  if (place >= known)
    return false;
  bool isRight = guesses[place] == token;
  float &chance = chances[matched ? std::min(matched + place, kLongestMatch) : 0];
  chance += (static_cast<float>(isRight) - chance) / 12;
  return isRight && place < count;
}

DraftModel::DraftModel(const EngineOptions &served, int32_t vocabSize) : vocabSize(vocabSize) {
  constexpr int32_t kBatch = 8;
  try {
    engine = std::make_unique<Engine>(
        EngineOptions{.bundle = served.draftBundle,
                      .randomWeights = served.randomWeights,
                      .launch = Launch::Threads,
                      .threads = served.threads,
                      .maxBatch = kBatch,
                      .gpus = {served.gpus.begin(), served.gpus.begin() + !served.gpus.empty()},
                      .timedChunks = Choice::Off,
                      .speculation = Choice::Off});
  } catch (const Error &error) {
    fail(error.code, "the draft model: ", error.what());
  }
  // Models that share a tokenizer may still pad their vocabularies differently.
  constexpr int32_t kMostPadding = 1024;
  if (int32_t own = engine->info().limits.vocabSize; std::abs(own - vocabSize) > kMostPadding)
    fail(ErrorCode::InvalidArgument, "the draft model has ", own, " tokens and the model ",
         vocabSize, "; they must share a tokenizer");
}

DraftModel::~DraftModel() = default;

void DraftModel::ask(const Request &request, int32_t count, Drafts &drafts) {
  const SchedulerLimits &limits = engine->info().limits;
  std::span<const int32_t> tokens = request.tokens();
  if (count <= 0 || std::ssize(tokens) + count > limits.maxContext ||
      std::ranges::max(tokens) >= limits.vocabSize)
    return;
  // With the same draws, two models that nearly agree mostly pick the same token.
  const RequestOptions &own = request.options;
  questions.push_back({.prompt = {tokens.begin(), tokens.end()},
                       .maxNewTokens = count,
                       .temperature = own.temperature,
                       .topK = own.topK,
                       .topP = own.topP,
                       .seed = own.seed,
                       .minP = own.minP,
                       .cacheSalt = own.cacheSalt,
                       .firstDraw = request.generated()});
  askers.push_back(&drafts);
}

void DraftModel::answer() {
  if (questions.empty())
    return;
  std::vector<std::shared_ptr<Request>> answers = engine->submit(std::exchange(questions, {}));
  for (size_t index = 0; index < answers.size(); ++index) {
    std::span<const int32_t> tokens = answers[index]->wait(SIZE_MAX, -1).generated;
    askers[index]->set({tokens.begin(),
                        std::ranges::find_if(tokens, [&](int32_t id) { return id >= vocabSize; })});
  }
  askers.clear();
}

} // namespace kerf::runtime
