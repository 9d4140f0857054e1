#include "recipes/maskllm/prior.hpp"

#include <cmath>
#include <numeric>

#include <strings.h>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/parallel/interruption.hpp"
#include "recipes/maskllm/mask_file.hpp"
#include "recipes/maskllm/mask_npz.hpp"
#include "recipes/maskllm/tiles.hpp"

namespace llmtrain::recipes::maskllm {

ChoiceReader open_mask(const std::filesystem::path& path, const model::Source& base,
                       const Options& options, const parallel::Communicator& ranks) {
  const bool is_npz = strcasecmp(path.extension().c_str(), ".npz") == 0;
  std::optional<std::string> fingerprint;
  if (!is_npz && !options.allow_other_base) fingerprint = base.fingerprint(ranks);
  ChoiceReader read;
  try {
    ranks.agree([&] {
      read = is_npz ? open_mask_npz(path, base, options)
                    : open_mask_file(is_directory(path) ? path / mask_file_name : path, base,
                                     options, fingerprint);
      for (const model::ParameterId id : options.masked_ids()) {
        const model::Parameter& matrix = base.parameters()[id];
        ranks.share({0, matrix.rows})
            .for_each_piece(model::rows_per_transfer(matrix), [&](Range rows) { read(id, rows); });
      }
    });
  } catch (const Error& error) {
    throw Error(ExitStatus::bad_input, error.what());  // even if HDF5 cannot read it
  }
  return read;
}

Prior::Prior(const train::Context& context, const Options& options, device::Arena& memory)
    : context_(context),
      options_(options),
      kind_(options.prior_kind()),
      sees_pruned_blocks_(options.calibration_order == "pruned") {
  if (!options.is_calibrated()) return;
  if (kind_ != PriorKind::wanda) {
    Index most_inputs = 0;
    for (const model::ParameterId id : options.masked_ids())
      most_inputs = std::max(most_inputs, context.base.parameters()[id].columns);
    sparsegpt_.emplace(context.device, options.sparsity(), most_inputs,
                       kind_ == PriorKind::sparsegpt_update, memory);
  }
  calibration_.emplace(context, options, memory, /*off_diagonal=*/sparsegpt_.has_value());
}

void Prior::find(const data::TrainingRows& data, const Sink& sink) {
  const Stopwatch clock;
  const parallel::InterruptiblePhase phase(context_.ranks);
  const model::Source& base = context_.base;
  Index calibration_rows = 0;
  if (kind_ == PriorKind::file) file_ = open_mask(options_.prior, base, options_, context_.ranks);
  if (calibration_) calibration_rows = calibration_->begin(data);
  {
    const std::vector<model::ParameterId>& ids = options_.masked_ids();
    const auto layer_of = [&](model::ParameterId id) {
      return base.parameters()[id].layer.value();
    };
    const Index layers = layer_of(ids.back()) + 1;
    Progress progress("finding the prior", layers);
    auto id = ids.begin();
    for (Index layer = 0; layer < layers; ++layer, progress.advance(1)) {
      const bool has_masks = layer_of(*id) == layer;
      const bool passes_twice = sees_pruned_blocks_ || !has_masks;
      if (calibration_) calibration_->block().load(layer);
      if (calibration_ && has_masks) calibration_->measure(/*advance=*/!passes_twice);
      for (; id != ids.end() && layer_of(*id) == layer; ++id) {
        context_.device
            .synchronize();  // no device collective may be pending when MPI is next called
        phase.check();
        prune_matrix(*id, sink);
      }
      if (calibration_ && passes_twice && layer + 1 < layers) calibration_->advance();
    }
  }
  context_.device.synchronize();
  file_ = {};
  if (!calibration_) return;
  say("prior: {}, calibrated on {} x {} tokens in {}", options_.prior, calibration_rows,
      context_.settings.data.seq_len.value(), format_duration(clock.seconds()));
}

std::vector<float> Prior::weigh_inputs(model::ParameterId id) {
  const model::Parameter& matrix = context_.base.parameters()[id];
  const std::string& name = context_.base.pieces(id).front().name;
  std::vector<float> importance(matrix.columns, 1);
  if (!calibration_) return importance;
  std::vector<float> squares = calibration_->diagonal(matrix);
  // An expert that no token picked must not lose its weights for that: magnitudes decide.
  if (matrix.expert && std::ranges::max(squares) == 0) std::ranges::fill(squares, 1);
  if (!std::ranges::all_of(squares, [](float square) { return std::isfinite(square); })) {
    fail("the inputs of {} are not finite; check the model's weights{}", name,
         context_.network.type() == DType::f16 ? ", or use bf16, which has fp32's range" : "");
  }
  std::ranges::transform(squares, importance.begin(),
                         [](float square) { return std::sqrt(square); });
  if (!sparsegpt_) return importance;

  std::vector<float> diagonal = squares;
  std::ranges::replace(diagonal, 0.0F, 1.0F);
  const double mean =
      std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / static_cast<double>(matrix.columns);
  for (float& entry : diagonal) entry += static_cast<float>(options_.damping * mean);
  calibration_->write_hessian(matrix, diagonal, sparsegpt_->hessian(matrix.columns));
  if (!sparsegpt_->factor(diagonal)) {
    refuse(
        "the Hessian of {} is singular: the calibration rows do not span its {} inputs, and "
        "maskllm.damping = {} is too little to make up for that; raise it (0.01 is usual), or "
        "calibrate on more text",
        name, matrix.columns, options_.damping);
  }
  for (Index j = 0; j < matrix.columns; ++j)
    importance[j] = squares[j] == 0 ? 0 : sparsegpt_->importance()[j];
  return importance;
}

void Prior::choose_by_score(std::span<const float> importance, PrunedRows& pruned) const {
  const Chooser choose(options_.sparsity());
  const Index columns = std::ssize(importance);
  pruned.scores.resize(pruned.weights.size());
  device::parallel_for(pruned.rows.size(), 16, [&](Range rows, int /*worker*/) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* scores = &pruned.scores[row * columns];
      for (Index j = 0; j < columns; ++j)
        scores[j] = std::abs(pruned.weights[row * columns + j]) * importance[j];
      std::uint8_t* choice = &pruned.choices[row * columns / options_.m];
      for (Index first = 0; first < columns; first += options_.m)
        *choice++ = choose(&scores[first]);
    }
  });
}

