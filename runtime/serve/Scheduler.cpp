#include "serve/Scheduler.h"

#include "support/Numbers.h"
#include "support/Random.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

namespace kerf::runtime {
namespace {

template <typename... Parts>
void require(bool holds, const Parts &...why) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, why...);
}

/// The last generated token is never fed, so it needs no place in the cache.
int64_t mostFed(const Request &request) {
  return std::ssize(request.options.prompt) + request.limit - 1;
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

Sampling samplingOf(const Request &request) {
  const RequestOptions &options = request.options;
  return {.temperature = options.temperature,
          .topK = options.topK,
          .topP = options.topP > 0 ? options.topP : 1,
          .uniform = uniformAt(options.seed, request.generated()),
          .minP = options.minP,
          .repetitionPenalty = options.repetitionPenalty > 0 ? options.repetitionPenalty : 1,
          .presencePenalty = options.presencePenalty,
          .frequencyPenalty = options.frequencyPenalty};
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
  int64_t limit = options.maxNewTokens ? std::min<int64_t>(options.maxNewTokens, room) : room;
  return std::make_shared<Request>(std::move(options), static_cast<int32_t>(limit));
}

int32_t Scheduler::Pool::take() {
  if (returned.empty())
    return static_cast<int32_t>(++touched);
  int32_t page = returned.back();
  returned.pop_back();
  return page;
}

Scheduler::Scheduler(SchedulerLimits given)
    : limits(std::move(given)), builder(limits.step),
      pools{{{limits.pages[kFullPool]}, {limits.pages[kWindowPool]}, {limits.pages[kSlotPool]}}},
      steps(limits.depth) {
  for (std::vector<Part> &parts : steps)
    parts.reserve(limits.step.requests);
}

void Scheduler::add(std::shared_ptr<Request> request) {
  openTokens += loadOf(*request);
  request->reportCancellationTo(cancellations);
  const Request *key = request.get();
  entries[key] = waiting.insert(waiting.end(), {std::move(request)});
}

void Scheduler::dropCancelled() {
  for (const Request *key : cancellations->take()) {
    auto found = entries.find(key);
    // A later request may have the address of one that has ended.
    if (found == entries.end() || !found->second->request->cancelled)
      continue;
    auto entry = found->second;
    retire(*entry, Finish::Cancelled);
    if (entry->isWaiting)
      waiting.erase(entry);
  }
  dropRetired();
}

/// What a request of so many tokens holds between steps.
PerPool Scheduler::pagesFor(int64_t tokens) const {
  int64_t pages = ceilDiv(tokens, limits.step.pageTokens);
  return {pages, std::min(pages, limits.windowPages())};
}

void Scheduler::admit() {
  // Each running request that will grow keeps a page, or a new one would soon be thrown out again.
  PerPool kept{};
  auto keepFor = [&](const Entry &entry) {
    PerPool most = entry.request ? pagesFor(mostFed(*entry.request)) : PerPool();
    for (size_t pool : {kFullPool, kWindowPool})
      kept[pool] += std::ssize(entry.pages[pool]) < most[pool];
  };
  std::ranges::for_each(running, keepFor);
  Pool &slots = pools[kSlotPool];
  while (!waiting.empty() && std::ssize(running) < limits.step.requests &&
         (slots.size == 0 || slots.free() > 0)) {
    Entry &entry = waiting.front();
    PerPool needed = pagesFor(entry.unfed());
    for (size_t pool : {kFullPool, kWindowPool})
      if (needed[pool] + kept[pool] > pools[pool].free())
        return;
    for (size_t pool : {kFullPool, kWindowPool}) {
      entry.pages[pool].reserve(needed[pool] ? pagesFor(mostFed(*entry.request))[kFullPool] : 0);
      while (std::ssize(entry.pages[pool]) < needed[pool])
        entry.pages[pool].push_back(pools[pool].take());
    }
    entry.stateSlot = slots.size > 0 ? slots.take() : kScratchPage;
    keepFor(entry);
    entry.isWaiting = false;
    running.splice(running.end(), waiting, waiting.begin());
  }
}

/// Takes pages for the positions before `end`, and returns how far they reach.
int32_t Scheduler::extend(Entry &entry, int32_t end) {
  int64_t needed = ceilDiv(end, limits.step.pageTokens), held = needed;
  for (size_t pool = 0; pool <= (limits.window ? kWindowPool : kFullPool); ++pool) {
    while (std::ssize(entry.pages[pool]) < needed && pools[pool].free() > 0)
      entry.pages[pool].push_back(pools[pool].take());
    held = std::min(held, std::ssize(entry.pages[pool]));
  }
  return static_cast<int32_t>(std::min<int64_t>(end, held * limits.step.pageTokens));
}

/// Gives each request, from the oldest on, a page for its next token. Every stage runs the steps in
/// order, so a page can be used again while earlier steps are still under way.
void Scheduler::makeRoom() {
  for (Entry &entry : running)
    while (entry.request && limits.window > 0 &&
           (entry.passed + 1) * limits.step.pageTokens <= entry.fed + 1 - limits.window)
      pools[kWindowPool].returned.push_back(
          std::exchange(entry.pages[kWindowPool][entry.passed++], kScratchPage));
  // Those from `after` on have steps under way, and so cannot give up their pages.
  auto after = running.end();
  bool hasVictims = true;
  for (auto entry = running.begin(); entry != running.end(); ++entry) {
    hasVictims &= entry != after;
    while (entry->unfed() > 0 && extend(*entry, entry->fed + 1) == entry->fed && hasVictims &&
           std::prev(after) != entry) {
      if (std::prev(after)->stepsUnderWay == 0)
        preempt(std::prev(after));
      else
        --after;
    }
  }
}

bool Scheduler::plan(StepWords &words) {
  dropCancelled();
  makeRoom();
  admit();

  // With several stages, the work is spread over enough steps to keep each of them busy.
  int64_t decodes = 0, promptTokens = 0, rows = limits.step.rows;
  for (const Entry &entry : running) {
    decodes += entry.unfed() <= 1;
    promptTokens += entry.unfed() > 1 ? entry.unfed() : 0;
  }
  int64_t chunk = std::max({promptTokens / 8 / limits.depth, rows / 8, int64_t{64}});
  std::vector<Part> &parts = steps[planned % steps.size()];
  parts.clear();
  builder.clear();
  const StepCounts &counts = builder.counts();
  // Decodes go first, so that a long prompt stalls nobody.
  for (auto entry = running.begin(); entry != running.end(); ++entry)
    if (entry->unfed() == 1 && counts.rows < ceilDiv(decodes, limits.depth))
      addToStep(entry, 1, parts);
  rows = limits.depth > 1 ? std::min(rows, counts.rows + chunk) : rows;
  for (auto entry = running.begin(); entry != running.end(); ++entry)
    if (entry->unfed() > 1)
      addToStep(entry, shareOf(entry, static_cast<int32_t>(rows) - counts.rows), parts);

  auto padded = std::ranges::lower_bound(limits.batchSizes, counts.rows);
  if (counts.rows > 0 && counts.chunks == 0 && counts.outputs == counts.rows &&
      padded != limits.batchSizes.end())
    builder.pad(*padded);
  builder.write(words);
  planned += counts.rows > 0;
  return counts.rows > 0;
}

/// A prompt that would fill the step leaves up to half of it to shorter ones that came later.
int32_t Scheduler::shareOf(Entries::iterator entry, int32_t room) {
  int64_t wanted = 0;
  if (entry->unfed() > room)
    for (auto later = std::next(entry); later != running.end() && wanted < room / 2; ++later)
      wanted += later->unfed() > 1 && later->unfed() < entry->unfed() ? later->unfed() : 0;
  return room - static_cast<int32_t>(std::min<int64_t>(wanted, room / 2));
}

void Scheduler::addToStep(Entries::iterator entry, int32_t room, std::vector<Part> &parts) {
  const RequestOptions &options = entry->request->options;
  int32_t fed = entry->fed, unfed = entry->unfed();
  int32_t rows = extend(*entry, fed + std::min(unfed, room)) - fed;
  std::span<const Adjustment> adjustments;
  if (rows == unfed)
    adjustments = entry->adjustments.update(options, entry->request->tokens());
  // Those of the oldest request always fit, and the others wait for a later step.
  if (rows == 0 || std::ssize(adjustments) > builder.adjustmentsLeft())
    return;
  int32_t end =
      rows + builder.add(entry->request->tokens().subspan(fed, rows), fed, entry->pages[kFullPool],
                         unfed - rows, entry->pages[kWindowPool], entry->stateSlot);
  int32_t outputs =
      options.keepLogits ? std::clamp(fed + rows - entry->fedBefore, 0, rows) : rows == unfed;
  parts.push_back({entry, builder.counts().outputs, outputs, rows == unfed});
  for (int32_t row = end - outputs; row < end; ++row) {
    if (row == end - 1 && rows == unfed)
      builder.addOutput(row, samplingOf(*entry->request), adjustments);
    else
      builder.addOutput(row, Sampling());
  }
  if (options.keepLogits)
    builder.keepLogits();
  entry->fed += rows;
  ++entry->stepsUnderWay;
}

void Scheduler::complete(std::span<const int32_t> sampled, std::span<const std::byte> logits) {
  for (const auto &[entry, firstOutput, outputs, isLast] : steps[completed++ % steps.size()]) {
    --entry->stepsUnderWay;
    if (!entry->request)
      continue;
    if (entry->request->options.keepLogits) {
      std::vector<float> &kept = entry->request->logits;
      size_t width = limits.vocabSize, count = outputs * width;
      kept.resize(kept.size() + count);
      std::ranges::copy(logits.subspan(firstOutput * width * sizeof(float), count * sizeof(float)),
                        std::as_writable_bytes(std::span(kept).last(count)).begin());
    }
    if (isLast)
      advance(entry, sampled[firstOutput + outputs - 1]);
  }
  dropRetired();
}

void Scheduler::advance(Entries::iterator entry, int32_t token) {
  Request &request = *entry->request;
  if (token == kNotFinite) {
    retire(*entry, Finish::Failed,
           Error(ErrorCode::NotFinite,
                 cat("the logits at position ", entry->fed - 1, " hold NaN or infinity; a weight ",
                     "may be damaged, or in f16 a value may have overflowed")));
    return;
  }
  request.append(token);
  if (std::ranges::count(request.options.stopTokens, token) > 0)
    retire(*entry, Finish::Stop);
  else if (!request.options.ignoreEos && std::ranges::count(limits.eosTokens, token) > 0)
    retire(*entry, Finish::Eos);
  else if (request.generated() == request.limit)
    retire(*entry,
           request.limit == request.options.maxNewTokens ? Finish::Length : Finish::Context);
  else if (std::ranges::count(limits.restartLengths, entry->fed) > 0)
    preempt(entry);
}

void Scheduler::releasePages(Entry &entry) {
  for (size_t pool : {kFullPool, kWindowPool}) {
    std::remove_copy(entry.pages[pool].rbegin(), entry.pages[pool].rend(),
                     std::back_inserter(pools[pool].returned), kScratchPage);
    entry.pages[pool].clear();
  }
  if (entry.stateSlot != kScratchPage)
    pools[kSlotPool].returned.push_back(std::exchange(entry.stateSlot, kScratchPage));
  entry.passed = 0;
}

void Scheduler::preempt(Entries::iterator entry) {
  releasePages(*entry);
  entry->fedBefore = std::max(entry->fedBefore, std::exchange(entry->fed, 0));
  entry->isWaiting = true;
  waiting.splice(waiting.begin(), running, entry);
}

void Scheduler::retire(Entry &entry, Finish reason, std::optional<Error> error) {
  releasePages(entry);
  entries.erase(entry.request.get());
  openTokens -= loadOf(*entry.request);
  std::exchange(entry.request, nullptr)->finish(reason, std::move(error));
}

void Scheduler::dropRetired() {
  std::erase_if(running,
                [](const Entry &entry) { return !entry.request && entry.stepsUnderWay == 0; });
}

void Scheduler::finishAll(const std::optional<Error> &error) {
  for (Entries *list : {&running, &waiting})
    for (Entry &entry : *list)
      if (entry.request)
        retire(entry, error ? Finish::Failed : Finish::Cancelled, error);
}

} // namespace kerf::runtime
