#include "serve/Rank.h"

#include "format/Unread.h"
#include "serve/CacheSize.h"
#include "support/Numbers.h"
#include "weights/PieceReader.h"

#include <algorithm>

namespace kerf::runtime {
namespace {

constexpr int32_t kDefaultBatch = 64;
/// A step has room for this many outputs even with a small batch, for drafts and scored prompts.
constexpr int32_t kLeastOutputs = 32;
/// Enough for a default batch in which each request has 8,192 different tokens.
constexpr int64_t kStepAdjustments = 1 << 19;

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
  int contextShards = manifest.mesh[MeshAxis::Cp];
  int32_t pageTokens = kPageTokens * contextShards;
  // What is compared from run to run should not depend on earlier requests, or on the clock.
  bool isObserved = options.trace || options.keepLogits;
  auto isOn = [&](Choice choice, bool isUsual) {
    return choice == Choice::Default ? isUsual && !isObserved : choice == Choice::On;
  };
  // On CUDA, a step with drafts is not a captured one, and has not been timed.
  bool speculates = !options.draftBundle.empty() || isOn(options.speculation, !onCuda);
  // Which rows a context shard has depends on their positions, so its steps cannot be captured in a
  // CUDA graph.
  return {.step = {rows, options.keepLogits ? rows : std::clamp(kLeastOutputs, batch, rows), batch,
                   ceilDiv(context, pageTokens), pageTokens,
                   std::clamp(kStepAdjustments, manifest.vocabSize, batch * manifest.vocabSize) +
                       StepLimits::costOfMask(ceilDiv(manifest.vocabSize, 32)),
                   manifest.mesh[MeshAxis::Dp]},
          .maxContext = static_cast<int32_t>(context),
          .vocabSize = static_cast<int32_t>(manifest.vocabSize),
          .eosTokens = manifest.eosTokens,
          .keepLogits = options.keepLogits,
          .batchSizes =
              tuned && contextShards == 1 ? batchSizesUpTo(batch) : std::vector<int32_t>(),
          .restartLengths = manifest.restartLengths,
          .depth = options.trace ? 1 : manifest.mesh[MeshAxis::Pp],
          .sharesPrefixes = isOn(options.prefixCache, true),
          .timesChunks = isOn(options.timedChunks, options.stepTokens == 0),
          .speculativeRows = speculates ? (onCuda ? 32 : 12) : 0};
}

/// Those of the second half of a prefill.
StepLimits halved(StepLimits limits) {
  limits.rows = std::max<int64_t>(limits.rows / 2, 1);
  limits.outputs = std::min(limits.outputs, limits.rows);
  return limits;
}

} // namespace

Rank::Rank(const LocalRanks &local, const EngineOptions &options, ProcessGroup &group, int threads)
    : mesh(local.model->bundle.manifest().mesh), timeoutSeconds(local.timeoutSeconds),
      group(group) {
  const Model &model = *local.model;
  const Manifest &manifest = model.bundle.manifest();
  bool traced = options.trace.has_value(), overlaps = manifest.overlaps && !traced;
  const fb::Program *program = nullptr;
  int64_t weightBytes = 0, arenas = 0;
  together(group, [&] {
    limits = chooseLimits(manifest, options);
    stored = model.bundle.readProgram(group.rank);
    program = fb::GetProgram(stored.data());
    requireIntact(!program->inputs(), "its program is that of a graph");
    weightBytes = Parameters::memoryNeeded(*program);
    arenas = Arenas(*program, limits.step, traced).bytes() +
             (overlaps ? Arenas(*program, halved(limits.step), traced).bytes() : 0);
    weights = model.weightsOf(group.rank);
    for (const fb::Parameter *parameter : *program->parameters())
      weights->check(*parameter);
  });
  if (model.weights)
    refuseUnreadTensors(*program);
  if (traced)
    checkTrace(*options.trace, group, *program);
  device = startDevice(manifest.target, options, group, threads, weightBytes, arenas);
  if (manifest.isReproducible) {
    std::vector<std::string> kinds = group.exchange(device->makeReproducible());
    if (auto other = std::ranges::adjacent_find(kinds, std::not_equal_to()); other != kinds.end())
      fail(ErrorCode::InvalidArgument, "the bundle is reproducible, and its ranks would round ",
           "differently: one has ", other[0], ", and another ", other[1]);
  }
  untilOneFails(group, [&] { load(*program, 1 + overlaps, traced); });
  runner->scoresWhole = manifest.isReproducible;
  device->tune();
  connect();
  allocateCache(options, manifest.target);
  // A kernel's first launch waits for the GPU, which must not happen while that waits for a peer.
  if (manifest.target == Target::Cuda && group.size > 1)
    untilOneFails(group, [&] { runner->warmUp(limits.maxContext); });
  capture();
  if (!traced) {
    std::string().swap(stored);
    weights.reset();
    return;
  }
  tracer = std::make_unique<Tracer>(*options.trace, manifest, *weights, group, *device);
  executor->tracer = tracer.get();
}

