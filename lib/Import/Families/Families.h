// Each function describes one model_type. None says anything about sharding.
#pragma once

#include "../Decoder.h"

namespace kerf {

void describeFalcon(const Config &config, ModelBuilder &model);
void describeGemma2(const Config &config, ModelBuilder &model);
void describeGemma3(const Config &config, ModelBuilder &model);
void describeGemma3Text(const Config &config, ModelBuilder &model);
void describeGpt2(const Config &config, ModelBuilder &model);
void describeGptNeox(const Config &config, ModelBuilder &model);
void describeLlama(const Config &config, ModelBuilder &model);
void describeMistral(const Config &config, ModelBuilder &model);
void describeMixtral(const Config &config, ModelBuilder &model);
void describeOlmo2(const Config &config, ModelBuilder &model);
void describePhi3(const Config &config, ModelBuilder &model);
void describeQwen2(const Config &config, ModelBuilder &model);
void describeQwen3(const Config &config, ModelBuilder &model);
void describeQwen3Moe(const Config &config, ModelBuilder &model);

} // namespace kerf
