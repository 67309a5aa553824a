// Text in a web page.
#pragma once

#include <string>
#include <string_view>

namespace kerf {

/// For the content of an element, not for an attribute.
inline std::string escape(std::string_view text) {
  std::string safe;
  for (char letter : text)
    safe += letter == '&' ? "&amp;" : letter == '<' ? "&lt;" : std::string(1, letter);
  return safe;
}

} // namespace kerf
