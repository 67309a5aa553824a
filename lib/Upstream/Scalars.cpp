#include "Scalars.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace kerf::upstream {
namespace {

using Scalars = SmallVector<Value, 3>;

Value zeroOf(ImplicitLocOpBuilder &b, Type type) {
  return arith::ConstantOp::create(b, b.getZeroAttr(type));
}

template <typename OfFloats, typename OfIntegers = OfFloats>
Value either(ImplicitLocOpBuilder &b, const Scalars &x) {
  if (isa<FloatType>(x[0].getType()))
    return OfFloats::create(b, TypeRange(x[0].getType()), x);
  return OfIntegers::create(b, TypeRange(x[0].getType()), x);
}

Value compareScalars(ImplicitLocOpBuilder &b, arith::CmpFPredicate ofFloats,
                     arith::CmpIPredicate ofIntegers, const Scalars &x) {
  if (isa<FloatType>(x[0].getType()))
    return arith::CmpFOp::create(b, ofFloats, x[0], x[1]);
  return arith::CmpIOp::create(b, ofIntegers, x[0], x[1]);
}

/// The operands are all f32, or all i64.
Value applyToAlike(ImplicitLocOpBuilder &b, Function function, const Scalars &x) {
  using Floats = arith::CmpFPredicate;
  using Integers = arith::CmpIPredicate;
  Type type = x[0].getType();
  auto apply = [&](Function other, const Scalars &y) { return applyToAlike(b, other, y); };
  switch (function) {
  case Function::Convert:
    return x[0];
  case Function::Neg:
    return type.isF32() ? arith::NegFOp::create(b, x[0])
                        : apply(Function::Sub, {zeroOf(b, type), x[0]});
  case Function::Abs:
    return either<math::AbsFOp, math::AbsIOp>(b, x);
  case Function::Floor:
    return type.isF32() ? either<math::FloorOp>(b, x) : x[0];
  case Function::Exp:
    return either<math::ExpOp>(b, x);
  case Function::Expm1:
    return either<math::ExpM1Op>(b, x);
  case Function::Log:
    return either<math::LogOp>(b, x);
  case Function::Log1p:
    return either<math::Log1pOp>(b, x);
  case Function::Sqrt:
    return either<math::SqrtOp>(b, x);
  case Function::Rsqrt:
    return either<math::RsqrtOp>(b, x);
  case Function::Sin:
    return either<math::SinOp>(b, x);
  case Function::Cos:
    return either<math::CosOp>(b, x);
  case Function::Erf:
    return either<math::ErfOp>(b, x);
  case Function::Add:
    return either<arith::AddFOp, arith::AddIOp>(b, x);
  case Function::Sub:
    return either<arith::SubFOp, arith::SubIOp>(b, x);
  case Function::Mul:
    return either<arith::MulFOp, arith::MulIOp>(b, x);
  case Function::Div:
    return either<arith::DivFOp>(b, x);
  case Function::FloorDiv: {
    Value even = apply(Function::Sub, {x[0], apply(Function::Rem, x)});
    Value quotient = either<arith::DivFOp, arith::DivSIOp>(b, {even, x[1]});
    return type.isF32() ? math::RoundEvenOp::create(b, quotient) : quotient;
  }
  case Function::Rem: {
    Value rest = either<arith::RemFOp, arith::RemSIOp>(b, x), zero = zeroOf(b, type);
    Value isBelow = apply(Function::Lt, {rest, zero});
    Value differs = arith::XOrIOp::create(b, isBelow, apply(Function::Lt, {x[1], zero}));
    differs = arith::AndIOp::create(b, differs, apply(Function::Ne, {rest, zero}));
    return arith::SelectOp::create(b, differs, apply(Function::Add, {rest, x[1]}), rest);
  }
  case Function::Pow:
    return either<math::PowFOp, math::IPowIOp>(b, x);
  case Function::Min:
    return either<arith::MinimumFOp, arith::MinSIOp>(b, x);
  case Function::Max:
    return either<arith::MaximumFOp, arith::MaxSIOp>(b, x);
  case Function::Eq:
    return compareScalars(b, Floats::OEQ, Integers::eq, x);
  case Function::Ne:
    return compareScalars(b, Floats::UNE, Integers::ne, x);
  case Function::Lt:
    return compareScalars(b, Floats::OLT, Integers::slt, x);
  case Function::Le:
    return compareScalars(b, Floats::OLE, Integers::sle, x);
  case Function::And:
    return either<arith::AndIOp>(b, x);
  case Function::Or:
    return either<arith::OrIOp>(b, x);
  case Function::Xor:
    return either<arith::XOrIOp>(b, x);
  case Function::Select:
    break;
  }
  llvm_unreachable("a selection's operands are not alike");
}

} // namespace

Value convertScalar(ImplicitLocOpBuilder &b, Value x, Type to) {
  Type from = x.getType();
  if (from == to)
    return x;
  if (to.isInteger(1))
    return applyToAlike(b, Function::Ne, {x, zeroOf(b, from)});
  if (isa<FloatType>(from) && isa<FloatType>(to))
    return from.isF32() ? Value(arith::TruncFOp::create(b, to, x))
                        : convertScalar(b, arith::ExtFOp::create(b, b.getF32Type(), x), to);
  if (from.isIndex() || to.isIndex())
    return arith::IndexCastOp::create(b, to, x);
  return convertScalarToDtype(b, b.getLoc(), x, to, /*isUnsignedCast=*/from.isInteger(1));
}

Value applyToScalars(ImplicitLocOpBuilder &b, Function function, ValueRange operands, Type to) {
  auto allIn = [&](ValueRange values, Type type) {
    return llvm::map_to_vector<3>(values, [&](Value x) { return convertScalar(b, x, type); });
  };
  if (function == Function::Convert)
    return convertScalar(b, operands[0], to);
  if (function == Function::Select) {
    Value holds = convertScalar(b, operands[0], b.getI1Type());
    Scalars both = allIn(operands.drop_front(), to);
    return arith::SelectOp::create(b, holds, both[0], both[1]);
  }
  bool isReal = isa<FloatType>(to) || llvm::any_of(operands.getTypes(), llvm::IsaPred<FloatType>);
  Scalars x = allIn(operands, isReal ? Type(b.getF32Type()) : b.getI64Type());
  return convertScalar(b, applyToAlike(b, function, x), to);
}

} // namespace kerf::upstream
