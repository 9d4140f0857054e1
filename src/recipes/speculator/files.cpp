#include "recipes/speculator/files.hpp"

#include <limits>
#include <set>

#include <fmt/ranges.h>

#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"
#include "llmtrain/model/config_file.hpp"
#include "llmtrain/model/export.hpp"

namespace llmtrain::recipes::speculator {
namespace {

namespace fs = std::filesystem;

constexpr const char* prefix = "speculator.";
constexpr const char* model_type = "mlp_speculator";

std::vector<Index> shape_of(const Array& array) {
  return array.is_vector() ? std::vector{array.columns} : std::vector{array.rows, array.columns};
}

/// The array under the name of each head that uses it.
std::vector<Array> copies_of(const Architecture& sizes, const Array& array) {
  std::vector<Array> copies;
  for (Index head = 0; head < sizes.heads; ++head) {
    if (sizes.owner(head, array.part) == array.head)
      copies.push_back(sizes.array(head, array.part));
  }
  return copies;
}

model::ConfigFile open_config(const fs::path& folder) {
  const fs::path file = folder / "config.json";
  model::ConfigFile config(io::read_json(file), file.string());
  if (config.find<std::string>("model_type") != model_type)
    config.reject("model_type",
                  fmt::format("expected \"{}\"; this folder holds no speculator", model_type));
  return config;
}

/// The defaults are the format's.
Architecture sizes_in(const model::ConfigFile& config) {
  Architecture sizes{.vocabulary = config.size("vocab_size", 32000),
                     .base_width = config.size("emb_dim", 4096),
                     .heads = config.size("n_predict", 3),
                     .tied = config.get("tie_weights", false),
                     .scales_input = config.get("scale_input", false)};
  sizes.width =
      config.get<Index>("inner_dim", 0) == 0 ? sizes.base_width : config.size("inner_dim", 1);
  if (sizes.heads > most_heads)
    config.reject("n_predict", fmt::format("at most {} heads are supported", most_heads));
  sizes.tied = sizes.tied && sizes.heads > 1;
  return sizes;
}

std::string config_text(const Architecture& sizes, const StoredSpeculator::Base& base) {
  std::vector<Index> top_k(sizes.heads);
  for (Index head = 0; head < sizes.heads; ++head) top_k[head] = std::max<Index>(2, 5 - head);
  const nlohmann::json fields{{"model_type", model_type},
                              {"architectures", {"MLPSpeculatorPreTrainedModel"}},
                              {"vocab_size", sizes.vocabulary},
                              {"emb_dim", sizes.base_width},
                              {"inner_dim", sizes.width},
                              {"n_predict", sizes.heads},
                              {"top_k_tokens_per_head", top_k},
                              {"n_candidates", 5},
                              {"tie_weights", sizes.tied},
                              {"scale_input", sizes.scales_input},
                              {"base_model_name_or_path", base.name},
                              {"base_model_fingerprint", base.fingerprint}};
  return fields.dump(2) + "\n";
}

}  // namespace

StoredSpeculator::StoredSpeculator(const fs::path& folder)
    : sizes_(sizes_in(open_config(folder))), file_(folder) {
  const model::ConfigFile config = open_config(folder);
  if (const auto fingerprint = config.find<std::string>("base_model_fingerprint"))
    base_ = {config.get<std::string>("base_model_name_or_path", "a model with no name"),
             *fingerprint};
  check_tensors();
}

const io::StoredTensor* StoredSpeculator::find(const Array& array) const {
  for (const std::string& name : {prefix + array.name(), array.name()}) {
    if (file_.tensors().contains(name)) return &file_.tensors().at(name);
  }
  return nullptr;
}

void StoredSpeculator::check_tensors() const {
  std::set<std::string> known;
  for (const Array& array : sizes_.arrays()) {
    bool is_present = false;
    for (const Array& copy : copies_of(sizes_, array)) {
      const io::StoredTensor* tensor = find(copy);
      if (tensor == nullptr) continue;
      if (tensor->shape != shape_of(array) || !tensor->type) {
        refuse("{}: {} is {} [{}], and config.json asks for floats [{}]", tensor->file.string(),
               tensor->name, tensor->type_name, fmt::join(tensor->shape, ", "),
               fmt::join(shape_of(array), ", "));
      }
      known.insert(tensor->name);
      is_present = true;
    }
    if (!is_present)
      refuse("{}: the tensor {}{} is missing", file_.files().front().string(), prefix,
             array.name());
  }
  for (const auto& [name, tensor] : file_.tensors()) {
    if (!known.contains(name))
      refuse("{}: {} has no place in the speculator that config.json describes",
             tensor.file.string(), name);
  }
}

void StoredSpeculator::read(const Array& array, Range rows, std::span<float> values) const {
  const io::StoredTensor* first = nullptr;
  std::vector<float> again;
  for (const Array& copy : copies_of(sizes_, array)) {
    const io::StoredTensor* tensor = find(copy);
    if (tensor == nullptr) continue;
    again.resize(first == nullptr ? 0 : values.size());
    file_.read(*tensor, rows.begin * array.columns, first == nullptr ? values : again);
    if (first == nullptr) {
      first = tensor;
    } else if (!std::ranges::equal(values, again)) {
      refuse("{}: {} and {} differ, though config.json has tie_weights", tensor->file.string(),
             first->name, tensor->name);
    }
  }
}

// A tied array is written for each head, since not every reader ties them before it loads.
void export_speculator(const fs::path& folder, const Architecture& sizes, const model::Source& base,
                       const ArrayReader& read, const parallel::Communicator& ranks) {
  const DType type = base.pieces(base.parameters().token_embedding).front().type;
  std::vector<io::SafetensorsWriter::Entry> entries;
  for (const Array& array : sizes.arrays()) {
    for (const Array& copy : copies_of(sizes, array))
      entries.push_back({prefix + copy.name(), type, shape_of(copy)});
  }
  io::SafetensorsWriter writer(folder, entries, {}, ranks, std::numeric_limits<Index>::max());
  std::vector<float> values;
  ranks.agree([&] {
    for (const Array& array : sizes.arrays()) {
      ranks.share({0, array.rows})
          .for_each_piece(model::rows_per_transfer({.columns = array.columns}), [&](Range rows) {
            values.resize(rows.size() * array.columns);
            read(array, rows, values);
            for (const Array& copy : copies_of(sizes, array))
              writer.write(prefix + copy.name(), rows.begin * array.columns, values);
          });
    }
  });
  writer.finish();
  const std::string fingerprint = base.fingerprint(ranks);
  ranks.on_root([&] {
    io::write_file(folder / "config.json", config_text(sizes, {base.name(), fingerprint}));
    model::copy_companions(folder, base);
  });
}

}  // namespace llmtrain::recipes::speculator