bool Rank::holdsOnAny(bool holds) const { return std::ranges::max(exchangeNumbers(group, holds)); }

/// The compiler has seen neither a folder that was given at load, nor what was added since.
void Rank::refuseUnreadTensors(const fb::Program &program) const {
  std::vector<const StoredTensor *> essential = weights->essentialTensors();
  std::set<std::string> names;
  if (!essential.empty())
    for (const fb::Parameter *parameter : *program.parameters())
      for (const fb::Piece *piece : *parameter->pieces())
        addNamesOf(specOf(*piece), names);
  std::string own;
  for (const StoredTensor *tensor : essential)
    own += names.contains(tensor->name) ? '1' : '0';
  std::vector<std::string> all = group.exchange(own);
  for (size_t index = 0; index < essential.size(); ++index)
    if (std::ranges::none_of(all, [&](const std::string &read) { return read.at(index) == '1'; }))
      refuseUnread(*essential[index]);
}

void Rank::capture() {
  // NCCL wants a collective captured on all its ranks or on none. Replicas that gather weights
  // have steps of different sizes, and so could not agree on a graph.
  if (holdsOnAny(runner->program().communicatesAlong(MeshAxis::Dp)))
    limits.batchSizes.clear();
  bool greedy = holdsOnAny(runner->hasGreedySteps());
  together(group, [&] {
    runner->capture(limits.batchSizes, greedy);
    device->download(nullptr, nullptr, 0);
  });
}

void Rank::load(const fb::Program &program, size_t copies, bool traced) {
  Parameters parameters(program, *weights, *device, group);
  executor = std::make_unique<Executor>(group, *device);
  Surroundings where{mesh, group.rank, parameters, *device, executor->fault, traced};
  executor->runLoading(program, where);
  std::vector<BoundProgram> bound;
  while (bound.size() < copies) {
    Arenas arenas(program, bound.empty() ? limits.step : halved(limits.step), traced);
    arenas.place(device->allocate(arenas.bytes()));
    bound.push_back(bindProgram(program, where, arenas));
  }
  runner = std::make_unique<StepRunner>(std::move(bound), limits.step, mesh, group, *executor);
  requireIntact(!runner->logits() || runner->logits().width == limits.vocabSize,
                "its logits do not match vocab_size");
}

void Rank::connect() {
  for (MeshAxis axis : kMeshAxes) {
    if (!holdsOnAny(runner->program().communicatesAlong(axis)))
      continue;
    ProcessGroup &subgroup = *subgroups.emplace_back(group.split(mesh.groupOf(group.rank, axis)));
    together(group,
             [&] { executor->connect(axis, device->connect(subgroup, axis == MeshAxis::Pp)); });
  }
}

void Rank::allocateCache(const EngineOptions &options, Target target) {
  limits.window = static_cast<int32_t>(
      std::ranges::max(exchangeNumbers(group, runner->windowBelow(limits.maxContext))));
  PerPool pages{};
  together(group, [&] {
    pages = affordablePages(options, limits, target, /*hasPeers=*/!subgroups.empty(),
                            device->memory(), runner->pageBytes(limits.window));
  });
  for (int64_t &count : pages)
    count = std::ranges::min(exchangeNumbers(group, count));
  if (!holdsOnAny(runner->pageBytes(limits.window)[kSlotPool] > 0))
    pages[kSlotPool] = 0;
  setPages(limits, pages);
  // A host's pages take memory only once they are used, and nobody has set all of it aside.
  if (target == Target::Cpu && !options.kvMemory)
    limits.idlePages = {std::max(pages[kFullPool] / 4, limits.step.requestPages),
                        pages[kWindowPool], pages[kSlotPool] / 4 + 4};
  together(group, [&] { runner->allocateCache(pages, limits.window); });
}

const StepWords &Rank::restMessage() {
  static const StepWords message{0};
  return message;
}

void Rank::follow() {
  StepWords words;
  words.reserve(limits.step.words());
  int source =
      mesh.indexOf(group.rank, MeshAxis::Pp) == 0 ? 0 : group.rank - mesh.stride(MeshAxis::Pp);
  do {
    group.take(source, words);
    bool isStep = words.size() > restMessage().size();
    group.state->timeout = timeoutSeconds;
    if (isStep)
      run(words);
    else
      relay(words);
    group.state->timeout = isStep ? timeoutSeconds : 0;
  } while (!words.empty());
  finish();
}

void Rank::finish() {
  if (tracer)
    tracer->finish();
}

void Rank::run(const StepWords &words) {
  runner->run(words, [&] {
    if (!mesh.isLast(group.rank, MeshAxis::Pp))
      relay(words);
  });
  if (group.rank != 0 && runner->isSampler())
    group.post(0, runner->results());
}

void Rank::relay(const StepWords &words) {
  if (!mesh.isLast(group.rank, MeshAxis::Pp))
    group.post(group.rank + mesh.stride(MeshAxis::Pp), words);
  group.flush();
}

} // namespace kerf::runtime
