// Binds attention and the recurrent layers, but for the place of their state.
#pragma once

#include "exec/Operands.h"

namespace kerf::runtime {

Attention bindState(const fb::Attention &op, Operands &operands);
AttentionMerge bindState(const fb::AttentionMerge &op, Operands &operands);
SelectKeys bindState(const fb::SelectKeys &op, Operands &operands);
Convolution bindState(const fb::Convolution &op, Operands &operands);
Recurrence bindState(const fb::Recurrence &op, Operands &operands);

} // namespace kerf::runtime
