#include "recipes/maskllm/options.hpp"

#include <array>

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <strings.h>

namespace llmtrain::recipes::maskllm {
namespace {

/// In the order of PriorKind.
constexpr std::array prior_names{"none", "magnitude", "wanda", "sparsegpt", "sparsegpt_update"};

/// Whole parts of the name only, so that "layers.1" leaves "layers.10" alone.
bool matches(const std::string& pattern, const model::Piece& piece) {
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + piece.name + ".").c_str(), FNM_CASEFOLD) ==
         0;
}

void declare_pattern(Options& options, deck::Schema& schema) {
  schema.key("maskllm.n", options.n).at_least(1).help("How many weights of each group are kept.");
  schema.key("maskllm.m", options.m)
      .at_least(2)
      .at_most(kernels::Sparsity::most_slots)
      .help("The size of a group: consecutive weights along the input axis.");
  schema.key("maskllm.exclude", options.exclude)
      .max_length(1000)
      .help(
          "Linear layers that stay dense, by parts of their Hugging Face names, with wildcards: "
          "'layers.0', 'down_proj'.");
}

void declare_prior(Options& options, deck::Schema& schema) {
  schema.key("maskllm.prior", options.prior)
      .help(
          "The mask that the gates start from, and that a run of 0 steps exports: 'none', "
          "'magnitude', 'wanda', 'sparsegpt', 'sparsegpt_update', or a mask.h5 or .npz file.");
  schema.key("maskllm.prior_strength", options.prior_strength)
      .above(0)
      .help(
          "A candidate's head start for each slot that it shares with the prior, in deviations "
          "of the fresh gates (alpha).");
  schema.key("maskllm.graded", options.graded)
      .derived_default(".true. for magnitude, wanda and sparsegpt")
      .help(
          "Start the gates from the prior's scores, with no random part, so that its closest "
          "choices are the first to change.");
  schema.key("maskllm.allow_other_base", options.allow_other_base)
      .help("Accept a mask.h5 that was made for other weights of the same shapes.");
  schema.key("maskllm.calibration_rows", options.calibration_rows)
      .at_least(1)
      .at_most(1e6)
      .help("The training rows on which Wanda and SparseGPT measure the inputs of each layer.");
  schema.key("maskllm.calibration_order", options.calibration_order)
      .one_of({"dense", "pruned"})
      .derived_default("'dense' for sparsegpt, 'pruned' for wanda and sparsegpt_update")
      .help(
          "Whether a block's inputs come from the dense blocks below it or from the pruned ones.");
  schema.key("maskllm.damping", options.damping)
      .at_least(0)
      .help("The share of its mean that SparseGPT adds to the diagonal of a Hessian.");
}

void declare_learning(Options& options, deck::Schema& schema) {
  schema.key("maskllm.initial_deviation", options.initial_deviation)
      .above(0)
      .help("The standard deviation of the fresh gates.");
  schema.key("maskllm.scale_start", options.scale_start)
      .above(0)
      .help("The factor on the gates, against the noise, at the first update (kappa).");
  schema.key("maskllm.scale_end", options.scale_end)
      .above(0)
      .help("The value that the scale approaches linearly.");
  schema.key("maskllm.temperature_start", options.temperature_start)
      .above(0)
      .help("The softmax temperature at the first update (tau).");
  schema.key("maskllm.temperature_end", options.temperature_end)
      .above(0)
      .help("The value that the temperature approaches linearly.");
  schema.key("maskllm.noise", options.noise)
      .at_least(0)
      .derived_default("0; 1 with several draws or no prior")
      .help("The factor on the Gumbel noise.");
  schema.key("maskllm.draws", options.draws)
      .at_least(1)
      .help("Noise draws per update, each for its own slice of the global batch.");
  schema.key("maskllm.hard", options.hard)
      .derived_default(".true. without noise")
      .help("Train through the likeliest candidate of each draw, with the soft mask's gradient.");
  schema.key("maskllm.regulariser", options.regulariser)
      .at_least(0)
      .help(
          "The reward for the sum of the squared masked weights (lambda). It falls linearly to 0.");
  schema.key("maskllm.distillation", options.distillation)
      .at_least(0)
      .at_most(1)
      .help("The share of each token's target that the dense model's prediction takes.");
  schema.key("maskllm.weight_lr", options.weight_lr)
      .at_least(0)
      .help(
          "The peak rate of the model's own parameters, which then train with the gates. With 0 "
          "they stay frozen.");
}

}  // namespace

void Options::declare(deck::Schema& schema) {
  declare_pattern(*this, schema);
  declare_prior(*this, schema);
  declare_learning(*this, schema);
  schema.key("maskllm.export_npz", export_npz)
      .restart_may_change()
      .help("Also export mask_compressed.npz, the mask file of the MaskLLM authors' tools.");
}

