// A model's settings for quantised weights, in each maker's words.
#pragma once

#include "Config.h"

#include "kerf/Dialect/Kerf/Kerf.h"

#include "format/Checkpoint.h"

#include <functional>

namespace kerf {

class QuantizationConfig {
public:
  /// From the `quantization_config` of `model`, a folder or a config, or from a file beside that.
  /// It refuses what Kerf does not read.
  QuantizationConfig(const Config &config, const std::filesystem::path &model);

  /// Gives the function's weights their encodings. With a checkpoint, what is stored says which
  /// weights have one.
  void apply(mlir::func::FuncOp function, const Checkpoint *checkpoint) const;

private:
  using Matcher = std::function<bool(const std::string &module)>;
  struct Rule {
    /// Empty for any module.
    Matcher matches;
    Encoding encoding;
    /// Whether it is for any embedding instead.
    bool isForTables = false;
  };

  void read(const Config &settings);
  void readFp8(const Config &settings);
  void readAwq(const Config &settings);
  void readGptq(const Config &settings);
  void readCompressed(const Config &settings);
  void readModelOpt(const Config &settings);
  void leaveOut(const Config &settings, const char *key);
  /// That of the first rule that names the module, or else those for any module.
  std::vector<Encoding> encodingsFor(WeightOp weight, const std::string &module) const;

  std::vector<Rule> rules;
  std::vector<Matcher> leftOut;
};

} // namespace kerf
