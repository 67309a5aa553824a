// Kernels' work on one element, which both devices compile. `Memory` loads and stores a float of
// any type.
#pragma once

#include "hal/Step.h"
#include "hal/TensorKernels.h"

#include <cfloat>
#include <cmath>

#ifdef __CUDACC__
#define KERF_PORTABLE __device__ inline
#else
#define KERF_PORTABLE inline
#endif

namespace kerf::runtime::portable {

/// A step has `singles + chunks` requests.
KERF_PORTABLE Chunk rowsOfRequest(const StepView &step, int request) {
  return request < step.singles ? Chunk{request, 1} : step.chunkList[request - step.singles];
}

KERF_PORTABLE const Adjustment *adjustmentsOf(const Sampling &how, const StepView &step) {
  return reinterpret_cast<const Adjustment *>(step.pages + how.firstAdjustment);
}

KERF_PORTABLE bool isAdjusted(const Sampling &how) {
  return how.adjustments > 0 || how.firstMaskWord >= 0;
}

KERF_PORTABLE bool allows(const Sampling &how, const StepView &step, int token) {
  return how.firstMaskWord < 0 || (step.pages[how.firstMaskWord + token / 32] >> token % 32 & 1);
}

/// A finite logit stays finite, so that a ban is not taken for an overflow. It also stays above
/// what a mask gives, so that bans cannot force a token that the mask forbids.
KERF_PORTABLE float adjust(float logit, const Adjustment &change, const Sampling &how) {
  logit += change.bias;
  if (change.generated >= 0)
    logit = logit < 0 ? logit * how.repetitionPenalty : logit / how.repetitionPenalty;
  if (change.generated > 0)
    logit -= how.presencePenalty + how.frequencyPenalty * static_cast<float>(change.generated);
  return fminf(fmaxf(logit, -FLT_MAX / 2), FLT_MAX);
}

struct Place {
  KERF_PORTABLE Place(const Extents &extents, int64_t number) : dims(extents.dims) {
    for (int dim = dims - 1; dim >= 0; number /= extents.sizes[dim--])
      indices[dim] = number % extents.sizes[dim];
  }

  KERF_PORTABLE int64_t offsetIn(const Strided &tensor) const {
    int64_t offset = 0;
    for (int dim = 0; dim < dims; ++dim)
      offset += indices[dim] * tensor.strides[dim];
    return offset;
  }

