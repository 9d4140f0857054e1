#include "train/plan.hpp"

#include <optional>

#include <fmt/ranges.h>

#include "llmtrain/core/console.hpp"
#include "train/cost_model.hpp"
#include "train/engine.hpp"
#include "train/layouts.hpp"
#include "train/plan_memory.hpp"

namespace llmtrain::train {
namespace {

using device::Memory;
using device::total_bytes;
using parallel::Layout;

/// A plan, as positions in the lists of what is allowed.
struct Choice {
  std::size_t layout = 0;
  Index rows = 1;
  std::size_t recompute = 0;
  std::size_t offload = 0;
  double seconds = 0;
};

DType working_type(const Job& job, const Machine& machine) {
  const std::string& precision = job.settings().run.precision;
  if (precision == "fp32" || (precision == "auto" && !machine.gpu)) return DType::f32;
  return precision == "fp16" ? DType::f16 : DType::bf16;
}

Plan plan_of(const Job& job, const Machine& machine, Use use, const Layout& layout,
             const Choice& choice) {
  const Settings& settings = job.settings();
  const auto pinned_from = [&](std::size_t level) {
    return choice.offload >= level ? Memory::pinned : Memory::device;
  };
  return {use,
          layout,
          {working_type(job, machine), choice.rows, job.seq_len(), settings.run.precision == "fp8",
           settings.run.deterministic, static_cast<model::Recompute>(choice.recompute),
           choice.offload >= 3, job.recipe().rows_per_gradient(settings.schedule.global_batch),
           use == Use::base_model ? GeneratorShape{}
                                  : job.recipe().generation(Generator::copies(layout))},
          {.values = pinned_from(2), .moments = pinned_from(1)},
          recompute_levels.at(choice.recompute),
          offload_levels.at(choice.offload)};
}

class Planner {
 public:
  Planner(const Job& job, const Machine& machine, Use use, std::optional<GeneratorShape> generated)
      : job_(job),
        settings_(job.settings()),
        machine_(machine),
        use_(use),
        generated_(generated),
        costs_(job, Speeds::nominal(job, machine, working_type(job, machine)),
               machine.ranks_per_node, use, count_whole_state(job, machine, use)) {}

  /// The fastest plan that fits, keeping to what the deck fixes if `obey_deck`.
  [[nodiscard]] std::optional<Plan> best(const std::vector<Layout>& layouts, bool obey_deck) const {
    std::vector<Choice> choices = choices_among(layouts, obey_deck);
    // Nothing in a family fits unless its leanest does, which comes last.
    using Family = std::pair<std::size_t, std::size_t>;
    std::map<Family, Choice> leanest;
    for (const Choice& choice : choices) leanest[{choice.layout, choice.offload}] = choice;
    std::map<Family, bool> is_hopeless;
    std::ranges::stable_sort(choices, {}, &Choice::seconds);
    for (const Choice& choice : choices) {
      const Family family{choice.layout, choice.offload};
      if (is_hopeless.contains(family) && is_hopeless[family]) continue;
      Plan plan = describe(layouts, choice);
      if (try_to_fit(plan)) return plan;
      if (is_hopeless.contains(family)) continue;
      plan = describe(layouts, leanest.at(family));
      is_hopeless[family] = !try_to_fit(plan);
    }
    return {};
  }

  /// A processor generates faster from a second, packed copy of the weights, if there is room.
  [[nodiscard]] Plan with_packed_weights(const Plan& plan) const {
    if (machine_.kind() != device::Kind::cpu || plan.shape.generation.sequences == 0) return plan;
    Plan packed = plan;
    packed.shape.packs_weights = true;
    return try_to_fit(packed) ? packed : plan;
  }

