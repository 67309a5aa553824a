#include "Command.h"
#include "Progress.h"

#include "format/Packed.h"

using namespace kerf;

int main(int argc, char **argv) {
  Command command("kerf-merge", "Turns a packed bundle back into a Hugging Face folder.",
                  "kerf-merge qwen.bundle -o Qwen2.5-7B");
  std::string bundle, folder;
  command.add_option("BUNDLE", bundle, "A folder that 'kerf-compile --pack' wrote")->required();
  command.add_option("-o", folder, "A new or empty folder")->type_name("FOLDER")->required();

  return command.run(argc, argv, [&] {
    for (const std::string &name : merge(bundle, folder, ProgressMeter("merging")))
      command.report("warning", name + " has changed since it was packed, or is damaged");
    return 0;
  });
}
