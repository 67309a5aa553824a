#include "core/Rank.h"

#include "core/PieceReader.h"
#include "format/Numbers.h"
#include "format/Unread.h"

#include <algorithm>

namespace kerf::runtime {
namespace {

constexpr int32_t kDefaultBatch = 64;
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
  int stripes = manifest.mesh[MeshAxis::Cp];
  int32_t pageTokens = kPageTokens * stripes;
  // Which rows a stripe has depends on their positions, so its steps cannot be recorded.
  return {.step = {rows, options.keepLogits ? rows : batch, batch, ceilDiv(context, pageTokens),
                   pageTokens,
                   std::clamp(kStepAdjustments, manifest.vocabSize, batch * manifest.vocabSize)},
          .maxContext = static_cast<int32_t>(context),
          .vocabSize = static_cast<int32_t>(manifest.vocabSize),
          .eosTokens = manifest.eosTokens,
          .keepLogits = options.keepLogits,
          .batchSizes = tuned && stripes == 1 ? batchSizesUpTo(batch) : std::vector<int32_t>(),
          .restartLengths = manifest.restartLengths,
          .depth = options.trace ? 1 : manifest.mesh[MeshAxis::Pp]};
}

/// Those of the second half of a prefill.
StepLimits halved(StepLimits limits) {
  limits.rows = std::max<int64_t>(limits.rows / 2, 1);
  limits.outputs = std::min(limits.outputs, limits.rows);
  return limits;
}

} // namespace

Rank::Rank(const LocalRanks &local, const EngineOptions &options, Team &team, int threads)
    : mesh(local.model->bundle.manifest().mesh), timeoutSeconds(local.timeoutSeconds), team(team) {
  const Model &model = *local.model;
  const Manifest &manifest = model.bundle.manifest();
  bool traced = options.trace.has_value(), overlaps = manifest.overlaps && !traced;
  const fb::Program *program = nullptr;
  int64_t weightBytes = 0, arenas = 0;
  together(team, [&] {
    limits = chooseLimits(manifest, options);
    stored = model.bundle.readProgram(team.rank);
    program = fb::GetProgram(stored.data());
    weightBytes = Parameters::memoryNeeded(*program);
    arenas = arenaBytes(*program, limits.step, traced) +
             (overlaps ? arenaBytes(*program, halved(limits.step), traced) : 0);
    weights = model.weightsOf(team.rank);
    for (const fb::Parameter *parameter : *program->parameters())
      weights->check(*parameter);
  });
  if (model.weights)
    refuseUnreadTensors(*program);
  if (traced)
    checkTrace(*options.trace, team, *program);
  device = startDevice(manifest.target, options, team, threads, weightBytes, arenas);
  untilOneFails(team, [&] { load(*program, 1 + overlaps, traced); });
  connect();
  allocateCache(options, manifest.target);
  // A kernel's first launch waits for the GPU, which must not happen while that waits for a peer.
  if (manifest.target == Target::Cuda && team.size > 1)
    untilOneFails(team, [&] { executor->warmUp(limits.maxContext); });
  record();
  if (!traced) {
    std::string().swap(stored);
    weights.reset();
    return;
  }
  tracer = std::make_unique<Tracer>(*options.trace, manifest, *weights, team, *device);
  executor->trace(*tracer);
}

bool Rank::holdsOnAny(bool holds) const { return std::ranges::max(exchangeNumbers(team, holds)); }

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
  std::vector<std::string> all = team.exchange(own);
  for (size_t index = 0; index < essential.size(); ++index)
    if (std::ranges::none_of(all, [&](const std::string &read) { return read.at(index) == '1'; }))
      refuseUnread(*essential[index]);
}

void Rank::record() {
  // NCCL wants a collective captured on all its ranks or on none. Replicas that gather weights
  // have steps of different sizes, and so could not agree on a graph.
  if (holdsOnAny(executor->communicatesAlong(MeshAxis::Dp)))
    limits.batchSizes.clear();
  bool greedy = holdsOnAny(executor->hasGreedySteps());
  together(team, [&] {
    executor->record(limits.batchSizes, greedy);
    device->download(nullptr, nullptr, 0);
  });
}

void Rank::load(const fb::Program &program, size_t copies, bool traced) {
  Parameters parameters(program, *weights, *device, team);
  std::vector<BoundProgram> bound;
  while (bound.size() < copies)
    bound.push_back(bindProgram(program, bound.empty() ? limits.step : halved(limits.step), mesh,
                                team.rank, parameters, *device, traced));
  executor = std::make_unique<Executor>(std::move(bound), limits.step, mesh, team, *device);
  requireIntact(!executor->logits() || executor->logits().width == limits.vocabSize,
                "its logits do not match vocab_size");
}

void Rank::connect() {
  for (MeshAxis axis : kMeshAxes) {
    if (!holdsOnAny(executor->communicatesAlong(axis)))
      continue;
    Team &group = *groups.emplace_back(team.split(mesh.groupOf(team.rank, axis)));
    together(team, [&] { executor->connect(axis, device->connect(group, axis == MeshAxis::Pp)); });
  }
}

void Rank::allocateCache(const EngineOptions &options, Target target) {
  limits.window = static_cast<int32_t>(
      std::ranges::max(exchangeNumbers(team, executor->windowBelow(limits.maxContext))));
  PerPool pages{};
  together(team, [&] {
    pages = affordablePages(options, limits, target, /*hasPeers=*/!groups.empty(), device->memory(),
                            executor->pageBytes(limits.window));
  });
  for (int64_t &count : pages)
    count = std::ranges::min(exchangeNumbers(team, count));
  setPages(limits, pages);
  together(team, [&] { executor->allocateCache(pages, limits.window); });
}

const StepWords &Rank::restMessage() {
  static const StepWords message{0};
  return message;
}

void Rank::follow() {
  StepWords words;
  words.reserve(limits.step.words());
  int source =
      mesh.indexOf(team.rank, MeshAxis::Pp) == 0 ? 0 : team.rank - mesh.stride(MeshAxis::Pp);
  do {
    team.take(source, words);
    bool isStep = words.size() > restMessage().size();
    team.state->timeout = timeoutSeconds;
    if (isStep)
      run(words);
    else
      relay(words);
    team.state->timeout = isStep ? timeoutSeconds : 0;
  } while (!words.empty());
  finish();
}

void Rank::finish() {
  if (tracer)
    tracer->finish();
}

void Rank::run(const StepWords &words) {
  executor->run(words, [&] {
    if (!mesh.isLast(team.rank, MeshAxis::Pp))
      relay(words);
  });
  if (team.rank != 0 && executor->isSampler())
    team.post(0, executor->results());
}

void Rank::relay(const StepWords &words) {
  if (!mesh.isLast(team.rank, MeshAxis::Pp))
    team.post(team.rank + mesh.stride(MeshAxis::Pp), words);
  team.flush();
}

} // namespace kerf::runtime
