// In place of libFuzzer: runs a target once on each file that it is given.
#include "Target.h"

#include <span>

int main(int argc, char **argv) {
  for (const char *path : std::span(argv, argc).subspan(1)) {
    std::string input = kerf::readFile(path, 1 << 24);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t *>(input.data()), input.size());
  }
  return argc > 1 ? 0 : 2;
}
