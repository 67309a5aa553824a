// Limits on IR text. MLIR parses, prints and walks nested things by recursion, with no limit.
#pragma once

#include <string>
#include <string_view>

namespace kerf {

/// Throws an Error that names `origin` and the line if `text` is nested too deeply, also through
/// aliases, or if an alias stands for too much. Bytecode passes.
void checkNesting(std::string_view text, const std::string &origin);

} // namespace kerf
