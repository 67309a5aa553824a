// MLIR diagnostics as a command's messages.
#pragma once

#include "Command.h"

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/Diagnostics.h"

namespace kerf {

inline void report(const Command &command, mlir::Diagnostic &diagnostic) {
  constexpr std::array kSeverities{"note", "warning", "error", "remark"};
  std::string place;
  if (auto line = diagnostic.getLocation()->findInstanceOf<mlir::FileLineColLoc>())
    place = cat(line.getFilename().str(), ":", line.getLine(), ":", line.getColumn(), ": ");
  if (auto named = diagnostic.getLocation()->findInstanceOf<mlir::NameLoc>();
      named && diagnostic.str().find(cat("(", named.getName().str(), ")")) == std::string::npos)
    place += named.getName().str() + ": ";
  command.report(kSeverities.at(static_cast<size_t>(diagnostic.getSeverity())),
                 place + diagnostic.str());
  for (mlir::Diagnostic &note : diagnostic.getNotes())
    report(command, note);
}

} // namespace kerf
