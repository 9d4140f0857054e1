#include "train/layouts.hpp"

#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include "llmtrain/model/slice.hpp"
#include "train/cost_model.hpp"

namespace llmtrain::train {
namespace {

using parallel::Layout;
using parallel::Shard;

constexpr std::array axes{
    std::pair{"tensor", &Layout::tensor}, std::pair{"pipeline", &Layout::pipeline},
    std::pair{"context", &Layout::context}, std::pair{"expert", &Layout::expert}};

std::vector<int> divisors(int number, Index limit) {
  std::vector<int> found;
  for (int i = 1; i <= std::min<Index>(number, limit); ++i) {
    if (number % i == 0) found.push_back(i);
  }
  return found;
}

std::string as_keys(const Layout& grid) {
  std::vector<std::string> keys;
  for (const auto& [name, axis] : axes) {
    if (grid.*axis > 1) keys.push_back(fmt::format("{} = {}", name, grid.*axis));
  }
  return keys.empty() ? "data parallelism alone" : fmt::format("{}", fmt::join(keys, ", "));
}

std::vector<Shard> levels_of(const ParallelOptions& options) {
  if (options.shard_degree) return {Shard::hybrid};
  if (options.shard == "auto")
    return {Shard::optimizer, Shard::gradients, Shard::hybrid, Shard::full};
  return {static_cast<Shard>(std::ranges::find(parallel::shard_names, options.shard) -
                             parallel::shard_names.begin())};
}

}  // namespace

Layouts::Layouts(const Job& job, const Machine& machine, int ranks)
    : job_(job),
      config_(job.base().config()),
      ranks_(ranks),
      ranks_per_node_(machine.ranks_per_node),
      has_fp8_products_(machine.gpu && job.settings().run.precision == "fp8"),
      head_in_layers_(head_in_layers(job)) {}

bool Layouts::suits_fp8(const model::Config& config, int slices) {
  for (int part = 0; part < slices; ++part) {
    const model::Config own = model::Slice(config, part, slices).applied_to(config);
    for (const Index size : {own.width, own.query_width(), own.qkv_width(), own.mlp_width}) {
      if (size % 16 != 0) return false;
    }
  }
  return true;
}

void Layouts::check_keys(const ParallelOptions& options, const deck::Schema& schema) {
  const Index stages = options.pipeline.value_or(1);
  const Index chunks = std::ssize(options.stage_layers);
  if (stages == 1 && options.interleave > 1)
    schema.refuse("parallel.interleave", "it needs a pipeline; set parallel.pipeline");
  if (stages == 1 && chunks > 0)
    schema.refuse("parallel.stage_layers", "it needs a pipeline; set parallel.pipeline");
  if (chunks > 0 && chunks != stages * options.interleave.value_or(chunks / stages)) {
    schema.refuse(
        "parallel.stage_layers",
        fmt::format("give a number for each of the {} stages, or parallel.interleave of them",
                    stages));
  }
  if (options.shard_degree && options.shard != "auto" && options.shard != "hybrid") {
    schema.refuse("parallel.shard_degree",
                  fmt::format("it means 'hybrid', but parallel.shard is '{}'; remove one of them",
                              options.shard));
  }
}

std::vector<Layout> Layouts::grids() const {
  constexpr Index largest_context = 64;
  std::vector<Layout> found;
  for (const int tensor : divisors(ranks_per_node_, ranks_)) {
    for (const int pipeline : divisors(ranks_ / tensor, config_.layers)) {
      const int left = ranks_ / tensor / pipeline;
      for (const int expert : divisors(left, std::max<Index>(1, config_.experts.count))) {
        for (const int context : divisors(left / expert, largest_context)) {
          const Layout grid{left / expert / context, tensor, context, expert, pipeline};
          if (!fault_of(grid, {})) found.push_back(grid);
        }
      }
    }
  }
  return found;
}

std::optional<Layout> Layouts::named_grid() const {
  const ParallelOptions& options = job_.settings().parallel;
  if (!options.tensor && !options.pipeline && !options.context && !options.expert) return {};
  const auto size = [](std::optional<Index> given) { return narrow<int>(given.value_or(1)); };
  Layout grid{ranks_, size(options.tensor), size(options.context), size(options.expert),
              size(options.pipeline)};
  for (const auto& [name, axis] : axes)
    grid.data = grid.data % (grid.*axis) == 0 ? grid.data / (grid.*axis) : 0;
  return grid;
}

std::optional<Layouts::Fault> Layouts::fault_of(const Layout& grid,
                                                const ParallelOptions& options) const {
  if (const Index most = model::Slice::most_parts(config_); grid.tensor > most)
    return {{"tensor", fmt::format("each rank needs a head, and the model has {}", most)}};
  if (has_fp8_products_ && !suits_fp8(config_, grid.tensor))
    return {{"tensor", "FP8 needs each rank's part of a layer to be a multiple of 16"}};
  if (grid.expert > std::max<Index>(1, config_.experts.count))
    return {{"expert", fmt::format("the model has {} experts", config_.experts.count)}};
  if (grid.pipeline * options.interleave.value_or(1) > config_.layers) {
    return {{grid.pipeline > config_.layers ? "pipeline" : "interleave",
             fmt::format("each chunk needs a layer, and the model has {}", config_.layers)}};
  }
  if (const Index sum = std::reduce(options.stage_layers.begin(), options.stage_layers.end());
      sum != 0 && sum != config_.layers)
    return {{"stage_layers", fmt::format("they make {} of the model's {}", sum, config_.layers)}};
  if (grid.context > 1 && job_.seq_len() % (Index{2} * grid.context) != 0) {
    return {{"context", fmt::format("twice that must divide data.seq_len = {}", job_.seq_len())}};
  }
  if (grid.data == 0) {
    const auto* axis = std::ranges::find_if(axes, [&](auto one) { return grid.*one.second > 1; });
    return {{axis->first, fmt::format("groups of {} do not divide {} rank{}", as_keys(grid), ranks_,
                                      ranks_ == 1 ? "" : "s")}};
  }
  const int replicas = grid.context * grid.row_groups();
  if (replicas % options.shard_degree.value_or(1) != 0) {
    return {{"shard_degree", fmt::format("it must divide the {} replicas, as {} do", replicas,
                                         fmt::join(divisors(replicas, replicas), ", "))}};
  }
  return {};
}

std::vector<Index> Layouts::balanced_chunks(int stages, int interleave) const {
  std::vector<Index> chunks(Index{stages} * interleave, 1);
  std::vector<double> loads(stages, interleave);
  loads.back() += head_in_layers_;
  const auto load_of = [&](Index chunk) {
    return static_cast<double>(chunks[chunk]) +
           (chunk + 1 == std::ssize(chunks) ? head_in_layers_ : 0);
  };
  for (Index left = config_.layers - std::ssize(chunks); left > 0; --left) {
    // On a tie the later stage, which has fewer micro-batches in flight.
    const auto lightest = std::min_element(loads.rbegin(), loads.rend());
    Index chosen = loads.rend() - lightest - 1;
    for (Index chunk = chosen; chunk < std::ssize(chunks); chunk += stages) {
      if (load_of(chunk) < load_of(chosen)) chosen = chunk;
    }
    ++chunks[chosen];
    ++*lightest;
  }
  return chunks;
}

std::vector<Layout> Layouts::complete(const std::vector<Layout>& grids,
                                      const ParallelOptions& options) const {
  std::vector<Layout> layouts;
  for (Layout layout : grids) {
    const int replicas = layout.context * layout.row_groups();
    layout.shard_degree = narrow<int>(options.shard_degree.value_or(
        std::gcd(replicas, std::max(1, ranks_per_node_ / layout.tensor))));
    std::vector<Index> interleaves{1, 2, 4};
    if (options.interleave || !options.stage_layers.empty() || layout.pipeline == 1)
      interleaves = {options.interleave.value_or(1)};
    for (const Index interleave : interleaves) {
      if (layout.pipeline * interleave > config_.layers) continue;
      layout.chunks = options.stage_layers.empty()
                          ? balanced_chunks(layout.pipeline, narrow<int>(interleave))
                          : options.stage_layers;
      const std::vector<Shard> levels = levels_of(options);
      for (const Shard level : levels) {
        const bool is_like_another =
            level == Shard::hybrid ? layout.shard_degree % replicas == 0 || layout.shard_degree == 1
                                   : replicas == 1 && level != Shard::optimizer;
        layout.shard = level;
        if (levels.size() == 1 || !is_like_another) layouts.push_back(layout);
      }
    }
  }
  return layouts;
}

std::vector<Layout> Layouts::all() const { return complete(grids(), {}); }

bool Layouts::suit_deck() const {
  return !fault_of(named_grid().value_or(Layout{ranks_}), job_.settings().parallel);
}

std::vector<Layout> Layouts::by_deck() const {
  const ParallelOptions& options = job_.settings().parallel;
  const std::optional<Layout> named = named_grid();
  const Layout plainest = named.value_or(Layout{ranks_});
  if (const auto fault = fault_of(plainest, options)) refuse_grid(plainest, *fault);
  std::vector<Layout> open = named ? std::vector{*named} : grids();
  std::erase_if(open, [&](const Layout& grid) { return fault_of(grid, options).has_value(); });
  return complete(open, options);
}

void Layouts::refuse_grid(const Layout& grid, const Fault& fault) const {
  const std::string key = "parallel." + fault.key;
  if (std::ranges::none_of(axes, [&](auto axis) { return fault.key == axis.first; }))
    job_.schema().refuse(key, fault.reason);
  std::vector<Layout> others = grids();
  std::ranges::stable_sort(others, {}, [&](const Layout& other) {
    double distance = 0;
    for (const auto& [name, axis] : axes)
      distance += std::abs(std::log(static_cast<double>(other.*axis) / (grid.*axis)));
    return distance;
  });
  std::vector<std::string> nearest;
  for (const Layout& other : std::span(others).first(std::min<std::size_t>(others.size(), 3)))
    nearest.push_back(fmt::format("({})", as_keys(other)));
  job_.schema().refuse(key, fmt::format("{}; the nearest layouts that work here are {}",
                                        fault.reason, fmt::join(nearest, ", ")));
}

}  // namespace llmtrain::train
