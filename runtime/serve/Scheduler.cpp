#include "serve/Scheduler.h"

#include "support/Random.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kerf::runtime {
namespace {

constexpr size_t kLogprobWords = sizeof(Logprobs) / sizeof(int32_t); // NOLINT(bugprone-sizeof-*)

/// The last generated token is never fed, so it needs no place in the cache.
int64_t mostFed(const Request &request) {
  return std::ssize(request.options.prompt) + request.limit - 1;
}

/// Whether the token that follows `position` gets log-probabilities.
bool isScored(const RequestOptions &options, int64_t position) {
  return options.logprobs &&
         position + 1 >= (options.scoreFrom ? options.scoreFrom : std::ssize(options.prompt));
}

/// For the output at `position`. If the next token is known, it is only scored.
Sampling samplingOf(const Request &request, int64_t position) {
  const RequestOptions &options = request.options;
  int32_t likeliest = isScored(options, position) ? options.topLogprobs : -1;
  if (position + 1 < std::ssize(request.tokens()))
    return {.likeliest = likeliest, .target = request.tokens()[position + 1]};
  int64_t draw = options.firstDraw + position + 1 - std::ssize(options.prompt);
  return {.temperature = options.temperature,
          .topK = options.topK,
          .topP = options.topP > 0 ? options.topP : 1,
          .uniform = uniformAt(options.seed, draw),
          .minP = options.minP,
          .repetitionPenalty = options.repetitionPenalty > 0 ? options.repetitionPenalty : 1,
          .presencePenalty = options.presencePenalty,
          .frequencyPenalty = options.frequencyPenalty,
          .likeliest = likeliest};
}

} // namespace

std::span<const int32_t> Scheduler::Entry::skippable() const {
  return request->tokens().first(std::min<size_t>(request->tokens().size() - 1, reportsFrom));
}

Scheduler::Scheduler(SchedulerLimits given, DraftModel *draftModel)
    : limits(std::move(given)), draftModel(draftModel), builder(limits.step), cache(limits),
      steps(limits.depth) {
  for (Step &step : steps)
    step.parts.reserve(limits.step.requests);
}

void Scheduler::add(std::shared_ptr<Request> request) {
  openTokens += loadOf(*request);
  request->reportCancellationTo(cancellations);
  const RequestOptions &options = request->options;
  Entry &entry = waiting.emplace_back(std::move(request));
  if (options.keepLogits || options.scoreFrom)
    entry.reportsFrom = options.keepLogits ? 0 : options.scoreFrom - 1;
  entries[entry.request.get()] = std::prev(waiting.end());
}

/// Past a restart length, the same tokens have other keys.
std::string Scheduler::scopeOf(const Request &request) const {
  auto isPassed = [&](int32_t length) { return length < std::ssize(request.tokens()); };
  return cat(std::ranges::count_if(limits.restartLengths, isPassed), " ",
             request.options.cacheSalt);
}

int64_t Scheduler::cachedTokensOf(const Request &request) {
  return cache.match(scopeOf(request), request.tokens()).usable * limits.step.pageTokens;
}

bool Scheduler::expectsMask() const {
  return std::ranges::any_of(running, [&](const Entry &entry) {
    return entry.request && entry.advancedAt == completed && entry.request->lacksMask() &&
           !entry.request->cancelled;
  });
}

