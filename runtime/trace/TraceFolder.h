// One rank's files of a trace folder. They replace an earlier trace only once the run has ended.
#pragma once

#include "hal/ProcessGroup.h"
#include "support/File.h"
#include "support/Output.h"

#include <list>
#include <optional>

namespace kerf::runtime {

class TraceFolder {
public:
  /// A file that is written in pieces.
  class Stream {
  public:
    explicit Stream(std::filesystem::path path);

    void write(std::string_view bytes);
    void flush();
    int64_t size() const { return written + std::ssize(pending); }

  private:
    friend TraceFolder;

    std::filesystem::path path;
    Output output;
    std::optional<OutputFile> file;
    std::string pending;
    int64_t written = 0;
  };

  /// Refuses a folder that is neither empty nor a trace.
  static void check(const std::filesystem::path &folder);

  /// All ranks call it.
  TraceFolder(std::filesystem::path folder, ProcessGroup &group);

  Stream &add(const std::string &name) { return streams.emplace_back(folder / name); }
  void flush();
  /// All ranks call it once they have added their files. In a folder without a trace, the files
  /// appear now, so that a run that is killed leaves its steps so far.
  void begin();
  /// All ranks call it after the last step of a run that did not fail.
  void end();

private:
  void commit();

  std::filesystem::path folder;
  ProcessGroup &group;
  bool isReplacing = false;
  std::list<Stream> streams;
};

} // namespace kerf::runtime
