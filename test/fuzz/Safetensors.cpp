// The input is a safetensors file and, perhaps, an index that names it "a".
#include "Target.h"

#include "format/Checkpoint.h"

using namespace kerf;

namespace {

/// As the layout that has codes of its type.
void readCodes(const Checkpoint &checkpoint, const StoredTensor &tensor) {
  Encoding encoding{CodeType::E4M3, {2, 2}, "_scale_inv"};
  WeightSpec spec{{tensor.name}, tensor.shape};
  if (tensor.name.ends_with(".qweight")) {
    encoding = {CodeType::Int4, {1, 8}, "scales", Encoding::Layout::Gptq,
                ScaleType::F16, true,   true};
    spec = {{tensor.name}, {tensor.shape[1], std::min<int64_t>(tensor.shape[0], INT32_MAX) * 8}};
  }
  spec.encoding = encoding;
  StoredWeight tensors = checkpoint.require(spec).front();
  if (tensor.bytes > 0)
    CodeReader(encoding, spec.shape)
        .read(tensors, {0, {}, encoding.sidesOf(spec.shape)})
        .values(encoding.codes);
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) try {
  auto [tensors, index] = test::splitInput(data, size);
  const std::filesystem::path &folder = test::scratchFolder();
  writeFile(folder / "a", {tensors});
  writeFile(folder / "model.safetensors.index.json",
            {index.empty() ? R"({"weight_map": {"w": "a"}})" : index});
  Checkpoint checkpoint(folder);
  checkpoint.mainDType();
  for (const StoredTensor &tensor : readSafetensorsHeader(folder / "a")) {
    if (!tensor.dtype && tensor.shape.size() == 2 && tensor.typeName != "I64")
      readCodes(checkpoint, tensor);
    else
      readTensor(tensor).convertedTo(tensor.dtype ? ScalarType::F32 : ScalarType::I64);
  }
  return 0;
} catch (const Error &error) {
  return test::refused(error.what());
}
