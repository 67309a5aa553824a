// Each function describes one model_type. None says anything about sharding.
#pragma once

#include "ModelBuilder.h"

namespace kerf {

void describeGpt2(const Config &config, ModelBuilder &model);
void describeLlama(const Config &config, ModelBuilder &model);
void describeMistral(const Config &config, ModelBuilder &model);
void describeQwen2(const Config &config, ModelBuilder &model);

} // namespace kerf
