#include "format/Unread.h"

#include "support/Error.h"

#include <algorithm>
#include <array>

namespace kerf {
namespace {

constexpr std::array<std::string_view, 4> kScaleSuffixes{"_scale_inv", "_scale", "_scale_2",
                                                         "_global_scale"};

bool endsWithAny(std::string_view name, std::initializer_list<const char *> endings) {
  return std::ranges::any_of(endings, [&](const char *ending) { return name.ends_with(ending); });
}

/// AWQ and SmoothQuant fold most of theirs into weights, and store those that must be applied.
bool scalesActivations(std::string_view name) {
  return endsWithAny(name, {".act.scales", ".activation_fn.scales", ".pre_quant_scale"});
}

/// These serve to quantise activations and the cache, which Kerf keeps wide, or repeat a shape.
bool isSpare(std::string_view name) {
  return endsWithAny(name, {".input_scale", ".input_zero_point", ".input_global_scale",
                            ".input_scale_ub", "activation_scale", ".output_scale", ".k_scale",
                            ".v_scale", ".kv_scale", ".weight_shape", ".weight_zero_point"});
}

bool isAdapter(std::string_view name) { return name.find(".lora_") != std::string_view::npos; }

bool isClassifier(std::string_view name) {
  return std::ranges::any_of(std::array{"score.", "classifier.", "qa_outputs."},
                             [&](const char *head) { return name.starts_with(head); });
}

/// Old versions of transformers saved these masks and tables, which follow from the config.
bool isDerived(std::string_view name) {
  return endsWithAny(name,
                     {"rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias"});
}

/// The outermost module around `name` of which nothing is read, or `name` itself.
std::string unreadModuleOf(const std::string &name, const std::set<std::string> &read) {
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    std::string module = name.substr(0, dot + 1);
    if (auto next = read.lower_bound(module); next == read.end() || !next->starts_with(module))
      return module + "*";
  }
  return name;
}

} // namespace

void addNamesOf(const WeightSpec &weight, std::set<std::string> &names) {
  std::vector<Field> fields = weight.fields();
  if (!fields.empty() && weight.encoding)
    fields.push_back(groupsField(*weight.encoding));
  for (int64_t index = 0; index < (weight.isStacked ? weight.shape[0] : 1); ++index) {
    for (const std::string &name : weight.names) {
      const std::string &own =
          *names.insert(weight.isStacked ? nameInStack(name, index) : name).first;
      for (const Field &field : fields)
        names.insert(field.nameFor(own));
    }
  }
}

void refuseAdapter(const std::filesystem::path &folder) {
  for (const char *file : {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"})
    if (isListed(folder / file))
      fail(ErrorCode::InvalidFile, (folder / file).string(),
           " belongs to an adapter, which Kerf does not apply. Merge it into the base model with "
           "PEFT's merge_and_unload or, to run the weights as they are, move it away");
}

std::vector<const StoredTensor *> findEssential(const Checkpoint &checkpoint) {
  std::vector<const StoredTensor *> essential;
  for (const auto &[name, tensor] : checkpoint.all()) {
    auto scalesAWeight = [&](std::string_view suffix) {
      return name.ends_with(suffix) &&
             checkpoint.all().contains(name.substr(0, name.size() - suffix.size()));
    };
    if (isAdapter(name) || isClassifier(name) || scalesActivations(name) ||
        std::ranges::any_of(kScaleSuffixes, scalesAWeight))
      essential.push_back(&tensor);
  }
  return essential;
}

void refuseUnread(const StoredTensor &tensor) {
  fail(ErrorCode::InvalidFile, tensor.file->path().string(), ": ", tensor.name,
       isAdapter(tensor.name)
           ? " belongs to an adapter, which Kerf does not apply; merge it into the weights with "
             "PEFT's merge_and_unload"
       : isClassifier(tensor.name)
           ? " is the head of a classifier, and Kerf would generate text without it; run a "
             "classifier with kerf.shard"
           : " holds scales that the model does not apply; a quantised checkpoint needs a "
             "quantization_config that describes all of them");
}

std::string describeUnread(const Checkpoint &checkpoint, const std::set<std::string> &read) {
  constexpr size_t kMostShown = 12;
  // Names that differ only in their numbers stand once.
  std::map<std::string, std::set<std::string>> alike;
  for (const auto &[name, tensor] : checkpoint.all()) {
    if (read.contains(name) || isDerived(name) || isSpare(name))
      continue;
    std::string module = unreadModuleOf(name, read), pattern = module;
    std::erase_if(pattern, [](unsigned char letter) { return std::isdigit(letter); });
    alike[pattern].insert(module);
  }
  std::string text;
  for (size_t shown = 0; const auto &[pattern, names] : alike) {
    if (shown++ == kMostShown)
      return cat(text, ", and ", alike.size() - kMostShown, " more");
    text += cat(text.empty() ? "" : ", ", *names.begin(),
                names.size() > 1 ? cat(" and ", names.size() - 1, " like it") : "");
  }
  return text;
}

} // namespace kerf