void Scheduler::addTo(Statistics &sums) const {
  sums.waitingRequests += std::ssize(waiting);
  sums.runningRequests += std::ssize(entries) - std::ssize(waiting);
  sums.heldTokens += cache.pool(kFullPool).heldPages() * limits.step.pageTokens;
  sums.keptTokens += cache.pool(kFullPool).idlePages() * limits.step.pageTokens;
  for (auto total : {&Statistics::steps, &Statistics::promptTokens, &Statistics::cachedPromptTokens,
                     &Statistics::generatedTokens, &Statistics::preemptions,
                     &Statistics::draftTokens, &Statistics::acceptedDraftTokens})
    sums.*total += totals.*total;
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

/// Whether a running request is about to compute more of this one's beginning than the cache has.
bool Scheduler::waitsForAnother(const Entry &entry, int64_t cachedPages) {
  std::span<const int32_t> tokens = entry.skippable();
  for (Entry &other : running) {
    if (other.unfed() <= 1 || other.holding.scope != entry.holding.scope)
      continue;
    int64_t alike =
        std::ranges::mismatch(tokens, other.request->options.prompt).in1 - tokens.begin();
    auto common = static_cast<int32_t>(alike - alike % limits.step.pageTokens);
    if (common <= std::max<int64_t>(other.fed, cachedPages * limits.step.pageTokens) ||
        common >= std::ssize(other.request->tokens()))
      continue;
    if (other.snapshots[0] <= other.fed && other.snapshots[1] != common)
      other.snapshots[0] = common;
    if (!limits.hasSlots() || std::ranges::count(other.snapshots, common) > 0)
      return true;
  }
  return false;
}

void Scheduler::admit() {
  // Each running request that will grow keeps a page, or a new one would soon be thrown out again.
  PerPool spare{};
  auto keepFor = [&](const Entry &entry) {
    PerPool most = entry.request ? cache.pagesFor(mostFed(*entry.request)) : PerPool();
    for (size_t pool : {kFullPool, kWindowPool})
      spare[pool] += std::ssize(entry.holding.pages[pool]) < most[pool];
  };
  std::ranges::for_each(running, keepFor);
  int64_t passedOver = 0;
  for (auto next = waiting.begin();
       next != waiting.end() && std::ssize(running) + passedOver < limits.step.requests;) {
    Entry &entry = *next;
    Request &request = *entry.request;
    entry.holding.scope = scopeOf(request);
    auto [known, usable] = cache.match(entry.holding.scope, entry.skippable());
    if (limits.sharesPrefixes && waitsForAnother(entry, usable)) {
      ++passedOver;
      ++next;
      continue;
    }
    if (!cache.open(entry.holding, usable, entry.unfed(), mostFed(request), spare))
      return;
    int32_t page = limits.step.pageTokens;
    auto prompt = static_cast<int32_t>(request.options.prompt.size());
    entry.fed = static_cast<int32_t>(usable) * page;
    entry.snapshots = {static_cast<int32_t>(known) * page, (prompt - 1) / page * page};
    if (!std::exchange(entry.hasStarted, true)) {
      request.setCachedTokens(entry.fed);
      totals.promptTokens += prompt;
      totals.cachedPromptTokens += entry.fed;
    }
    keepFor(entry);
    entry.isWaiting = false;
    running.splice(running.end(), waiting, next++);
  }
}

/// Gives each request, from the oldest on, a page for its next token.
void Scheduler::makeRoom() {
  for (Entry &entry : running)
    if (entry.request)
      cache.passWindow(entry.holding, entry.fed);
  // Those from `after` on have steps under way, and so cannot give up their pages.
  auto after = running.end();
  bool hasVictims = true;
  for (auto entry = running.begin(); entry != running.end(); ++entry) {
    hasVictims &= entry != after;
    while (entry->unfed() > 0 && cache.extend(entry->holding, entry->fed + 1) == entry->fed &&
           hasVictims && std::prev(after) != entry) {
      if (std::prev(after)->stepsUnderWay == 0) {
        ++totals.preemptions;
        preempt(std::prev(after));
      } else {
        --after;
      }
    }
  }
}

/// A wrong draft must leave no trace, and each position must be sampled as it would be alone.
int32_t Scheduler::mostDrafts(const Entry &entry) const {
  const Request &request = *entry.request;
  if (limits.hasSlots() || request.options.keepLogits || request.options.constrained ||
      Adjustments::areNeeded(request.options))
    return 0;
  int32_t most = request.limit - request.generated() - 1;
  for (int32_t length : limits.restartLengths)
    most = length > entry.fed ? std::min(most, length - entry.fed - 1) : most;
  return most;
}

void Scheduler::draft(int64_t decodes, bool hasPrompts) {
  int64_t rows = std::min({int64_t{limits.speculativeRows}, limits.step.rows, limits.step.outputs});
  auto each = static_cast<int32_t>(hasPrompts || decodes == 0 ? 0 : rows / decodes - 1);
  for (Entry &entry : running) {
    if (entry.unfed() == 0)
      continue;
    if (int32_t most = entry.decodes() ? std::min(each, mostDrafts(entry)) : 0; most <= 0)
      entry.drafts.set({});
    else if (draftModel)
      draftModel->ask(*entry.request, entry.drafts.wish(most), entry.drafts);
    else
      entry.drafts.lookUp(entry.request->tokens(), most);
  }
  if (draftModel)
    draftModel->answer();
}

bool Scheduler::plan(StepWords &words) {
  dropCancelled();
  makeRoom();
  admit();

  int64_t decodes = 0, promptTokens = 0, rows = limits.step.rows;
  for (const Entry &entry : running) {
    decodes += entry.unfed() == 0 || entry.decodes();
    promptTokens += entry.unfed() > 1 ? entry.unfed() : 0;
  }
  // With several stages, the work is spread over enough steps to keep each of them busy.
  int64_t mostDecodes = ceilDiv(decodes, limits.depth);
  int64_t chunk =
      limits.depth > 1 ? std::max({promptTokens / 8 / limits.depth, rows / 8, int64_t{64}}) : rows;
  if (limits.speculativeRows > 0)
    draft(mostDecodes, promptTokens > 0);
  Step &step = steps[planned % steps.size()];
  step.parts.clear();
  builder.clear();
  const StepCounts &counts = builder.counts();
  // Decodes go first, so that a long prompt stalls nobody. Those with drafts are chunks.
  for (bool hasDrafts : {false, true})
    for (auto entry = running.begin(); entry != running.end(); ++entry)
      if (entry->decodes() && entry->drafts.tokens().empty() != hasDrafts &&
          std::ssize(step.parts) < mostDecodes)
        addToStep(entry, 1, step);
  step.decodes = static_cast<int32_t>(step.parts.size());
  int32_t decodeRows = counts.rows;
  if (limits.timesChunks)
    chunk = std::min(chunk, pacer.promptRows(mostDecodes));
  rows = std::min(rows, decodeRows + chunk);
  for (auto entry = running.begin(); entry != running.end(); ++entry)
    if (entry->unfed() > 1)
      addToStep(entry, shareOf(entry, static_cast<int32_t>(rows) - counts.rows), step);
  step.promptRows = counts.rows - decodeRows;

  auto padded = std::ranges::lower_bound(limits.batchSizes, counts.rows);
  if (counts.rows > 0 && counts.chunks == 0 && counts.outputs == counts.rows &&
      padded != limits.batchSizes.end())
    builder.pad(*padded);
  if (counts.rows > 0) {
    builder.addCopies(cache.copies);
    cache.copies.clear();
    step.counts = counts;
    sharePrompts(step);
    ++planned;
  }
  builder.write(words);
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

void Scheduler::addToStep(Entries::iterator entry, int32_t room, Step &step) {
  Request &request = *entry->request;
  int32_t fed = entry->fed, size = fed + entry->unfed();
  int32_t firstOutput = std::min(std::max(entry->reportsFrom, fed), size - 1);
  bool lacksMask = request.lacksMask();
  auto end = static_cast<int32_t>(
      std::min<int64_t>({size - lacksMask, fed + room,
                         firstOutput + limits.step.outputs - builder.counts().outputs}));
  for (int32_t snapshot : entry->snapshots)
    if (limits.hasSlots() && limits.sharesPrefixes && snapshot > fed)
      end = std::min(end, snapshot);
  end = cache.extend(entry->holding, end);
  std::span<const Adjustment> adjustments;
  std::span<const uint32_t> mask;
  if (end == size) {
    adjustments = entry->adjustments.update(request.options, request.tokens());
    mask = request.mask();
  }
  // Those of the oldest request always fit, and the others wait for a later step.
  if (end == fed || std::ssize(adjustments) + StepLimits::costOfMask(std::ssize(mask)) >
                        builder.adjustmentsLeft())
    return;

  std::span<const int32_t> tokens = request.tokens().subspan(fed, end - fed);
  std::array<int32_t, 1 + Drafts::kMost> guessed{tokens.back()};
  auto drafts = static_cast<int32_t>(entry->drafts.tokens().size());
  if (drafts > 0) {
    entry->drafts.truncate(drafts = cache.extend(entry->holding, end + drafts) - end);
    std::ranges::copy(entry->drafts.tokens(), guessed.begin() + 1);
    tokens = std::span(guessed).first(1 + drafts);
    totals.draftTokens += drafts;
  }
  const Holding &holding = entry->holding;
  int32_t firstRow = builder.add(tokens, fed, holding.pages[kFullPool], size - end,
                                 holding.pages[kWindowPool], holding.stateSlot);
  step.parts.push_back(
      {entry, builder.counts().outputs, std::max(end + drafts - firstOutput, 0), firstOutput});
  for (int32_t position = firstOutput; position < end + drafts; ++position) {
    if (position == size - 1)
      builder.addOutput(firstRow + position - fed, samplingOf(request, position), adjustments,
                        mask);
    else
      builder.addOutput(firstRow + position - fed, samplingOf(request, position));
  }
  if (request.options.keepLogits)
    builder.keepLogits();
  entry->reportsFrom = end == size ? INT32_MAX : std::max(entry->reportsFrom, end);
  entry->fed = end;
  ++entry->stepsUnderWay;
}

/// Generated tokens are shared only at the end, so that a decode step allocates nothing.
void Scheduler::sharePrompts(const Step &step) {
  for (const Part &part : step.parts) {
    Entry &entry = *part.entry;
    if (entry.fed > std::ssize(entry.request->options.prompt))
      continue;
    cache.share(entry.holding, entry.request->tokens().first(entry.fed));
    if (limits.hasSlots() && std::ranges::count(entry.snapshots, entry.fed) > 0)
      cache.snapshot(entry.holding);
  }
}

void Scheduler::complete(std::span<const int32_t> results, double seconds) {
  const Step &step = steps[completed++ % steps.size()];
  ++totals.steps;
  pacer.observe(step.decodes, step.promptRows, seconds);
  for (const Part &part : step.parts) {
    --part.entry->stepsUnderWay;
    completePart(part, step.counts, results);
  }
  dropRetired();
}

void Scheduler::completePart(const Part &part, const StepCounts &counts,
                             std::span<const int32_t> results) {
  Entry &entry = *part.entry;
  std::span scores =
      results.subspan(counts.outputs, counts.scores ? counts.outputs * kLogprobWords : 0);
  std::span logits = results.subspan(counts.outputs + scores.size());
  for (int32_t index = 0; entry.request && index < part.outputs; ++index) {
    Request &request = *entry.request;
    size_t output = part.firstOutput + index, width = limits.vocabSize;
    int32_t position = part.position + index, token = results[output];
    bool isNew = position + 1 == std::ssize(request.tokens());
    if (request.options.keepLogits) {
      request.logits.resize(request.logits.size() + width);
      std::memcpy(&request.logits[request.logits.size() - width], &logits[output * width],
                  width * sizeof(float));
    }
    if (token == kNotFinite && (isNew || isScored(request.options, position))) {
      retire(entry, Finish::Failed,
             Error(ErrorCode::NotFinite,
                   cat("the logits at position ", position, " hold NaN or infinity; a weight may ",
                       "be damaged, or in f16 a value may have overflowed")));
      return;
    }
    if (isScored(request.options, position)) {
      Logprobs row;
      std::memcpy(static_cast<void *>(&row), &scores[output * kLogprobWords], sizeof(row));
      request.addLogprobs(row);
    }
    if (!isNew)
      continue;
    // A part with drafts has no other outputs.
    bool wasGuessed = entry.drafts.check(index, token);
    advance(part.entry, token);
    if (!wasGuessed || !entry.request)
      return;
    ++entry.fed;
    ++totals.acceptedDraftTokens;
  }
}

void Scheduler::advance(Entries::iterator entry, int32_t token) {
  Request &request = *entry->request;
  Finish reason = Finish::Running;
  if (std::ranges::count(request.options.stopTokens, token) > 0)
    reason = Finish::Stop;
  else if (!request.options.ignoreEos && std::ranges::count(limits.eosTokens, token) > 0)
    reason = Finish::Eos;
  else if (request.generated() + 1 == request.limit)
    reason = request.limit == request.options.maxNewTokens ? Finish::Length : Finish::Context;
  request.append(token, reason != Finish::Running);
  entry->advancedAt = completed;
  ++totals.generatedTokens;
  if (reason != Finish::Running)
    retire(*entry, reason);
  else if (std::ranges::count(limits.restartLengths, entry->fed) > 0)
    preempt(entry);
}

void Scheduler::releasePages(Entry &entry) {
  cache.share(entry.holding, entry.request->tokens().first(entry.fed));
  cache.close(entry.holding);
}

void Scheduler::preempt(Entries::iterator entry) {
  releasePages(*entry);
  entry->fed = 0;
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
