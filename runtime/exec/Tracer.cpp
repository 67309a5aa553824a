#include "exec/Tracer.h"

#include "format/Program_generated.h"
#include "trace/Summary.h"

#include <fnmatch.h>
#include <numeric>

namespace kerf::runtime {
namespace {

using OrderedJson = nlohmann::ordered_json;

/// An empty filter lets everything through.
bool passes(const std::vector<int32_t> &filter, int32_t number) {
  return filter.empty() || std::ranges::count(filter, number) > 0;
}

/// A pattern also matches what lies under it: "layers.1" takes "layers.1.mlp", not "layers.10".
bool matches(const std::string &pattern, const std::string &op) {
  return pattern == op || ::fnmatch(pattern.c_str(), op.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), op.c_str(), 0) == 0;
}

std::string toLine(const OrderedJson &json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

std::vector<int32_t> copyOf(const int32_t *values, int32_t count) {
  return {values, values + count};
}

std::string describe(const TraceOptions &options, const Manifest &manifest, const Device &device) {
  std::vector<int32_t> ranks(manifest.mesh.ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::erase_if(ranks, [&](int32_t rank) { return !passes(options.ranks, rank); });
  return toLine({{"format", kTraceFormat},
                 {"version", kTraceVersion},
                 {"target", nameOf(manifest.target)},
                 {"dtype", nameOf(manifest.dtype)},
                 {"rounds_inputs", device.roundsToBf16() && manifest.dtype == DType::BF16},
                 {"mesh", toJson(manifest.mesh)},
                 {"ranks", ranks},
                 {"ops", options.ops},
                 {"fault", manifest.fault.empty() ? OrderedJson() : OrderedJson(manifest.fault)}});
}

void checkFilters(const TraceOptions &options, int ranks) {
  for (int32_t rank : options.ranks)
    if (rank < 0 || rank >= ranks)
      fail(ErrorCode::InvalidArgument, "rank ", rank,
           " cannot be traced: the bundle has ranks 0 to ", ranks - 1);
  for (int32_t step : options.steps)
    if (step < 0)
      fail(ErrorCode::InvalidArgument, "step ", step, " cannot be traced: steps count from 0");
}

} // namespace

void checkTrace(const TraceOptions &options, ProcessGroup &group, const fb::Program &program) {
  together(group, [&] {
    TraceFolder::check(options.folder);
    checkFilters(options, group.size);
  });
  std::vector<std::string> ops;
  for (const fb::Instruction *instruction : *program.instructions())
    if (instruction->operation_as_Probe() && instruction->name())
      ops.push_back(instruction->name()->str());
  std::string example = std::ranges::max(group.exchange(ops.empty() ? "" : ops[ops.size() / 2]));
  if (example.empty())
    fail(ErrorCode::InvalidFile, "the bundle has no op that can be traced");
  // Each stage has other ops.
  std::string found;
  for (const std::string &pattern : options.ops)
    found += std::ranges::any_of(ops, std::bind_front(matches, pattern)) ? '1' : '0';
  std::vector<std::string> all = group.exchange(found);
  together(group, [&] {
    for (size_t index = 0; index < found.size(); ++index)
      if (std::ranges::none_of(all, [&](const std::string &other) {
            return index < other.size() && other[index] == '1';
          }))
        fail(ErrorCode::InvalidArgument, "'", options.ops[index],
             "' matches no op to trace; their names are like ", example);
  });
}

Tracer::Tracer(TraceOptions given, const Manifest &manifest, const WeightSource &weights,
               ProcessGroup &group, Device &device)
    : options(std::move(given)), manifest(manifest), weights(weights), group(group),
      device(device) {}

void Tracer::openFiles() {
  TraceFolder &files = folder.emplace(options.folder, group);
  together(group, [&] {
    if (group.localRank == 0)
      files.add(kTraceHeaderFile).write(describe(options, manifest, device));
    if (group.rank == 0)
      steps = &files.add(kTraceStepsFile);
    if (!passes(options.ranks, group.rank))
      return;
    // A step's line in the index says that the rest is there, so that file is flushed last.
    if (options.values)
      values = &files.add(traceValuesFile(group.rank));
    records = &files.add(traceRecordsFile(group.rank));
    index = &files.add(traceIndexFile(group.rank));
  });
  files.begin();
}

void Tracer::beginStep(const StepView &next) {
  step = next;
  if (++stepNumber == 0)
    openFiles();
  isRecording = passes(options.steps, stepNumber) && passes(options.ranks, group.rank);
  if (group.rank != 0)
    return;
  // Also the steps that are not traced, since later ones depend on them through the cache.
  steps->write(toLine({{"step", stepNumber},
                       {"tokens", copyOf(step.tokens, step.rows)},
                       {"positions", copyOf(step.positions, step.rows)},
                       {"output_rows", copyOf(step.outputRows, step.outputs)}}));
  steps->flush();
}

void Tracer::endStep() {
  together(group, [&] {
    if (index)
      index->write(toLine({{"step", stepNumber}, {"records", recordCount}}));
    folder.value().flush();
  });
}

void Tracer::finish() {
  if (folder)
    folder->end();
}

void Tracer::readWeight(const fb::Parameter &weight, Summary &summary) const {
  constexpr int64_t kChunkElements = 1 << 20;
  auto type = static_cast<DType>(weight.type());
  int64_t width = summary.width();
  int64_t rowsAtOnce = std::max<int64_t>(kChunkElements / std::max<int64_t>(width, 1), 1);
  RowReader read = weights.reader(weight);
  std::vector<std::byte> stored(std::min(rowsAtOnce, summary.rows()) * width * sizeOf(type));
  std::vector<float> row(width);
  for (int64_t first = 0; first < summary.rows() && width > 0; first += rowsAtOnce) {
    int64_t count = std::min(rowsAtOnce, summary.rows() - first);
    if (weight.is_matrix())
      read(first, count, stored.data(), width);
    else
      read(0, width, stored.data(), 1);
    for (int64_t at = 0; at < count; ++at) {
      convert(type, &stored[at * width * sizeOf(type)], DType::F32, row.data(), width);
      summary.add(row);
    }
  }
}

std::vector<float> Tracer::readTokens(const Probe &probe, std::span<const int32_t> rows) const {
  std::vector<float> elements;
  const int32_t *ids = probe.stored->ids() == fb::Ids::Positions ? step.positions : step.tokens;
  if (probe.stored->buffer())
    downloadRows(device, probe.buffer, 0, std::ssize(rows), elements);
  else
    for (int32_t row : rows)
      elements.push_back(static_cast<float>(ids[row]));
  return elements;
}

void Tracer::record(const std::string &op, const Probe &probe, std::span<const int32_t> rows) {
  const fb::Probe &stored = *probe.stored;
  auto isOp = [&](const std::string &pattern) { return matches(pattern, op); };
  if (!isRecording || (!options.ops.empty() && std::ranges::none_of(options.ops, isOp)) ||
      (stored.weight() ? !weightsSeen.insert(&stored).second : rows.empty()))
    return;

  constexpr std::array kRoles{"input", "weight", "output"};
  const fb::Parameter *weight = stored.weight();
  DType type = weight ? static_cast<DType>(weight->type()) : probe.buffer.type;
  OrderedJson record = {{"step", stepNumber},
                        {"rank", group.rank},
                        {"op", op},
                        {"kind", stored.kind()->str()},
                        {"order", stored.order()},
                        {"role", kRoles.at(static_cast<size_t>(stored.role()))},
                        {"index", stored.index()},
                        {"name", stored.tensor()->str()},
                        {"dtype", weight || stored.buffer() ? nameOf(type) : "i32"}};
  Summary summary(*stored.part(), probe.buffer.rows(step), weight ? rowDimsOf(*weight) : 1, rows);
  std::vector<float> elements;
  if (weight) {
    readWeight(*weight, summary);
  } else {
    elements = readTokens(probe, rows);
    for (int64_t row = 0; row < summary.rows(); ++row)
      summary.add(std::span(elements).subspan(row * summary.width(), summary.width()));
  }
  summary.write(record);
  if (options.values && !weight) {
    record["values_offset"] = values->size();
    values->write(
        {reinterpret_cast<const char *>(elements.data()), elements.size() * sizeof(float)});
  }
  records->write(toLine(record));
  ++recordCount;
}

} // namespace kerf::runtime