  int dims;
  int64_t indices[kMaxKernelDims] = {};
};

template <typename T, typename Memory>
KERF_PORTABLE T read(const Strided &tensor, int64_t offset) {
  if (tensor.type == ScalarType::I32)
    return static_cast<T>(reinterpret_cast<int32_t *>(tensor.data)[offset]);
  if (tensor.type == ScalarType::I64)
    return static_cast<T>(tensor.data ? reinterpret_cast<int64_t *>(tensor.data)[offset]
                                      : tensor.integer);
  return static_cast<T>(tensor.data ? Memory::load(tensor.data, tensor.type, offset) : tensor.real);
}

template <typename Memory>
KERF_PORTABLE void write(const Strided &tensor, int64_t offset, int64_t value) {
  reinterpret_cast<int64_t *>(tensor.data)[offset] = value;
}

template <typename Memory>
KERF_PORTABLE void write(const Strided &tensor, int64_t offset, float value) {
  if (tensor.type == ScalarType::I64)
    write<Memory>(tensor, offset, fabsf(value) < 0x1p63F ? static_cast<int64_t>(value) : INT64_MIN);
  else
    Memory::store(tensor.data, tensor.type, offset, value);
}

/// NaN wins, as in PyTorch.
template <typename T>
KERF_PORTABLE T extreme(bool largest, T a, T b) {
  return (largest ? a > b : a < b) || a != a ? a : b; // NOLINT(misc-redundant-expression)
}

/// The functions that are written alike for floats and integers.
template <typename T>
KERF_PORTABLE T compare(MapFunction function, const T *x) {
  using enum MapFunction;
  if (function == Min || function == Max)
    return extreme(function == Max, x[0], x[1]);
  if (function == Eq || function == Ne)
    return (x[0] == x[1]) == (function == Eq);
  if (function == Lt || function == Le)
    return function == Lt ? x[0] < x[1] : x[0] <= x[1];
  return function != Select ? x[0] : x[0] != 0 ? x[1] : x[2];
}

KERF_PORTABLE float remainderOf(float a, float b) {
  float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

KERF_PORTABLE float sigmoidOf(float x) { return 1 / (1 + expf(-x)); }

// clang-format off
KERF_PORTABLE float apply(MapFunction function, const float *x, const FaultFlag &) {
  switch (function) {
  case MapFunction::Neg: return -x[0];
  case MapFunction::Abs: return fabsf(x[0]);
  case MapFunction::Floor: return floorf(x[0]);
  case MapFunction::Exp: return expf(x[0]);
  case MapFunction::Expm1: return expm1f(x[0]);
  case MapFunction::Log: return logf(x[0]);
  case MapFunction::Log1p: return log1pf(x[0]);
  case MapFunction::Sqrt: return sqrtf(x[0]);
  case MapFunction::Rsqrt: return 1 / sqrtf(x[0]);
  case MapFunction::Sin: return sinf(x[0]);
  case MapFunction::Cos: return cosf(x[0]);
  case MapFunction::Erf: return erff(x[0]);
  case MapFunction::Add: return x[0] + x[1];
  case MapFunction::Sub: return x[0] - x[1];
  case MapFunction::Mul: return x[0] * x[1];
  case MapFunction::Div: return x[0] / x[1];
  case MapFunction::FloorDiv: return x[1] == 0 ? x[0] / x[1] : rintf((x[0] - remainderOf(x[0], x[1])) / x[1]);
  case MapFunction::Rem: return remainderOf(x[0], x[1]);
  case MapFunction::Pow: return x[1] == 2 ? x[0] * x[0] : powf(x[0], x[1]);
  case MapFunction::Silu: return x[0] * sigmoidOf(x[0]);
  case MapFunction::Gelu: return 0.5F * x[0] * erfcf(-0.70710678F * x[0]);
  case MapFunction::GeluTanh: return x[0] * sigmoidOf(x[0] * (1.5957691216F + 0.0713548163F * x[0] * x[0]));
  case MapFunction::Relu: return x[0] < 0 ? 0 : x[0];
  case MapFunction::Tanh: return tanhf(x[0]);
  case MapFunction::Sigmoid: return sigmoidOf(x[0]);
  default: return compare(function, x);
  }
}
// clang-format on

KERF_PORTABLE void raise(const FaultFlag &fault, int64_t value = 0) {
  if (fault.word[0] == 0) {
    fault.word[1] = value;
    fault.word[0] = fault.code;
  }
}

KERF_PORTABLE int64_t divide(bool wantsRest, int64_t a, int64_t b, const FaultFlag &fault) {
  if (b == 0 || (b == -1 && a == INT64_MIN)) {
    raise(fault);
    return 0;
  }
  bool roundedUp = a % b != 0 && (a < 0) != (b < 0);
  return wantsRest ? a % b + (roundedUp ? b : 0) : a / b - roundedUp;
}

KERF_PORTABLE uint64_t power(uint64_t base, int64_t exponent) {
  uint64_t result = exponent >= 0 || base == 1 || base == UINT64_MAX;
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits /= 2, base *= base)
    result *= bits % 2 ? base : 1;
  return result;
}

// clang-format off
KERF_PORTABLE int64_t apply(MapFunction function, const int64_t *x, const FaultFlag &fault) {
  auto a = static_cast<uint64_t>(x[0]), b = static_cast<uint64_t>(x[1]); // These may wrap round.
  switch (function) {
  case MapFunction::Neg: return static_cast<int64_t>(0 - a);
  case MapFunction::Abs: return static_cast<int64_t>(x[0] < 0 ? 0 - a : a);
  case MapFunction::Add: return static_cast<int64_t>(a + b);
  case MapFunction::Sub: return static_cast<int64_t>(a - b);
  case MapFunction::Mul: return static_cast<int64_t>(a * b);
  case MapFunction::FloorDiv: return divide(false, x[0], x[1], fault);
  case MapFunction::Rem: return divide(true, x[0], x[1], fault);
  case MapFunction::Pow: return static_cast<int64_t>(power(a, x[1]));
  case MapFunction::And: return x[0] & x[1];
  case MapFunction::Or: return x[0] | x[1];
  case MapFunction::Xor: return x[0] ^ x[1];
  default: return compare(function, x);
  }
}
// clang-format on

// Each `run` takes `count` places from `place` on, along the last dimension.

template <typename Memory>
KERF_PORTABLE void run(const Map &op, const Place &place, int64_t count) {
  int last = place.dims - 1;
  int64_t starts[3] = {}, to = place.offsetIn(op.out);
  for (int input = 0; input < op.count; ++input)
    starts[input] = place.offsetIn(op.in[input]);
  for (int64_t step = 0; step < count; ++step) {
    int64_t x[3] = {};
    for (int input = 0; input < op.count; ++input)
      x[input] =
          read<int64_t, Memory>(op.in[input], starts[input] + step * op.in[input].strides[last]);
    write<Memory>(op.out, to + step * op.out.strides[last], apply(op.function, x, op.fault));
  }
}

template <typename Memory>
KERF_PORTABLE void run(const Check &op, Place place, int64_t count) {
  for (; count > 0; --count, ++place.indices[place.dims - 1])
    if (auto value = read<int64_t, Memory>(op.in, place.offsetIn(op.in));
        value < op.least || value > op.most)
      raise(op.fault, value);
}

template <typename T, typename Memory>
KERF_PORTABLE void runAs(const Gather &op, Place place, int64_t count) {
  for (; count > 0; --count, ++place.indices[place.dims - 1]) {
    int64_t from = place.offsetIn(op.in);
    bool exists = true;
    for (int number = 0; number < op.count; ++number) {
      const Gather::Index &index = op.indices[number];
      auto at = read<int64_t, Memory>(index.values, place.offsetIn(index.values));
      if (at < 0)
        at += index.size;
      exists &= at >= 0 && at < index.size;
      from += exists ? at * index.stride : 0;
    }
    if (!exists)
      raise(op.fault);
    write<Memory>(op.out, place.offsetIn(op.out), exists ? read<T, Memory>(op.in, from) : T(0));
  }
}

template <typename T, typename Memory>
KERF_PORTABLE void runAs(const Scan &op, Place place, int64_t count) {
  using Kind = Scan::Kind;
  using Sum = std::conditional_t<std::is_same_v<T, float>, double, uint64_t>;
  for (; count > 0; --count, ++place.indices[place.dims - 1]) {
    int64_t from = place.offsetIn(op.in), to = place.offsetIn(op.out);
    auto at = [&](int64_t step) { return read<T, Memory>(op.in, from + step * op.inStep); };
    T peak = 0;
    Sum sum = 0;
    for (int64_t step = 0; step < op.length; ++step) {
      peak = step == 0 ? at(step) : extreme(op.kind != Kind::Min, peak, at(step));
      sum += at(step);
      if (op.kind == Kind::Cumsum)
        write<Memory>(op.out, to + step * op.outStep, static_cast<T>(sum));
    }
    if (op.kind == Kind::Softmax) {
      double expSum = 0;
      for (int64_t step = 0; step < op.length; ++step)
        expSum += expf(at(step) - peak);
      for (int64_t step = 0; step < op.length; ++step)
        write<Memory>(op.out, to + step * op.outStep,
                      expf(at(step) - peak) / static_cast<float>(expSum));
    } else if (op.kind == Kind::Mean) {
      write<Memory>(op.out, to, static_cast<float>(static_cast<double>(sum) / op.length));
    } else if (op.kind != Kind::Cumsum) {
      write<Memory>(op.out, to, op.kind == Kind::Sum ? static_cast<T>(sum) : peak);
    }
  }
}

template <typename T, typename Memory>
KERF_PORTABLE void runAs(const Scatter &op, Place place, int64_t count) {
  for (; count > 0; --count, ++place.indices[place.dims - 1]) {
    int64_t from = place.offsetIn(op.in), to = place.offsetIn(op.out);
    for (int64_t step = 0; step < op.length; ++step)
      write<Memory>(op.out, to + step * op.outStep, T(0));
    for (int64_t step = 0, first = place.offsetIn(op.indices); step < op.count; ++step) {
      auto index = read<int64_t, Memory>(op.indices, first + step * op.indexStep);
      if (index < 0 || index >= op.length) {
        raise(op.fault);
        continue;
      }
      int64_t at = to + index * op.outStep;
      write<Memory>(op.out, at,
                    read<T, Memory>(op.out, at) + read<T, Memory>(op.in, from + step * op.inStep));
    }
  }
}

/// An element of a TopK. One with the index -1 is none, and goes after all others.
struct Candidate {
  KERF_PORTABLE bool precedes(const Candidate &other) const {
    if (index < 0 || other.index < 0)
      return index >= 0;
    bool isNan = value != value,
         isOtherNan = other.value != other.value; // NOLINT(misc-redundant-expression)
    if (isNan != isOtherNan)
      return isNan;
    return isNan || value == other.value ? index < other.index : value > other.value;
  }

