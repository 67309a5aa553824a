// What the files of the C API share.
#pragma once

#include "kerf/runtime.h"

#include "exec/Options.h"
#include "support/Error.h"

#include <cstring>
#include <unistd.h>

struct kerf_status { // NOLINT(readability-identifier-naming): the C API's name
  kerf::Error error;
};

namespace kerf::runtime::api {

/// Returned when not even a status can be allocated.
extern kerf_status noMemory;

template <typename Body>
kerf_status *guard(Body body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (const std::exception &) {
      return new kerf_status{currentError()};
    }
  } catch (...) {
    return &noMemory;
  }
}

inline void require(bool holds, const char *what) {
  if (!holds)
    fail(ErrorCode::InvalidArgument, what);
}

/// The process that made a handle. A forked child has none of its threads, and would wait for ever.
class Owner {
public:
  bool isThisProcess() const { return process == ::getpid(); }
  void check() const {
    require(isThisProcess(), "the engine belongs to the process that this one was forked from; "
                             "create it after the fork");
  }

private:
  pid_t process = ::getpid();
};

template <typename Struct>
size_t sizeOfStruct(const Struct *given) {
  require(given && given->struct_size >= sizeof(size_t), "a struct is NULL, or has no struct_size");
  return given->struct_size;
}

/// A caller's struct, which may be of an older version that lacks the last fields.
template <typename Struct>
Struct readStruct(const Struct *given) {
  require(sizeOfStruct(given) <= sizeof(Struct), "a struct is of a newer version of Kerf");
  Struct full{};
  std::memcpy(&full, given, given->struct_size);
  return full;
}

template <typename Struct>
void writeStruct(Struct *to, Struct full) {
  full.struct_size = sizeOfStruct(to);
  std::memcpy(to, &full, std::min(full.struct_size, sizeof(Struct)));
}

template <typename T>
std::vector<T> copyArray(const T *values, size_t count) {
  require(values || count == 0, "an array is NULL, but its length is not 0");
  return {values, values + count};
}

/// An array's stride is the caller's size of the struct, not ours.
template <typename Struct>
Struct readStructAt(const Struct *array, size_t index) {
  return readStruct(reinterpret_cast<const Struct *>(reinterpret_cast<const char *>(array) +
                                                     index * sizeOfStruct(array)));
}

/// `options` may be null.
EngineOptions readOptions(const char *bundle, const kerf_engine_options *options);

} // namespace kerf::runtime::api
