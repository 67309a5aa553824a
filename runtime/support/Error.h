// The runtime's one exception type. It never crosses the C API.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kerf {

/// The values are those of kerf_status_code.
enum class ErrorCode : uint8_t {
  InvalidArgument = 1,
  NotFound = 2,
  InvalidFile = 3,
  OutOfMemory = 4,
  Unavailable = 5,
  DeviceFailure = 6,
  RankFailure = 7,
  NotFinite = 8,
  Internal = 9,
  QueueFull = 10,
};

class Error : public std::runtime_error {
public:
  Error(ErrorCode code, const std::string &message) : std::runtime_error(message), code(code) {}
  ErrorCode code;
};

template <typename... Parts>
std::string cat(const Parts &...parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <typename... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts &...parts) {
  throw Error(code, cat(parts...));
}

/// The exception that is being handled, as an Error.
inline Error currentError() {
  try {
    throw;
  } catch (const Error &error) {
    return error;
  } catch (const std::bad_alloc &) {
    return {ErrorCode::OutOfMemory, "out of host memory"};
  } catch (const std::exception &error) {
    return {ErrorCode::Internal, error.what()};
  }
}

} // namespace kerf
