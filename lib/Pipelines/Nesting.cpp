#include "kerf/Pipelines/Nesting.h"

#include "support/Error.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

using llvm::StringRef;

namespace kerf {
namespace {

constexpr int64_t kMaxNesting = 1000;
/// An alias that uses another twice doubles it, so a few lines can stand for any amount of text.
constexpr int64_t kMaxAliasBytes = 1 << 28;

class NestingCheck {
public:
  NestingCheck(StringRef text, const std::string &origin)
      : text(text), rest(text), origin(origin) {}

  void run() {
    while (!rest.empty()) {
      size_t before = rest.size();
      readToken();
      own.bytes += static_cast<int64_t>(before - rest.size());
    }
  }

private:
  struct Extent {
    int64_t depth = 0, bytes = 0;
  };

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts &...why) const {
    fail(ErrorCode::InvalidFile, origin, ":", text.drop_back(rest.size()).count('\n') + 1, ": ",
         why..., ", which is the limit");
  }

  void reach(int64_t level) {
    if (level > kMaxNesting)
      refuse("the IR is nested more than ", kMaxNesting, " levels deep");
    own.depth = std::max(own.depth, level);
  }

  StringRef takeName() {
    StringRef name = rest.take_front(1 + rest.drop_front()
                                             .take_while([](char letter) {
                                               return llvm::isAlnum(letter) ||
                                                      StringRef("_$.-").contains(letter);
                                             })
                                             .size());
    rest = rest.drop_front(name.size());
    return name;
  }

  void endDefinition() {
    if (!defining.empty())
      aliases[std::exchange(defining, {})] = own;
  }

  void readAlias() {
    StringRef name = takeName();
    if (StringRef next = rest.ltrim(); depth == 0 && next.consume_front("=")) {
      endDefinition();
      rest = next.ltrim();
      defining = name;
      own = {};
      usedBytes = 0;
      return;
    }
    Extent used = aliases.lookup(name);
    reach(depth + used.depth);
    if (defining.empty())
      return;
    own.bytes += used.bytes;
    if (usedBytes += used.bytes; usedBytes > kMaxAliasBytes)
      refuse(defining.str(), " stands for more than ", kMaxAliasBytes, " bytes of other aliases");
  }

  void skipString() {
    size_t end = 1;
    while (end < rest.size() && rest[end] != '"' && rest[end] != '\n')
      end += rest[end] == '\\' ? 2 : 1;
    rest = rest.substr(end + 1);
  }

  void skipBlanks() {
    constexpr StringRef kBlanks(" \t\r\n\0", 5);
    while ((rest = rest.ltrim(kBlanks)).starts_with("//"))
      rest = rest.substr(rest.find_first_of("\r\n"));
  }

  /// Each operator of an affine expression may be a level of its tree.
  void readAffine() {
    skipBlanks();
    if (!rest.consume_front("<"))
      return;
    for (int64_t level = depth; skipBlanks(), !rest.empty();) {
      if (rest.consume_front("->") || rest.consume_front(">="))
        continue;
      if (rest.front() == '>')
        break;
      reach(level += StringRef("+-*(").contains(rest.front()) || rest.starts_with("div") ||
                     rest.starts_with("mod"));
      rest = rest.drop_front();
    }
    rest = rest.substr(1);
  }

  void readToken() {
    char first = rest.front();
    if (first == '"') {
      skipString();
    } else if (first == '#' || first == '!') {
      readAlias();
    } else if (rest.starts_with("//")) {
      rest = rest.substr(rest.find_first_of("\r\n"));
    } else if (rest.consume_front("affine_map") || rest.consume_front("affine_set")) {
      readAffine();
    } else if (!rest.consume_front("->")) {
      if (StringRef("([{<").contains(first))
        reach(++depth);
      depth -= depth > 0 && StringRef(")]}>").contains(first);
      if (first == '\n' && depth == 0)
        endDefinition();
      rest = rest.drop_front();
    }
  }

  StringRef text, rest;
  const std::string &origin;
  int64_t depth = 0;
  llvm::StringMap<Extent> aliases;
  /// The alias whose definition is being read, if any, its extent so far, and the part of its bytes
  /// that comes from other aliases.
  StringRef defining;
  Extent own;
  int64_t usedBytes = 0;
};

} // namespace

void checkNesting(std::string_view text, const std::string &origin) {
  if (!text.starts_with("ML\xefR"))
    NestingCheck(text, origin).run();
}

} // namespace kerf
