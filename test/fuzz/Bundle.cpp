// The input is a manifest and rank 0's program. A bundle that loads is also run.
#include "Target.h"

#include "format/Json.h"
#include "format/Program_generated.h"
#include "serve/Engine.h"
#include "serve/GraphEngine.h"

using namespace kerf;

namespace {

/// Beyond this, the time would go into making up weights.
constexpr int64_t kMostBytes = 8 << 20;

/// With the right checksum, which the fuzzer could not guess.
void writeBundle(const std::filesystem::path &folder, std::string_view text,
                 std::string_view program) {
  Json manifest = parseJsonObject(text, "bundle.json");
  if (manifest["checksums"].is_array() && !manifest["checksums"].empty())
    manifest["checksums"][0] = cat(std::hex, fingerprint(program));
  manifest.erase("manifest_checksum");
  writeFile(folder / "bundle.json", {manifest.dump()});
  writeFile(folder / "rank-0.kerf", {program});
}

void runLanguageModel(const runtime::EngineOptions &options, const std::string &program) {
  const fb::Program &stored = *fb::GetProgram(program.data());
  if (runtime::Parameters::memoryNeeded(stored) > kMostBytes ||
      runtime::Arenas(stored, {8, 8}, options.trace.has_value()).bytes() > kMostBytes)
    return;
  runtime::Engine engine(options);
  engine.submit({{.prompt = {0, 1, 2}, .maxNewTokens = 2}})[0]->wait(SIZE_MAX, -1);
}

void runGraph(const runtime::EngineOptions &options, const Manifest &manifest,
              const std::string &program) {
  const fb::Program &stored = *fb::GetProgram(program.data());
  std::vector<HostTensor> inputs;
  runtime::Sizes::Given given;
  for (const TensorSpec &spec : manifest.inputs) {
    Shape &shape = given.inputs.emplace_back(spec.shape);
    std::ranges::replace(shape, -1, 3);
    if (countElements(shape) > kMostBytes / 64)
      return;
    inputs.push_back(
        {spec.type, shape, std::vector<std::byte>(countElements(shape) * sizeOf(spec.type))});
  }
  if (runtime::Parameters::memoryNeeded(stored) > kMostBytes ||
      runtime::Arenas(stored, runtime::Sizes(stored, given)).bytes() > kMostBytes)
    return;
  runtime::GraphEngine(options).run(inputs);
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) try {
  auto [text, stored] = test::splitInput(data, size);
  runtime::EngineOptions options{.bundle = test::scratchFolder(),
                                 .randomWeights = true,
                                 .threads = 1,
                                 .maxContext = 8,
                                 .maxBatch = 1,
                                 .stepTokens = 8,
                                 .kvMemory = kMostBytes};
  writeBundle(options.bundle, text, stored);
  Bundle bundle(options.bundle);
  const Manifest &manifest = bundle.manifest();
  std::string program = bundle.readProgram(0);
  if (manifest.mesh.ranks() > 1 || manifest.target != Target::Cpu || bundle.needsUpgrade())
    return 0;
  if (manifest.kind == ModelKind::Graph) {
    runGraph(options, manifest, program);
    return 0;
  }
  if (fingerprint(program) % 4 == 0)
    options.trace = {options.bundle / "trace"};
  runLanguageModel(options, program);
  return 0;
} catch (const Error &error) {
  return test::refused(error.what());
}
