// Shows how far a long copy is: as a bar on a terminal, and else as a line every ten seconds.
#pragma once

#include "support/Error.h"
#include "support/Numbers.h"

#include <chrono>
#include <iostream>
#include <unistd.h>

namespace kerf {

class ProgressMeter {
public:
  explicit ProgressMeter(std::string verb) : verb(std::move(verb)) {}

  void operator()(int64_t done, int64_t total) {
    using namespace std::chrono_literals;
    constexpr int64_t kWidth = 30;
    auto now = std::chrono::steady_clock::now();
    if (isTerminal ? now - shown < 100ms && done < total : now - shown < 10s)
      return;
    shown = now;
    std::string amounts = cat(formatBytes(done), " of ", formatBytes(total));
    int64_t filled = total > 0 ? done * kWidth / total : kWidth;
    if (!isTerminal)
      std::cerr << cat(verb, " ", amounts, "\n");
    else if (done < total) // The cursor goes back, so that an error overwrites the bar.
      std::cerr << cat("\033[K", verb, " [", std::string(filled, '#'),
                       std::string(kWidth - filled, ' '), "] ", amounts, "\r");
    else
      std::cerr << "\033[K";
  }

private:
  std::string verb;
  bool isTerminal = ::isatty(STDERR_FILENO) == 1;
  /// On a terminal, the first call shows.
  std::chrono::steady_clock::time_point shown =
      std::chrono::steady_clock::now() - std::chrono::seconds(1);
};

} // namespace kerf
