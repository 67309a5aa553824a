#include "trace/TraceFolder.h"

#include "format/Json.h"
#include "format/Trace.h"

#include <regex>

namespace fs = std::filesystem;

namespace kerf::runtime {
namespace {

void removeTrace(const fs::path &folder) {
  const std::regex own(R"(steps\.jsonl|rank-\d+\.(jsonl|index|f32))");
  for (const fs::directory_entry &entry : fs::directory_iterator(folder))
    if (std::regex_match(entry.path().filename().string(), own))
      fs::remove(entry.path());
}

} // namespace

TraceFolder::Stream::Stream(fs::path given) : path(std::move(given)), output(path) {
  writingTo(path, [&] { file.emplace(output.path()); });
}

void TraceFolder::Stream::write(std::string_view bytes) {
  constexpr size_t kBufferBytes = 1 << 16;
  if (pending.append(bytes).size() >= kBufferBytes)
    flush();
}

void TraceFolder::Stream::flush() {
  writingTo(path, [&] { file.value().append(pending); });
  written += std::ssize(pending);
  pending.clear();
}

void TraceFolder::check(const fs::path &folder) {
  removeAbandonedOutputs(folder);
  bool isTrace = fs::exists(folder / kTraceHeaderFile) &&
                 readJsonObject(folder / kTraceHeaderFile)["format"] == kTraceFormat;
  if (fs::exists(folder) && !isTrace && !(fs::is_directory(folder) && fs::is_empty(folder)))
    fail(ErrorCode::InvalidArgument, folder.string(),
         " exists and is not a trace; name a new or empty folder");
}

TraceFolder::TraceFolder(fs::path given, ProcessGroup &group)
    : folder(std::move(given)), group(group) {
  bool hasTrace = false;
  together(group, [&] {
    if (group.localRank != 0)
      return;
    writingTo(folder, [&] {
      check(folder);
      hasTrace = fs::exists(folder / kTraceHeaderFile);
      fs::create_directories(folder);
    });
  });
  isReplacing = std::ranges::count(group.exchange(hasTrace ? "yes" : "no"), "yes") > 0;
}

void TraceFolder::flush() { std::ranges::for_each(streams, &Stream::flush); }

void TraceFolder::begin() {
  together(group, [&] { flush(); });
  if (!isReplacing)
    commit();
}

void TraceFolder::end() {
  if (!isReplacing)
    return;
  together(group, [&] {
    for (Stream &stream : streams)
      writingTo(stream.path, [&] { stream.file.value().finish(); });
  });
  // Or a rank that only the earlier run traced would seem to belong to this one.
  together(group, [&] {
    if (group.localRank == 0)
      writingTo(folder, [&] { removeTrace(folder); });
  });
  commit();
}

void TraceFolder::commit() {
  together(group, [&] {
    for (Stream &stream : streams)
      stream.output.commit();
  });
}

} // namespace kerf::runtime