  [[noreturn]] void refuse_job(const std::vector<Layout>& layouts) const {
    const int ranks = machine_.world.size();
    Plan leanest = leanest_of(layouts);
    count_memory(job_, machine_, leanest);
    const auto need = [](const device::BytesByUse& bytes, Index limit, const char* where) {
      return total_bytes(bytes) <= limit
                 ? ""
                 : fmt::format(" {} of {} memory where there is {}",
                               format_bytes(total_bytes(bytes)), where, format_bytes(limit));
    };
    const std::string on_device =
        need(leanest.on_device, machine_.memory_bytes, machine_.gpu ? "GPU" : "host");
    const std::string on_host = need(leanest.on_host, machine_.host_memory_bytes, "host");
    refuse("{}: on {} rank{}, each needs{}{}{}; {}", job_.schema().place("model.path"), ranks,
           ranks == 1 ? "" : "s", on_device, on_device.empty() || on_host.empty() ? "" : " and",
           on_host, what_would_fit(leanest));
  }

 private:
  [[nodiscard]] Plan describe(const std::vector<Layout>& layouts, const Choice& choice) const {
    Plan plan = plan_of(job_, machine_, use_, layouts[choice.layout], choice);
    if (generated_) {
      plan.shape.seq_len = generated_->length;
      plan.shape.generation = *generated_;
      plan.shape.only_generates = true;
    }
    return plan;
  }

  /// For each layout, from the fastest to the leanest.
  [[nodiscard]] std::vector<Choice> choices_among(const std::vector<Layout>& layouts,
                                                  bool obey_deck) const {
    const auto allowed = [&](const std::string& wish, const auto& levels, bool helps) {
      std::vector<std::size_t> positions;
      for (std::size_t i = 0; i < levels.size(); ++i) {
        if (obey_deck && wish != "auto" ? wish == levels.at(i) : helps || i == 0)
          positions.push_back(i);
      }
      return positions;
    };
    const auto recomputes =
        allowed(settings_.memory.recompute, recompute_levels,
                use_ == Use::training && job_.recipe().objective().needs_gradient);
    const auto offloads =
        allowed(settings_.memory.offload, offload_levels, machine_.gpu.has_value());
    std::vector<Choice> choices;
    for (std::size_t layout = 0; layout < layouts.size(); ++layout) {
      for (const Index rows : micro_batches(layouts[layout], obey_deck)) {
        for (const std::size_t recompute : recomputes) {
          for (const std::size_t offload : offloads) {
            Choice& choice = choices.emplace_back(Choice{layout, rows, recompute, offload});
            choice.seconds = ranking_of(describe(layouts, choice));
          }
        }
      }
    }
    return choices;
  }

  /// The model is too rough to be believed in a small gain from another axis or more sharding.
  [[nodiscard]] double ranking_of(const Plan& plan) const {
    const Layout& layout = plan.layout;
    const auto axes = static_cast<double>(
        std::ranges::count_if(std::array{layout.tensor, layout.pipeline, layout.context,
                                         layout.expert, layout.interleave()},
                              [](int size) { return size > 1; }));
    const double complexity = axes + 0.25 * static_cast<double>(layout.shard);
    return costs_.predict(plan).total() * (1 + 0.02 * complexity) + 0.01 * complexity;
  }

  [[nodiscard]] std::vector<Index> micro_batches(const Layout& layout, bool obey_deck) const {
    if (generated_) return {1};
    const Index fixed = obey_deck ? settings_.schedule.micro_batch.value_or(0) : 0;
    const Index full_speed = CostModel::tokens_for_full_speed(machine_) * layout.context;
    Index rows = fixed > 0 ? fixed : divide_up(full_speed, job_.seq_len());
    rows = std::min(rows,
                    divide_up(Index{1} << 24, job_.seq_len()));  // tokens are numbered in 32 bits
    if (use_ == Use::training) {
      rows =
          std::min(rows, divide_up(job_.recipe().rows_per_gradient(settings_.schedule.global_batch),
                                   layout.row_groups()));
    }
    std::vector<Index> sizes{rows};
    while (fixed == 0 && sizes.back() > 1) sizes.push_back(sizes.back() / 2);
    return sizes;
  }

  bool try_to_fit(Plan& plan) const {
    if (costs_.least_bytes(plan) > static_cast<double>(machine_.memory_bytes)) return false;
    return count_while_it_fits(job_, machine_, plan);
  }

