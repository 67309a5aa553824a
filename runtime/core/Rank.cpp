#include "core/Rank.h"

#include "format/Numbers.h"
#include "format/Program_generated.h"

#include <algorithm>
#include <numeric>

namespace kerf::runtime {
namespace {

constexpr int32_t kDefaultBatch = 64;

/// Powers of two up to 8, then steps of at most a half, so that padding wastes little.
std::vector<int32_t> batchSizesUpTo(int32_t most) {
  std::vector<int32_t> sizes;
  for (int32_t size = 1; size < most; size *= 2) {
    sizes.push_back(size);
    if (size >= 16 && size * 3 / 2 < most)
      sizes.push_back(size * 3 / 2);
  }
  sizes.push_back(most);
  return sizes;
}

SchedulerLimits chooseLimits(const Manifest &manifest, const EngineOptions &options) {
  if (options.maxContext > manifest.contextLength)
    fail(ErrorCode::InvalidArgument, "a context of ", options.maxContext,
         " tokens is past the model's context length of ", manifest.contextLength);
  if (options.stepTokens > kMaxStepTokens)
    fail(ErrorCode::InvalidArgument, "a step can have at most ", kMaxStepTokens, " tokens, not ",
         options.stepTokens);
  bool onCuda = manifest.target == Target::Cuda;
  // Traces can be compared only if their steps are alike, whatever the target.
  bool tuned = onCuda && !options.trace;
  int32_t batch = options.maxBatch ? options.maxBatch : kDefaultBatch;
  int32_t rows = options.stepTokens ? options.stepTokens
                                    : std::clamp(batch, tuned ? 2048 : 512, kMaxStepTokens);
  batch = std::min(batch, rows);
  auto context = options.maxContext ? options.maxContext : manifest.contextLength;
  return {.step = {rows, options.keepLogits ? rows : batch, batch, ceilDiv(context, kPageTokens)},
          .maxContext = static_cast<int32_t>(context),
          .vocabSize = static_cast<int32_t>(manifest.vocabSize),
          .eosTokens = manifest.eosTokens,
          .keepLogits = options.keepLogits,
          .batchSizes = tuned ? batchSizesUpTo(batch) : std::vector<int32_t>(),
          .restartLengths = manifest.restartLengths};
}

/// The pages that this rank can hold, up to what full batches need.
int64_t affordablePages(const EngineOptions &options, const SchedulerLimits &limits, Target target,
                        MemoryInfo memory, int64_t pageBytes) {
  int64_t wanted =
      std::min<int64_t>(limits.step.requests * limits.step.requestPages, INT32_MAX - 1);
  if (pageBytes == 0)
    return wanted;
  // A GPU keeps a tenth for graphs and libraries; a host keeps half for everything else on it.
  int64_t share = memory.free / memory.sharers;
  int64_t spare = target == Target::Cuda ? share / 10 * 9 : share / 2;
  int64_t budget = options.kvMemory ? options.kvMemory : spare - pageBytes;
  int64_t pages = std::min(wanted, budget / pageBytes);
  int64_t least = options.maxContext ? limits.step.requestPages : 1;
  if (pages < least)
    fail(ErrorCode::OutOfMemory, "a KV cache for ", least * kPageTokens, " tokens needs ",
         formatBytes(least * pageBytes), " of memory, and there is room for ",
         formatBytes(std::max<int64_t>(budget, 0)), "; raise --kv-memory or lower --max-context");
  if (pages * pageBytes > share)
    fail(ErrorCode::OutOfMemory, "a KV cache of ", formatBytes(pages * pageBytes),
         " does not fit the ", formatBytes(share), " of memory that is free; lower --kv-memory");
  return pages;
}

} // namespace

Rank::Rank(const Model &model, const EngineOptions &options, Team &team, int threads) {
  const Manifest &manifest = model.bundle.manifest();
  bool traced = options.trace.has_value();
  const fb::Program *program = nullptr;
  int64_t bytes = 0;
  together(team, [&] {
    limits = chooseLimits(manifest, options);
    stored = model.bundle.readProgram(team.rank);
    program = fb::GetProgram(stored.data());
    bytes = memoryNeeded(*program, limits.step, traced);
    if (traced && team.rank == 0)
      checkTrace(*options.trace, manifest, *program);
    for (const fb::Parameter *parameter : *program->parameters())
      model.weights->check(*parameter);
  });
  device = startDevice(manifest.target, options, team, threads, bytes);
  together(team, [&] {
    executor = std::make_unique<Executor>(
        bindProgram(*program, limits.step, team, *model.weights, *device, traced), limits.step,
        team, *device);
    if (executor->vocabSize() != manifest.vocabSize)
      fail(ErrorCode::InvalidFile, "the bundle is damaged: its logits do not match vocab_size");
  });
  if (team.size > 1 || executor->communicates())
    together(team, [&] { executor->connect(device->connect()); });

  int64_t pages = 0;
  together(team, [&] {
    pages =
        affordablePages(options, limits, manifest.target, device->memory(), executor->pageBytes());
  });
  pages = std::ranges::min(exchangeNumbers(team, pages));
  limits.pages = static_cast<int32_t>(pages);
  limits.maxContext =
      static_cast<int32_t>(std::min<int64_t>(limits.maxContext, pages * kPageTokens));
  together(team, [&] { executor->allocateCache(pages + 1); });
  together(team, [&] {
    executor->record(limits.batchSizes);
    device->download(nullptr, nullptr, 0);
  });
  if (!traced) {
    std::string().swap(stored);
    return;
  }
  tracer = std::make_unique<Tracer>(*options.trace, model, team, *device);
  executor->trace(*tracer);
}

} // namespace kerf::runtime
