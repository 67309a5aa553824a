// Stored tensors that a language model does not read, and whether that makes it another model.
#pragma once

#include "format/Checkpoint.h"

#include <set>

namespace kerf {

/// Adds every name under which `weight` or its scales may be stored.
void addNamesOf(const WeightSpec &weight, std::set<std::string> &names);

/// Refuses a folder with a PEFT adapter, which transformers would apply.
void refuseAdapter(const std::filesystem::path &folder);

/// The tensors without which the checkpoint gives other results than it was made for: scales,
/// adapters and a classifier's head. In the order of their names.
std::vector<const StoredTensor *> findEssential(const Checkpoint &checkpoint);

/// For one of those that the model does not read.
[[noreturn]] void refuseUnread(const StoredTensor &tensor);

/// Names the stored tensors that are not among `read`, in a line. Empty if there are none.
std::string describeUnread(const Checkpoint &checkpoint, const std::set<std::string> &read);

} // namespace kerf
