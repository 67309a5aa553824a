#include "Command.h"
#include "diff/Report.h"

#include "support/Output.h"

using namespace kerf;

int main(int argc, char **argv) {
  Command command("kerf-diff",
                  "Compares two traces of kerf-run, and names the first op that differs by more "
                  "than rounding explains. Exits with 0 if they agree.",
                  "kerf-diff tp1.trace tp3.trace --html diff.html");
  std::string first, second, page;
  std::optional<double> tolerance;
  command.add_option("A", first, "A folder that 'kerf-run --trace' wrote")->required();
  command.add_option("B", second, "Another, of any mesh, dtype or target")->required();
  command.add_option("--html", page, "Plot each op's error on a page")->type_name("FILE");
  command
      .add_option("--tolerance", tolerance,
                  "The relative error to allow in inputs and outputs (default: by rounding)")
      ->type_name("X");

  return command.run(argc, argv, [&] {
    if (tolerance && (!std::isfinite(*tolerance) || *tolerance < 0))
      fail(ErrorCode::InvalidArgument, "--tolerance must be a number of 0 or more, such as 1e-3");
    if (!page.empty())
      checkWritable(page);
    diff::Trace a(first), b(second);
    diff::Comparison comparison(a, b, tolerance);
    if (!page.empty())
      writeFile(page, {toPage(comparison)});
    std::cout << toTable(comparison);
    return comparison.finding ? 1 : 0;
  });
}
