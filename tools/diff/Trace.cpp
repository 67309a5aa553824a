#include "Trace.h"

#include "format/Bundle.h"
#include "format/Json.h"

#include <algorithm>
#include <cmath>
#include <fstream>

namespace fs = std::filesystem;

namespace kerf::diff {
namespace {

/// Far above any tensor's, and far below an overflow.
constexpr double kMaxElements = 0x1p44;

void require(bool holds, const char *what) {
  if (!holds)
    throw std::invalid_argument(what);
}

/// Runs `read`, and turns what a wrong key or type throws into an error that names `origin`.
template <typename Read>
void readingFrom(const std::string &origin, const Read &read) {
  try {
    read();
  } catch (const Json::exception &error) {
    std::string_view text = error.what();
    fail(ErrorCode::InvalidFile, origin, " is damaged: ", text.substr(text.find(']') + 2));
  } catch (const std::invalid_argument &error) {
    fail(ErrorCode::InvalidFile, origin, " is damaged: ", error.what());
  }
}

/// Reads the first `most` lines that are not blank, and returns how many there were.
template <typename Read>
int64_t forEachLine(const fs::path &path, int64_t most, const Read &read) {
  File checked(path);
  std::ifstream lines(path);
  int64_t number = 0, count = 0;
  for (std::string line; count < most && std::getline(lines, line);) {
    std::string origin = cat(path.string(), ":", ++number);
    if (line.find_first_not_of(" \t\r") == std::string::npos)
      continue;
    readingFrom(origin, [&] { read(parseJsonObject(line, origin)); });
    ++count;
  }
  return count;
}

double sizeOf(const Ranges &ranges) {
  double size = 0;
  for (auto [begin, end] : ranges)
    size += static_cast<double>(end - begin);
  return size;
}

double sizeOf(const std::vector<Ranges> &box) {
  double size = 1;
  for (const Ranges &ranges : box)
    size *= sizeOf(ranges);
  return size;
}

Ranges readRanges(const Json &json, int64_t limit) {
  auto ranges = json.get<Ranges>();
  int64_t reached = 0;
  for (auto [begin, end] : ranges) {
    require(reached <= begin && begin <= end && end <= limit, "a range lies outside its tensor");
    reached = end;
  }
  return ranges;
}

std::vector<Ranges> readBox(const Json &json, const std::vector<int64_t> &shape) {
  require(json.size() == shape.size(), "the ranges do not match the shape");
  std::vector<Ranges> box(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim)
    box[dim] = readRanges(json.at(dim), shape[dim]);
  return box;
}

std::vector<Ranges> everything(const std::vector<int64_t> &shape) {
  std::vector<Ranges> box;
  box.reserve(shape.size());
  for (int64_t size : shape)
    box.push_back({{0, size}});
  return box;
}

Role readRole(const std::string &name) {
  require(name == "input" || name == "weight" || name == "output", "the role is unknown");
  return name == "input" ? Role::Input : name == "weight" ? Role::Weight : Role::Output;
}

void addRecord(Tensor &tensor, const Json &record, int rank, std::shared_ptr<const File> values) {
  auto shape = record.at("global_shape").get<std::vector<int64_t>>();
  require(tensor.parts.empty() || shape == tensor.shape, "the ranks disagree on a shape");
  require(std::ranges::all_of(shape, [](int64_t size) { return size >= 0; }) &&
              sizeOf(everything(shape)) <= kMaxElements,
          "a shape is out of range");
  tensor.shape = shape;
  tensor.name = record.at("name");
  tensor.dtype = record.at("dtype");
  Tensor::Part part{rank, readBox(record.at("ranges"), shape), std::nullopt, std::move(values),
                    record.value("values_offset", int64_t{0})};
  if (record.contains("terms")) {
    tensor.termCount = record.at("term_count");
    part.terms = readRanges(record.at("terms"), tensor.termCount);
  }
  for (const Json &piece : record.at("pieces"))
    tensor.addPiece(part, readBox(piece.at("ranges"), shape), piece.at("sketch"));
  tensor.hasNan |= record.at("nan").get<int64_t>() > 0;
  tensor.hasInfinity |= record.at("inf").get<int64_t>() > 0;
  if (!record.at("mean").is_null()) {
    double rootMeanSquare =
        std::hypot(record.at("mean").get<double>(), record.at("std").get<double>());
    tensor.partNorm = std::max(tensor.partNorm, rootMeanSquare * std::sqrt(sizeOf(part.ranges)));
  }
  tensor.partNorm = std::max(tensor.partNorm, record.value("least_norm", 0.0));
  tensor.parts.push_back(std::move(part));
}

/// The row-major positions of a box's elements.
std::vector<int64_t> positionsOf(const std::vector<Ranges> &box,
                                 const std::vector<int64_t> &shape) {
  std::vector<int64_t> positions{0};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    std::vector<int64_t> next;
    for (int64_t outer : positions)
      for (auto [begin, end] : box[dim])
        for (int64_t index = begin; index < end; ++index)
          next.push_back(outer * shape[dim] + index);
    positions = std::move(next);
  }
  return positions;
}

} // namespace

double distance(const Sketch &first, const Sketch &second) {
  double squares = 0;
  for (size_t index = 0; index < first.size(); ++index)
    squares += std::pow(first[index] - second[index], 2);
  return std::sqrt(squares);
}

