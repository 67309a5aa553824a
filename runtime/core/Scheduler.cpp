#include "core/Scheduler.h"

#include "core/Random.h"
#include "format/Numbers.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace kerf::runtime {
namespace {

template <typename... Parts>
void require(bool holds, const Parts &...why) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, why...);
}

/// The last generated token is never fed, so it needs no place in the cache.
int64_t pagesFor(const Request &request) {
  return ceilDiv(std::ssize(request.options.prompt) + request.limit - 1, kPageTokens);
}

} // namespace

std::shared_ptr<Request> makeRequest(RequestOptions options, const SchedulerLimits &limits) {
  int64_t length = std::ssize(options.prompt), room = limits.maxContext - length + 1;
  require(length > 0, "the prompt is empty; it needs at least one token");
  require(room > 0, "the prompt has ", length, " tokens, which is past the context length of ",
          limits.maxContext);
  for (const int32_t &token : options.prompt)
    require(token >= 0 && token < limits.vocabSize, "token ", token, " at position ",
            &token - options.prompt.data(), " is outside the vocabulary, whose ids are 0 to ",
            limits.vocabSize - 1);
  require(options.maxNewTokens >= 0, "the number of tokens to generate is negative");
  require(!options.ignoreEos || options.maxNewTokens <= room, "a prompt of ", length,
          " tokens and ", options.maxNewTokens, " new ones are past the context length of ",
          limits.maxContext, "; at most ", room, " can be generated");
  require(std::isfinite(options.temperature) && options.temperature >= 0,
          "the temperature must be 0 (greedy) or more, not ", options.temperature);
  require(options.topK >= 0, "top-k must be 0 (off) or more, not ", options.topK);
  require(options.topP >= 0 && options.topP <= 1, "top-p must be above 0 and at most 1, not ",
          options.topP);
  require(!options.keepLogits || limits.keepLogits,
          "a request can keep its logits only in an engine that was created with keep_logits");
  int64_t limit = options.maxNewTokens ? std::min<int64_t>(options.maxNewTokens, room) : room;
  return std::make_shared<Request>(std::move(options), static_cast<int32_t>(limit));
}

Scheduler::Scheduler(SchedulerLimits given)
    : limits(std::move(given)), builder(limits.step), freePages(limits.pages) {
  std::iota(freePages.rbegin(), freePages.rend(), 0);
  running.reserve(limits.step.requests);
}

void Scheduler::admit() {
  std::erase_if(waiting, [](const std::shared_ptr<Request> &request) {
    bool cancelled = request->cancelled;
    if (cancelled)
      request->finish(Finish::Cancelled);
    return cancelled;
  });
  while (!waiting.empty() && std::ssize(running) < limits.step.requests &&
         pagesFor(*waiting.front()) <= std::ssize(freePages)) {
    int64_t pages = pagesFor(*waiting.front());
    running.push_back({waiting.front(), {freePages.rbegin(), freePages.rbegin() + pages}});
    freePages.resize(freePages.size() - pages);
    waiting.pop_front();
  }
}

bool Scheduler::plan(StepWords &words) {
  for (Running &entry : running)
    if (entry.request->cancelled)
      retire(entry, Finish::Cancelled);
  dropRetired();
  admit();

  // Decodes go first, so that a long prompt stalls nobody.
  builder.clear();
  for (bool decodes : {true, false})
    for (Running &entry : running)
      if ((entry.unfed() == 1) == decodes)
        addToStep(entry);
  const StepCounts &counts = builder.counts();
  auto padded = std::ranges::lower_bound(limits.batchSizes, counts.rows);
  if (counts.rows > 0 && counts.chunks == 0 && counts.outputs == counts.rows &&
      padded != limits.batchSizes.end())
    builder.pad(*padded, limits.pages);
  builder.write(words);
  return counts.rows > 0;
}

void Scheduler::addToStep(Running &entry) {
  const RequestOptions &options = entry.request->options;
  auto room = static_cast<int32_t>(limits.step.rows) - builder.counts().rows;
  entry.rows = std::min(entry.unfed(), room);
  if (entry.rows == 0)
    return;
  int32_t end = entry.rows + builder.add(entry.request->tokens().subspan(entry.fed, entry.rows),
                                         entry.fed, entry.pages, entry.unfed() - entry.rows);
  entry.firstOutput = builder.counts().outputs;
  entry.outputs = options.keepLogits
                      ? std::clamp(entry.fed + entry.rows - entry.fedBefore, 0, entry.rows)
                      : entry.rows == entry.unfed();
  Sampling sampling{options.temperature, options.topK, options.topP > 0 ? options.topP : 1,
                    uniformAt(options.seed, entry.request->generated())};
  for (int32_t row = end - entry.outputs; row < end; ++row)
    builder.addOutput(row, row == end - 1 ? sampling : Sampling());
}

void Scheduler::complete(std::span<const int32_t> sampled, const LogitReader &readLogits) {
  for (Running &entry : running) {
    if (entry.rows == 0)
      continue;
    if (entry.request->options.keepLogits)
      readLogits(entry.firstOutput, entry.outputs, entry.request->logits);
    entry.fed += entry.rows;
    if (entry.unfed() == 0)
      advance(entry, sampled);
  }
  dropRetired();
}

void Scheduler::advance(Running &entry, std::span<const int32_t> sampled) {
  Request &request = *entry.request;
  int32_t token = sampled[entry.firstOutput + entry.outputs - 1];
  if (token == kNotFinite) {
    retire(entry, Finish::Failed,
           Error(ErrorCode::NotFinite,
                 cat("the logits at position ", entry.fed - 1, " hold NaN or infinity; a weight ",
                     "may be damaged, or in f16 a value may have overflowed")));
    return;
  }
  request.append(token);
  if (!request.options.ignoreEos && std::ranges::count(limits.eosTokens, token) > 0)
    retire(entry, Finish::Eos);
  else if (request.generated() == request.limit)
    retire(entry, request.limit == request.options.maxNewTokens ? Finish::Length : Finish::Context);
  else if (std::ranges::count(limits.restartLengths, entry.fed) > 0)
    entry.fedBefore = std::exchange(entry.fed, 0);
}

void Scheduler::retire(Running &entry, Finish reason, std::optional<Error> error) {
  freePages.insert(freePages.end(), entry.pages.rbegin(), entry.pages.rend());
  entry.request->finish(reason, std::move(error));
  entry.request = nullptr;
}

void Scheduler::dropRetired() {
  std::erase_if(running, [](const Running &entry) { return !entry.request; });
}

void Scheduler::finishAll(const std::optional<Error> &error) {
  Finish reason = error ? Finish::Failed : Finish::Cancelled;
  dropRetired();
  for (Running &entry : running)
    retire(entry, reason, error);
  for (const std::shared_ptr<Request> &request : waiting)
    request->finish(reason, error);
  running.clear();
  waiting.clear();
}

} // namespace kerf::runtime
