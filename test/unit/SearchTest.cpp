#include "kerf/Import/HuggingFace.h"
#include "kerf/Pipelines/Choose.h"

#include "support/Output.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace kerf {
namespace {

constexpr std::array kConfigs{
    R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 3584, "intermediate_size": 9000,
        "num_hidden_layers": 7, "num_attention_heads": 28, "num_key_value_heads": 4,
        "max_position_embeddings": 9000, "tie_word_embeddings": true, "dtype": "bfloat16"})",
    R"({"model_type": "mixtral", "vocab_size": 9000, "hidden_size": 1536, "intermediate_size": 4096,
        "num_hidden_layers": 5, "num_attention_heads": 12, "num_key_value_heads": 2,
        "num_local_experts": 7, "sliding_window": 500, "dtype": "bfloat16"})"};

std::vector<ModelWork> worksOf(const char *config) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  mlir::MLIRContext context(registry);
  std::filesystem::path file = KERF_TEST_BUNDLES "/searched.json";
  writeFile(file, {config});
  mlir::OwningOpRef<mlir::ModuleOp> module = importHuggingFace(file, {}, &context);
  std::vector<ModelWork> works;
  works.reserve(4);
  for (int options = 0; options < 4; ++options)
    works.push_back(findWork(*module->getOps<mlir::func::FuncOp>().begin(),
                             {.expertParallel = options >= 2, .sequenceParallel = options % 2 == 1})
                        .value_or(ModelWork()));
  return works;
}

Problem drawProblem(const std::vector<ModelWork> &works, unsigned seed) {
  std::mt19937 random(seed);
  auto pick = [&]<typename T>(std::initializer_list<T> among) {
    return among.begin()[random() % among.size()];
  };
  HardwareOptions options{pick({2, 3, 4, 6, 8})};
  options.nodes = options.devices % 2 == 0 ? pick({1, 1, 2}) : 1;
  bool differ = pick({false, true});
  for (int64_t device = 0; device < (differ ? options.devices : 1); ++device) {
    options.hardware += std::string(device ? "," : "") + pick({"h100", "rtx4090", "l4"});
    options.memory += std::string(device ? "," : "") + pick({"1500M", "2G", "3G", "24G"});
  }
  return {works,
          findHardware(options, true, 0),
          {pick({8, 500, 8000}), pick({1, 200}), pick({1, 3, 64}),
           pick({Objective::Latency, Objective::Throughput})}};
}

/// Costs every layout of every mesh, and checks the bounds that the search prunes by.
double exhaustiveBest(CostModel &costs, Search &search) {
  double best = INFINITY;
  for (const Mesh &mesh : search.meshes()) {
    for (const Layout &layout : search.layoutsOf(mesh)) {
      Outcome outcome = search.evaluate(layout);
      EXPECT_LE(costs.leastObjective(mesh), outcome.times.objective * (1 + 1e-9)) << mesh.str();
      EXPECT_LE(costs.leastLoad(mesh), outcome.memory.peak.load()) << mesh.str();
      if (outcome.memory.fits())
        best = std::min(best, search.scoreOf(outcome));
    }
  }
  return best;
}

TEST(Search, FindsTheOptimumOfExhaustiveEnumeration) {
  std::array<int, 2> withAndWithout{};
  for (const char *config : kConfigs) {
    std::vector<ModelWork> works = worksOf(config);
    for (unsigned seed = 0; seed < 100; ++seed) {
      SCOPED_TRACE(seed);
      CostModel costs(drawProblem(works, seed));
      Search search(costs, {});
      std::vector<Outcome> found = search.best(search.meshes(), 1);
      EXPECT_EQ(found.empty() ? INFINITY : search.scoreOf(found[0]), exhaustiveBest(costs, search));
      ++withAndWithout[found.empty()];
    }
  }
  EXPECT_GT(std::ranges::min(withAndWithout), 10) << "problems that fit, and that do not";
}

TEST(Search, TriesEveryMeshWithinTheDevices) {
  CostModel costs({worksOf(kConfigs[0]), findHardware({4, 0, "h100"}, true, 0), {512, 8, 4}});
  // One rank; 2, 3 or 4 along one of four axes; or 2 along each of two.
  EXPECT_EQ(Search(costs, {}).meshes().size(), 1 + 3 * 4 + 6);
  EXPECT_EQ(Search(costs, {.mesh = {{2, 0, 1, 0}}}).meshes().size(), 3);
}

} // namespace
} // namespace kerf
