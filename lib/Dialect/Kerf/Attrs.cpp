// The attributes' syntax and verifiers.
#include "kerf/Dialect/Kerf/Kerf.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "kerf/Dialect/Kerf/KerfEnums.cpp.inc"

#define GET_ATTRDEF_CLASSES
#include "kerf/Dialect/Kerf/KerfAttrs.cpp.inc"

namespace kerf {

void KerfDialect::registerAttributes() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "kerf/Dialect/Kerf/KerfAttrs.cpp.inc"
      >();
}

RangesAttr parseRangesAfterBracket(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  Ranges ranges;
  auto parseRange = [&] {
    Range &range = ranges.emplace_back();
    return failure(parser.parseInteger(range.begin) || parser.parseColon() ||
                   parser.parseInteger(range.end));
  };
  if (failed(parser.parseOptionalRSquare()) &&
      (parser.parseCommaSeparatedList(parseRange) || parser.parseRSquare()))
    return {};
  return parser.getChecked<RangesAttr>(location, parser.getContext(), ArrayRef(ranges));
}

Attribute RangesAttr::parse(AsmParser &parser, Type) {
  return parser.parseLSquare() ? RangesAttr() : parseRangesAfterBracket(parser);
}

void RangesAttr::print(AsmPrinter &printer) const {
  printer << "[";
  llvm::interleaveComma(getRanges(), printer,
                        [&](Range range) { printer << range.begin << ":" << range.end; });
  printer << "]";
}

LogicalResult RangesAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                 ArrayRef<Range> ranges) {
  int64_t end = 0;
  for (Range range : ranges) {
    if (range.begin < end || range.end <= range.begin)
      return emitError() << "ranges must ascend from 0 or more, and neither overlap nor be empty";
    end = range.end;
  }
  return success();
}

LogicalResult AxisAttr::verify(function_ref<InFlightDiagnostic()> emitError, int64_t units,
                               int64_t unitSize, int64_t heads, int64_t kvHeads,
                               std::optional<unsigned>) {
  if (units < 1 || unitSize < 1 || heads < 0 || kvHeads < 0 || heads % units || kvHeads % units)
    return emitError() << "an axis has positive sizes, and a whole number of heads in a unit";
  return success();
}

LogicalResult BlockAttr::verify(function_ref<InFlightDiagnostic()> emitError, BlockKind, Strategy,
                                ArrayRef<AxisAttr> axes, ArrayRef<SplitAttr> deals, StringAttr) {
  for (AxisAttr axis : axes)
    if (std::optional<unsigned> leader = axis.getLeader())
      if (*leader >= axes.size() || axes[*leader].getLeader() ||
          axes[*leader].getUnits() % axis.getUnits() != 0)
        return emitError() << "a leader is an axis of the block that follows none, and its units "
                              "are a multiple of its follower's";
  if (!deals.empty() && deals.size() != axes.size())
    return emitError() << "a block has an assignment for each axis, or none";
  return success();
}

LogicalResult CutAttr::verify(function_ref<InFlightDiagnostic()> emitError, unsigned,
                              ArrayRef<int64_t> axes, ArrayRef<int64_t> strides) {
  if (axes.size() != strides.size() || llvm::any_of(strides, [](int64_t s) { return s < 1; }))
    return emitError() << "a cut has a positive stride for each axis";
  return success();
}

} // namespace kerf