void Prior::prune_matrix(model::ParameterId id, const Sink& sink) {
  const model::Parameter& matrix = context_.base.parameters()[id];
  const Range own = context_.network.own_rows(id);
  const Index rows_at_once = round_up(model::rows_per_transfer(matrix), tile_size(context_.device));
  const train::BlockRunner* block = sees_pruned_blocks_ ? &calibration_.value().block() : nullptr;
  if (block != nullptr) block->clear(id);
  context_.ranks.agree([&] {
    if (own.empty()) return;
    const std::vector<float> importance = weigh_inputs(id);
    PrunedRows pruned{id};
    Range{0, matrix.rows}.for_each_piece(rows_at_once, [&](Range piece) {
      const Range rows = pruned.rows = piece.intersect(own);
      if (rows.empty()) return;
      pruned.weights.resize(rows.size() * matrix.columns);
      pruned.choices.resize(pruned.weights.size() / options_.m);
      context_.base.read(id, rows, pruned.weights);
      if (kind_ == PriorKind::sparsegpt_update) {
        for (Index j = 0; j < matrix.columns; ++j) {
          for (Index row = 0; importance[j] == 0 && row < rows.size(); ++row)
            pruned.weights[row * matrix.columns + j] = 0;
        }
        sparsegpt_.value().prune(matrix.rows, rows, pruned.weights, pruned.choices);
      } else if (file_) {
        pruned.choices = file_(id, rows);
      } else {
        choose_by_score(importance, pruned);
      }
      prune(options_.sparsity(), pruned.choices, pruned.weights);
      sink(pruned);
      if (block != nullptr) block->set_own_rows(id, rows, pruned.weights);
    });
  });
  if (block != nullptr) block->share(id);
}

}  // namespace llmtrain::recipes::maskllm
