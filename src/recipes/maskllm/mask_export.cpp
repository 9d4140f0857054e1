#include "recipes/maskllm/mask_export.hpp"

#include "llmtrain/model/export.hpp"
#include "recipes/maskllm/mask_file.hpp"
#include "recipes/maskllm/mask_npz.hpp"

namespace llmtrain::recipes::maskllm {

void export_mask(const std::filesystem::path& folder, const train::Context& context,
                 const Options& options, const model::RowReader& weights,
                 const ChoiceReader& choices) {
  const model::Source& base = context.base;
  model::export_model(folder, base, under_mask(base, options, weights, choices),
                      context.rank.reported_rows(), context.ranks);

  MaskWriter mask(folder / mask_file_name, base, options, context.ranks);
  context.ranks.agree([&] {
    for (const model::ParameterId id : options.masked_ids()) {
      context.rank.sharding[id].own.reported.for_each_piece(
          model::rows_per_transfer(base.parameters()[id]),
          [&](Range rows) { mask.write(id, rows, choices(id, rows)); });
    }
  });
  mask.commit();
  if (!options.export_npz) return;
  context.ranks.on_root([&] {
    write_mask_npz(folder / "mask_compressed.npz", base, options,
                   open_mask_file(folder / mask_file_name, base, options, {}));
  });
}

}  // namespace llmtrain::recipes::maskllm
