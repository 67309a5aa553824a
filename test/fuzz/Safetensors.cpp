// The input is a safetensors file and, perhaps, an index that names it "a".
#include "Target.h"

#include "format/Checkpoint.h"

using namespace kerf;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) try {
  auto [tensors, index] = test::splitInput(data, size);
  const std::filesystem::path &folder = test::scratchFolder();
  writeFile(folder / "a", {tensors});
  writeFile(folder / "model.safetensors.index.json",
            {index.empty() ? R"({"weight_map": {"w": "a"}})" : index});
  Checkpoint checkpoint(folder);
  checkpoint.mainDType();
  for (const StoredTensor &tensor : readSafetensorsHeader(folder / "a")) {
    if (tensor.typeName == kStoredE4m3 && tensor.shape.size() >= 2)
      checkpoint.require({{tensor.name}, tensor.shape, false, BlockScaling{2, 2, "_scale_inv"}});
    else
      readTensor(tensor).convertedTo(tensor.dtype ? ScalarType::F32 : ScalarType::I64);
  }
  return 0;
} catch (const Error &error) {
  return test::refused(error.what());
}