PriorKind Options::prior_kind() const {
  const auto* name = std::ranges::find_if(
      prior_names, [&](const char* known) { return strcasecmp(known, prior.c_str()) == 0; });
  return static_cast<PriorKind>(name - prior_names.begin());
}

bool Options::is_calibrated() const {
  const PriorKind kind = prior_kind();
  return kind == PriorKind::wanda || kind == PriorKind::sparsegpt ||
         kind == PriorKind::sparsegpt_update;
}

void Options::complete(const model::Source& base, const deck::Schema& schema) {
  if (n >= m) schema.refuse("maskllm.n", fmt::format("it must be below maskllm.m = {}", m));
  if (const int count =
          kernels::Sparsity::count_candidates(static_cast<int>(n), static_cast<int>(m));
      count > kernels::Sparsity::most_candidates) {
    schema.refuse("maskllm.m",
                  fmt::format("{}:{} has {} candidate masks, each with a gate of its own, and the "
                              "limit is {}; use smaller groups",
                              n, m, count, kernels::Sparsity::most_candidates));
  }
  select_matrices(base, schema);
  complete_prior(schema);
  noise = noise.value_or(draws > 1 || prior_kind() == PriorKind::none ? 1 : 0);
  hard = hard.value_or(noise == 0);
  if (noise == 0 && draws > 1)
    schema.refuse("maskllm.draws",
                  "with maskllm.noise = 0 all draws are the same; remove one of them");
}

void Options::complete_prior(const deck::Schema& schema) {
  const PriorKind kind = prior_kind();
  if (kind != PriorKind::file) prior = prior_names.at(static_cast<std::size_t>(kind));
  // An effective deck spells out the defaults, so only another value is a mistake.
  const Options usual;
  const bool has_scores =
      kind == PriorKind::magnitude || kind == PriorKind::wanda || kind == PriorKind::sparsegpt;
  const bool has_hessian = is_calibrated() && kind != PriorKind::wanda;
  for (const auto& [key, is_idle] :
       {std::pair{"maskllm.prior_strength",
                  kind == PriorKind::none && prior_strength != usual.prior_strength},
        {"maskllm.graded", !has_scores && graded == true},
        {"maskllm.calibration_order", !is_calibrated() && calibration_order},
        {"maskllm.allow_other_base", kind != PriorKind::file && allow_other_base},
        {"maskllm.calibration_rows",
         !is_calibrated() && calibration_rows != usual.calibration_rows},
        {"maskllm.damping", !has_hessian && damping != usual.damping}}) {
    if (is_idle)
      schema.refuse(key, fmt::format("it does nothing with the prior '{}'; remove it", prior));
  }
  graded = graded.value_or(has_scores);
  if (is_calibrated() && !calibration_order)
    calibration_order = kind == PriorKind::sparsegpt ? "dense" : "pruned";
}

void Options::select_matrices(const model::Source& base, const deck::Schema& schema) {
  masked_ids_.clear();
  masked_names_.clear();
  std::set<std::string> unused(exclude.begin(), exclude.end());
  const auto is_excluded = [&](const model::Piece& piece) {
    bool excluded = false;
    for (const std::string& pattern : exclude) {
      if (!matches(pattern, piece)) continue;
      unused.erase(pattern);
      excluded = true;
    }
    return excluded;
  };
  for (model::ParameterId id = 0; id < base.parameters().size(); ++id) {
    const model::Parameter& parameter = base.parameters()[id];
    if (parameter.role != model::Role::matrix) continue;
    const std::vector<model::Piece>& pieces = base.pieces(id);
    const Index excluded = std::ranges::count_if(pieces, is_excluded);
    if (excluded == std::ssize(pieces)) continue;
    if (excluded > 0) {
      std::vector<std::string> names;
      std::ranges::transform(pieces, std::back_inserter(names), &model::Piece::name);
      schema.refuse(
          "maskllm.exclude",
          fmt::format("{} form one matrix; exclude all of them or none", fmt::join(names, ", ")));
    }
    if (parameter.columns % m != 0) {
      schema.refuse("maskllm.m",
                    fmt::format("it does not divide the {} inputs of {}; choose another, or name "
                                "that layer in maskllm.exclude",
                                parameter.columns, pieces.front().name));
    }
    masked_ids_.push_back(id);
    masked_names_.insert(parameter.name);
  }
  if (!unused.empty()) {
    schema.refuse(
        "maskllm.exclude",
        fmt::format(
            "'{}' names no linear layer of a block; their names are like {}", *unused.begin(),
            base.pieces(base.parameters().blocks.front().mlps.front().out.weight).front().name));
  }
  if (masked_ids_.empty()) schema.refuse("maskllm.exclude", "it leaves nothing to mask");
}

}  // namespace llmtrain::recipes::maskllm
