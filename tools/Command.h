// What all commands share: --help, --version, and the exit statuses.
#pragma once

#include "format/DType.h"
#include "support/Error.h"

#include <CLI/CLI.hpp>

#include <csignal>
#include <functional>
#include <iostream>

namespace kerf {

constexpr int kExitRefused = 1;
constexpr int kExitUsage = 2;

/// Accepts a whole number from 1 to 2^31 - 1.
inline CLI::Validator positive() { return CLI::Range(1, INT32_MAX).description(""); }

inline CLI::Validator oneOf(std::vector<std::string> names) {
  return CLI::IsMember(std::move(names), CLI::ignore_case);
}

inline CLI::Validator anyDType() {
  return {[](const std::string &name) {
            return parseDType(name) ? "" : name + " is not f32, bf16 or f16";
          },
          "{f32,bf16,f16}"};
}

class Command : public CLI::App {
public:
  Command(const std::string &name, const std::string &summary, const std::string &example)
      : CLI::App(summary, name) {
    footer("Example:\n  " + example);
    set_version_flag("--version", name + " " KERF_VERSION);
    get_formatter()->column_width(34);
  }

  /// Parses the arguments, runs `body`, and turns what either throws into a message.
  int run(int argc, char **argv, const std::function<int()> &body) {
    // A limit on the size of files then fails a write, which cleans up, and does not kill.
    std::signal(SIGXFSZ, SIG_IGN);
    try {
      parse(argc, argv);
    } catch (const CLI::Success &request) {
      return exit(request);
    } catch (const std::exception &error) {
      report("error", cat(error.what(), "\nSee '", get_name(), " --help'."));
      return kExitUsage;
    }
    try {
      int status = body();
      if (!std::cout.flush())
        fail(ErrorCode::InvalidArgument, "cannot write to standard output");
      return status;
    } catch (const std::exception &) {
      report("error", currentError().what());
      return kExitRefused;
    }
  }

  /// One write, so that the lines of several processes do not mix.
  void report(const std::string &severity, const std::string &message) const {
    std::cerr << cat(get_name(), ": ", severity, ": ", message, "\n");
  }
};

} // namespace kerf
