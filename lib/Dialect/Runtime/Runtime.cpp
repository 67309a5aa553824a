#include "kerf/Dialect/Runtime/Runtime.h"

#include "format/Bundle.h"
#include "support/Numbers.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "kerf/Dialect/Runtime/RuntimeDialect.cpp.inc"
#include "kerf/Dialect/Runtime/RuntimeEnums.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "kerf/Dialect/Runtime/RuntimeTypes.cpp.inc"

#define GET_OP_CLASSES
#include "kerf/Dialect/Runtime/RuntimeOps.cpp.inc"

namespace kerf::rt {

void RuntimeDialect::initialize() {
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "kerf/Dialect/Runtime/RuntimeOps.cpp.inc"
      >();
}

Type BufferType::parse(AsmParser &parser) {
  int64_t width = 0;
  Type element;
  if (parser.parseLess() || parser.parseInteger(width) || parser.parseKeyword("x") ||
      parser.parseType(element))
    return {};
  if (!isa<FloatType>(element) && !element.isInteger(64)) {
    parser.emitError(parser.getNameLoc(), "expected floats or i64");
    return {};
  }
  bool outputs = false;
  Share share = Share::Whole;
  std::optional<int64_t> rows;
  for (StringRef word; succeeded(parser.parseOptionalComma());) {
    if (parser.parseKeyword(&word))
      return {};
    if (word == "rows") {
      bool isEntry = succeeded(parser.parseOptionalKeyword("size"));
      int64_t number = 0;
      if (parser.parseInteger(number))
        return {};
      rows = isEntry ? ~number : number;
      continue;
    }
    outputs |= word == "outputs";
    share = symbolizeShare(word).value_or(share);
    if (word != "outputs" && !symbolizeShare(word)) {
      parser.emitError(parser.getNameLoc(),
                       "expected 'outputs', 'stripe', 'run', 'replicas' or 'rows'");
      return {};
    }
  }
  return parser.parseGreater() ? Type()
                               : get(parser.getContext(), width, element, outputs, share, rows);
}

void BufferType::print(AsmPrinter &printer) const {
  printer << "<" << getWidth() << " x " << getElementType() << (getOutputs() ? ", outputs" : "");
  if (getShare() != Share::Whole)
    printer << ", " << stringifyShare(getShare());
  if (std::optional<int64_t> rows = getRows())
    printer << (*rows < 0 ? ", rows size " : ", rows ") << (*rows < 0 ? ~*rows : *rows);
  printer << ">";
}

LogicalResult PackOp::verify() {
  if (getFirstRows().size() != getWeights().size() || getTransposed().size() != getWeights().size())
    return emitOpError("expects a first row and a transposed flag for each weight");
  return success();
}

LogicalResult ViewOp::verify() {
  auto column = static_cast<int64_t>(getColumn());
  if (column < 0 || column + getType().getWidth() > getInput().getType().getWidth())
    return emitOpError("reaches outside its input");
  return success();
}

bool isLowered(func::FuncOp function) {
  return function.getBody().hasOneBlock() && function.getNumArguments() == 0 &&
         (function.getNumResults() == 0
              ? getRank(function) &&
                    (function->hasAttr(kSizes) || !function.getOps<SendOp>().empty())
              : function.getNumResults() == 1 && isa<BufferType>(function.getResultTypes()[0]));
}

bool isCollective(Operation *op) {
  return isa<AllReduceOp, AllGatherOp, ReduceScatterOp, GatherRowsOp, ScatterRowsOp>(op);
}

bool hasOneReader(Value value) {
  return llvm::count_if(value.getUsers(), [](Operation *op) { return !isa<ProbeOp>(op); }) == 1;
}

DenseSet<Operation *> findProbeFeeders(func::FuncOp function) {
  DenseSet<Operation *> feeders;
  auto isFed = [&](Operation *user) { return isa<ProbeOp>(user) || feeders.contains(user); };
  for (Operation &op : llvm::reverse(function.front()))
    if (!op.use_empty() && llvm::all_of(op.getUsers(), isFed) && isPure(&op))
      feeders.insert(&op);
  return feeders;
}

void eraseDeadOps(func::FuncOp function) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (op.getNumResults() > 0 && isOpTriviallyDead(&op))
      op.erase();
}

int64_t getRowBytes(BufferType type) {
  return roundUp(type.getWidth() * type.getElementBytes(), kRowAlignment);
}

BufferType getStagingType(BufferType type, ArrayRef<int64_t> counts) {
  int64_t bytes = 0;
  for (int64_t count : counts)
    bytes += getRowBytes(type.withWidth(count));
  return type.withWidth(bytes / type.getElementBytes());
}

void addCheckOfIds(EmbeddingOp lookup, int64_t rows) {
  OpBuilder builder(lookup);
  CheckOp::create(builder, lookup.getLoc(), lookup.getIds(), builder.getArrayAttr({}), 0, rows - 1,
                  builder.getStrArrayAttr(
                      {getDisplayName(lookup) + ": id ",
                       " is outside the table, whose ids are 0 to " + std::to_string(rows - 1)}));
}

std::pair<Value, int64_t> getUnderlyingBuffer(Value value) {
  int64_t column = 0;
  for (; isa_and_present<ViewOp, AwaitOp>(value.getDefiningOp());
       value = value.getDefiningOp()->getOperand(0))
    if (auto view = value.getDefiningOp<ViewOp>())
      column += static_cast<int64_t>(view.getColumn());
  return {value, column};
}

} // namespace kerf::rt
