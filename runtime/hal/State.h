// What a kernel keeps of a request from one step to the next. The executor sizes and places the
// cache by this alone, and knows no kernel.
#pragma once

#include "hal/Kernels.h"

#include <optional>
#include <type_traits>

namespace kerf::runtime {

struct KernelState {
  /// Of one page, which holds kPageTokens tokens, or of one slot.
  int64_t bytes = 0;
  /// Only so many of the latest tokens are read. 0 is no limit.
  int64_t window = 0;
  /// Whether it only writes to the pages of the next kernel that has some.
  bool borrowsPages = false;
  bool isSlot = false;
};

inline std::optional<KernelState> stateOf(const Attention &kernel) {
  return KernelState{kernel.pageBytes(), kernel.window, kernel.phase == Attention::Phase::Append};
}

inline std::optional<KernelState> stateOf(const SelectKeys &kernel) {
  return KernelState{kernel.pageBytes()};
}

inline std::optional<KernelState> stateOf(const Convolution &kernel) {
  return KernelState{.bytes = kernel.slotBytes(), .isSlot = true};
}

inline std::optional<KernelState> stateOf(const Recurrence &kernel) {
  return KernelState{.bytes = kernel.slotBytes(), .isSlot = true};
}

template <typename Kind, typename... Kinds>
concept OneOf = (std::is_same_v<Kind, Kinds> || ...);

/// A kernel that is neither listed here nor has an overload above does not compile.
template <typename Kind>
concept Stateless = OneOf<Kind, AttentionMerge, Copy, Elementwise, Embed, Experts, Linear,
                          LocalArgmax, Norm, Rotary, Route, Sample, Score, SumSquares>;

std::optional<KernelState> stateOf(const Stateless auto &) { return std::nullopt; }

/// Null has none.
inline std::optional<KernelState> findState(const Kernel *kernel) {
  return kernel ? std::visit([](const auto &any) { return stateOf(any); }, *kernel) : std::nullopt;
}

/// For a kernel that has state, which keeps the address in its member `cache`.
inline void placeState(Kernel &kernel, std::byte *pages) {
  std::visit(
      [&]<typename Kind>(Kind &any) {
        if constexpr (!Stateless<Kind>)
          any.cache = pages;
      },
      kernel);
}

} // namespace kerf::runtime