void Tensor::addPiece(const Part &part, std::vector<Ranges> ranges, const Sketch &piece) {
  auto [first, isNew] = pieces.try_emplace({std::move(ranges), part.terms}, part.rank, piece);
  if (isNew)
    std::ranges::transform(sketch, piece, sketch.begin(), std::plus());
  if (double apart = distance(first->second.second, piece); apart > copyDistance) {
    copyDistance = apart;
    copyRanks = {first->second.first, part.rank};
  }
}

bool Tensor::isComplete() const {
  // Different pieces never overlap, so it is enough to count.
  long double covered = 0;
  for (const auto &[id, copy] : pieces)
    covered +=
        static_cast<long double>(sizeOf(id.first)) * (id.second ? sizeOf(*id.second) : termCount);
  return covered == static_cast<long double>(sizeOf(everything(shape))) * termCount;
}

bool Tensor::coversSameAs(const Tensor &other) const {
  auto id = [](const auto &piece) -> const PieceId & { return piece.first; };
  return (isComplete() && other.isComplete()) ||
         std::ranges::equal(pieces, other.pieces, {}, id, id);
}

bool Tensor::hasValues() const {
  return std::ranges::all_of(parts, [](const Part &part) { return part.values != nullptr; });
}

std::vector<float> Tensor::readValues() const {
  std::map<std::optional<Ranges>, std::vector<const Part *>> byTerms;
  for (const Part &part : parts)
    byTerms[part.terms].push_back(&part);
  std::vector<float> sum(static_cast<size_t>(sizeOf(everything(shape))));
  for (const auto &[terms, alike] : byTerms) {
    std::vector<bool> isAdded(sum.size());
    for (const Part *part : alike) {
      std::vector<int64_t> positions = positionsOf(part->ranges, shape);
      std::vector<float> local(positions.size());
      part->values->read(part->valuesOffset, local.data(),
                         std::ssize(local) * int64_t{sizeof(float)});
      for (size_t index = 0; index < local.size(); ++index) {
        sum[positions[index]] += isAdded[positions[index]] ? 0 : local[index];
        isAdded[positions[index]] = true;
      }
    }
  }
  return sum;
}

Trace::Trace(const fs::path &folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored))
    fail(ErrorCode::NotFound, "the trace ", folder.string(), " does not exist");
  fs::path headerFile = folder / kTraceHeaderFile;
  Json header = fs::exists(headerFile, ignored) ? readJsonObject(headerFile) : Json();
  if (header["format"] != kTraceFormat)
    fail(ErrorCode::InvalidFile, folder.string(), " is not a trace: it has no ", kTraceHeaderFile,
         " of Kerf's. Make one with 'kerf-run BUNDLE --trace DIR'");
  std::vector<int> ranks;
  readingFrom(headerFile.string(), [&] {
    if (auto version = header.at("version").get<int64_t>(); version > kTraceVersion)
      fail(ErrorCode::InvalidFile, headerFile.string(), " has format version ", version,
           ", and this Kerf reads up to ", kTraceVersion, "; upgrade Kerf");
    dtype = header.at("dtype");
    roundsInputs = header.value("rounds_inputs", false);
    require(parseDType(dtype).has_value(), "the dtype is unknown");
    std::optional<Mesh> mesh = readMesh(header.at("mesh"));
    require(mesh.has_value(), "the mesh is not valid");
    title = cat(folder.string(), " (", mesh->str(), ", ", dtype, ", ",
                header.at("target").get<std::string>(), ")");
    header.at("ranks").get_to(ranks);
    hasAllRanks = mesh->ranks() == std::ssize(ranks);
    hasAllOps = header.at("ops").empty();
    fault = header.at("fault").is_null() ? "" : header.at("fault").get<std::string>();
  });

  forEachLine(folder / kTraceStepsFile, INT64_MAX, [&](const Json &line) {
    require(line.at("step") == steps.size(), "the steps do not count up from 0");
    steps.push_back({line.at("tokens"), line.at("positions"), line.at("output_rows"), {}});
  });
  std::map<int, std::vector<int64_t>> counts;
  for (int rank : ranks) {
    forEachLine(folder / traceIndexFile(rank), INT64_MAX,
                [&](const Json &line) { counts[rank].push_back(line.at("records")); });
    wasCutOff |= counts[rank].size() < steps.size();
    steps.resize(std::min(steps.size(), counts[rank].size()));
  }
  if (steps.empty())
    fail(ErrorCode::InvalidFile, folder.string(),
         " has no whole step: its run ended within the first");
  for (int rank : ranks)
    readRecords(folder, rank, counts[rank][steps.size() - 1]);
}

void Trace::readRecords(const fs::path &folder, int rank, int64_t count) {
  std::shared_ptr<const File> values;
  fs::path file = folder / traceRecordsFile(rank);
  int64_t found = forEachLine(file, count, [&](const Json &record) {
    bool hasValues = record.contains("values_offset");
    if (hasValues && !values)
      values = std::make_shared<File>(folder / traceValuesFile(rank));
    auto step = record.at("step").get<size_t>();
    require(step < steps.size(), "its step is not in steps.jsonl");
    Slot slot{readRole(record.at("role")), record.at("index")};
    Op &op = (slot.role == Role::Weight ? weights
                                        : steps[step].ops)[{record.at("op"), record.at("kind")}];
    op.order = record.at("order");
    addRecord(op.tensors[slot], record, rank, hasValues ? values : nullptr);
  });
  if (found < count)
    fail(ErrorCode::InvalidFile, file.string(), " is cut short: it has ", found, " of its ", count,
         " records");
}

} // namespace kerf::diff