  /// Only roughly, since no plan is counted.
  [[nodiscard]] Plan leanest_of(const std::vector<Layout>& layouts) const {
    const auto least = std::ranges::min_element(layouts, {}, [&](const Layout& layout) {
      return std::pair{costs_.least_bytes(plan_of(job_, machine_, use_, layout, {})),
                       -layout.tensor};
    });
    return describe({*least}, choices_among({*least}, true).back());
  }

  [[nodiscard]] std::string what_would_fit(const Plan& leanest) const {
    const int ranks = machine_.world.size();
    const auto layouts_on = [&](int count) { return Layouts(job_, machine_, count); };
    if (const auto plan = best(layouts_on(ranks).all(), false)) {
      return fmt::format(
          "it would fit with schedule.micro_batch = {}, memory.recompute = '{}' and memory.offload "
          "= '{}'{}",
          plan->shape.rows, plan->recompute, plan->offload,
          ranks == 1 ? "" : ", in the layout " + plan->layout.describe());
    }
    std::vector<std::string> remedies;
    if (Plan halved = leanest; settings_.optimizer.moments == "fp32") {
      for (auto* bytes : {&halved.on_device, &halved.on_host}) (*bytes)["moments"] /= 2;
      if (fits(machine_, halved)) remedies.emplace_back("with optimizer.moments = 'bf16'");
    }
    for (int more = 2 * ranks; more <= 4096; more *= 2) {
      if (Plan plan = leanest_of(layouts_on(more).all()); !try_to_fit(plan)) continue;
      remedies.push_back(fmt::format("on {} ranks with that much each", more));
      break;
    }
    if (machine_.gpu && leanest.on_host.at("libraries") > machine_.host_memory_bytes)
      remedies.emplace_back("with more host memory");
    if (!remedies.empty()) return fmt::format("it would fit {}", fmt::join(remedies, ", or "));
    return fmt::format(
        "no number of ranks would do; use {}shorter rows, or devices with more memory",
        leanest.shape.type == DType::f32 ? "run.precision = 'bf16', " : "");
  }

  const Job& job_;
  const Settings& settings_;
  const Machine& machine_;
  Use use_;
  std::optional<GeneratorShape> generated_;
  CostModel costs_;
};

Plan choose(const Job& job, const Machine& machine, Use use,
            std::optional<GeneratorShape> generated) {
  if (machine.gpu && job.settings().run.precision == "fp8" &&
      !Layouts::suits_fp8(job.base().config(), 1)) {
    job.schema().refuse(
        "run.precision",
        "a GPU's FP8 products need layer sizes that are multiples of 16; use 'bf16'");
  }
  const Layouts layouts(job, machine, machine.world.size());
  // A run's deck must also score and export on fewer ranks than it trains on.
  std::vector<Layout> allowed =
      use == Use::training || layouts.suit_deck() ? layouts.by_deck() : layouts.all();
  for (Layout& layout : allowed) {
    if (generated) layout.data *= std::exchange(layout.context, 1);  // one token cannot be divided
  }
  const Planner planner(job, machine, use, generated);
  const std::optional<Plan> plan = planner.best(allowed, /*obey_deck=*/true);
  if (!plan) planner.refuse_job(allowed);
  return planner.with_packed_weights(*plan);
}

}  // namespace

device::BytesByUse count_whole_state(const Job& job, const Machine& machine, Use use) {
  const Layout alone{.chunks = {job.base().config().layers}};
  return Engine::counted(job, machine, plan_of(job, machine, use, alone, {}), 0)
      ->device->bytes_by_use();
}

Plan make_plan(const Job& job, const Machine& machine, Use use) {
  if (use == Use::training) job.recipe().check_training(job.settings(), job.schema());
  return choose(job, machine, use, {});
}

Plan plan_generation(const Job& job, const Machine& machine, Use use, const GeneratorShape& shape) {
  return choose(job, machine, use, shape);
}

}  // namespace llmtrain::train