  float value = 0;
  int32_t index = -1;
};

/// Of every `every`-th element from `first` on, the best that goes after `last`, if that is one.
template <typename Memory>
KERF_PORTABLE Candidate nextBest(const TopK &op, int64_t from, Candidate last, int first,
                                 int every) {
  Candidate best;
  for (int index = first; index < op.length; index += every) {
    Candidate own{read<float, Memory>(op.in, from + index * op.inStep), index};
    if (own.precedes(best) && (last.index < 0 || last.precedes(own)))
      best = own;
  }
  return best;
}

template <typename Memory, typename AnyKernel>
KERF_PORTABLE void run(const AnyKernel &op, const Place &place, int64_t count) {
  if (op.out.type == ScalarType::I64)
    runAs<int64_t, Memory>(op, place, count);
  else
    runAs<float, Memory>(op, place, count);
}

template <typename Memory>
KERF_PORTABLE void run(const TopK &op, Place place, int64_t count) {
  for (; count > 0; --count, ++place.indices[place.dims - 1]) {
    Candidate last;
    for (int64_t taken = 0; taken < op.count; ++taken) {
      last = nextBest<Memory>(op, place.offsetIn(op.in), last, 0, 1);
      write<Memory>(op.out, place.offsetIn(op.out) + taken * op.outStep, int64_t{last.index});
    }
  }
}

template <typename Memory>
KERF_PORTABLE void run(const Dot &op, Place place, int64_t count) {
  for (; count > 0; --count, ++place.indices[place.dims - 1]) {
    int64_t left = place.offsetIn(op.left), right = place.offsetIn(op.right);
    float sum = 0;
    for (int64_t step = 0; step < op.depth; ++step)
      sum += read<float, Memory>(op.left, left + step * op.leftStep) *
             read<float, Memory>(op.right, right + step * op.rightStep);
    write<Memory>(op.out, place.offsetIn(op.out), sum);
  }
}

/// Where one query of a DenseAttention finds its operands.
struct Query {
  KERF_PORTABLE Query(const DenseAttention &op, const Place &place)
      : query(place.offsetIn(op.query)), key(place.offsetIn(op.key)),
        value(place.offsetIn(op.value)), mask(place.offsetIn(op.mask)),
        bias(place.offsetIn(op.bias)), out(place.offsetIn(op.out)), keys(op.keys) {
    int64_t kvHead = (place.indices[place.dims - 2] + op.headOffset) / op.groupSize;
    key += kvHead * op.keyHeadStep;
    value += kvHead * op.valueHeadStep;
    if (op.isCausal && place.indices[place.dims - 1] < keys)
      keys = place.indices[place.dims - 1] + 1;
  }

  template <typename Memory>
  KERF_PORTABLE bool keeps(const DenseAttention &op, int64_t index) const {
    return read<int64_t, Memory>(op.mask, mask + index * op.maskStep) != 0;
  }

  template <typename Memory>
  KERF_PORTABLE float biasAt(const DenseAttention &op, int64_t index) const {
    return read<float, Memory>(op.bias, bias + index * op.biasStep);
  }

  int64_t query, key, value, mask, bias, out, keys;
};

} // namespace kerf::runtime::portable
