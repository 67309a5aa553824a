#include "kerf/Pipelines/Nesting.h"

#include "kerf/Dialect/Diagnostics.h"
#include "kerf/Pipelines/Pipelines.h"

#include "mlir/Bytecode/BytecodeImplementation.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/AsmState.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

using llvm::StringRef;

namespace kerf {
namespace {

constexpr int64_t kMaxNesting = 1000;
/// An alias that uses another twice doubles it, so a few lines can stand for any amount of text.
constexpr int64_t kMaxAliasBytes = 1 << 28;

struct Extent {
  int64_t depth = 0, bytes = 0;
};

std::string tooDeep() { return cat("the IR is nested more than ", kMaxNesting, " levels deep"); }

class TextCheck {
public:
  explicit TextCheck(StringRef text) : text(text), rest(text) {}

  /// The line and the limit that is passed, if any.
  std::string run() {
    while (!rest.empty() && excess.empty()) {
      size_t before = rest.size();
      readToken();
      own.bytes += static_cast<int64_t>(before - rest.size());
    }
    return excess;
  }

private:
  template <typename... Parts>
  void refuse(const Parts &...why) {
    if (excess.empty())
      excess = cat(text.drop_back(rest.size()).count('\n') + 1, ": ", why...);
  }

  void reach(int64_t level) {
    if (level > kMaxNesting)
      refuse(tooDeep());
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
  std::string excess;
  int64_t depth = 0;
  llvm::StringMap<Extent> aliases;
  /// The alias whose definition is being read, if any, its extent so far, and the part of its bytes
  /// that comes from other aliases.
  StringRef defining;
  Extent own;
  int64_t usedBytes = 0;
};

/// Reads the bytecode into a context of its own, and measures each attribute and type as it comes.
/// What else is wrong with the file is for the real reader to say.
class BytecodeCheck {
public:
  BytecodeCheck() {
    mlir::DialectRegistry registry;
    registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.allowUnregisteredDialects();
    context.getDiagEngine().registerHandler([](mlir::Diagnostic &) {});
  }

  std::string run(llvm::MemoryBufferRef buffer) {
    mlir::ParserConfig config(&context, /*verifyAfterParse=*/false);
    config.getBytecodeReaderConfig().attachAttributeCallback(
        [&](mlir::DialectBytecodeReader &reader, StringRef dialect, mlir::Attribute &entry) {
          const mlir::BytecodeDialectInterface *own = readerOf(dialect);
          return own ? measure(entry = own->readAttribute(reader)) : mlir::success();
        });
    config.getBytecodeReaderConfig().attachTypeCallback(
        [&](mlir::DialectBytecodeReader &reader, StringRef dialect, mlir::Type &entry) {
          const mlir::BytecodeDialectInterface *own = readerOf(dialect);
          return own ? measure(entry = own->readType(reader)) : mlir::success();
        });
    mlir::Block top;
    if (succeeded(mlir::readBytecodeFile(buffer, &top, config)))
      measureRegions(top);
    return excess;
  }

private:
  const mlir::BytecodeDialectInterface *readerOf(StringRef name) {
    return llvm::dyn_cast_if_present<mlir::BytecodeDialectInterface>(
        context.getLoadedDialect(name));
  }

  template <typename Entry>
  mlir::LogicalResult measure(Entry entry) {
    if (!entry)
      return mlir::failure();
    Extent own{1, 1};
    auto add = [&](auto part) {
      Extent inner = extents.lookup(part.getAsOpaquePointer());
      own = {std::max(own.depth, inner.depth + 1), own.bytes + inner.bytes};
    };
    entry.walkImmediateSubElements(add, add);
    extents[entry.getAsOpaquePointer()] = own;
    if (own.depth > kMaxNesting)
      excess = " " + tooDeep();
    else if (own.bytes > kMaxAliasBytes)
      excess = cat(" an attribute stands for more than ", kMaxAliasBytes, " others");
    return mlir::success(excess.empty());
  }

  /// Erases the ops from the inside out, since a block would do so by recursion.
  void measureRegions(mlir::Block &top) {
    std::vector<std::pair<mlir::Operation *, int64_t>> ops;
    auto list = [&](mlir::Block &block, int64_t depth) {
      for (mlir::Operation &op : block)
        ops.emplace_back(&op, depth);
    };
    list(top, 0);
    for (size_t next = 0; next != ops.size(); ++next)
      for (auto [op, depth] = ops[next]; mlir::Region &region : op->getRegions())
        for (mlir::Block &block : region)
          list(block, depth + 1);
    if (ops.empty() || ops.back().second <= kMaxNesting)
      return;
    excess = " " + tooDeep();
    for (auto [op, depth] : llvm::reverse(ops)) {
      op->dropAllDefinedValueUses();
      op->erase();
    }
  }

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  llvm::DenseMap<const void *, Extent> extents;
  std::string excess;
};

} // namespace

mlir::LogicalResult checkNesting(llvm::MemoryBufferRef buffer, mlir::MLIRContext *context) {
  std::string excess =
      mlir::isBytecode(buffer) ? BytecodeCheck().run(buffer) : TextCheck(buffer.getBuffer()).run();
  if (excess.empty())
    return mlir::success();
  return diagnose(context, buffer.getBufferIdentifier().str(), ":", excess, ", which is the limit");
}

} // namespace kerf
