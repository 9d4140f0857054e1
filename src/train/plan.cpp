#include "train/plan.hpp"

#include <array>
#include <optional>

#include <fmt/format.h>

#include "llmtrain/core/console.hpp"
#include "train/engine.hpp"

namespace llmtrain::train {
namespace {

using device::Memory;
using device::total_bytes;

constexpr std::array recompute_levels{"none", "mlp", "block"};
constexpr std::array offload_levels{"none", "moments", "state", "all"};

/// Below this, matrix products spend a noticeable time reading their weights.
Index tokens_for_full_speed(const Machine& machine) {
  return machine.gpu ? 8192 : std::clamp<Index>(Index{256} * machine.threads, 1024, 8192);
}

/// The buffers of oneDNN, MPI and HDF5, and rows on their way to or from a file.
constexpr Index host_buffers = Index{96} << 20;
/// An allowance for the CUDA context, its libraries and NCCL, on the GPU and again on the host.
constexpr Index gpu_overhead = Index{3} << 29;

class Planner {
 public:
  Planner(const Job& job, const Machine& machine, Use use)
      : job_(job), settings_(job.settings()), machine_(machine), use_(use) {}

  /// The fastest plan that fits so many ranks, keeping to what the deck fixes if `obey_deck`.
  [[nodiscard]] std::optional<Plan> best(int ranks, bool obey_deck) const {
    std::optional<Plan> best;
    for (Plan& plan : candidates(ranks, obey_deck)) {
      // Counting only adds the cost of offload, so most candidates need not be counted.
      if (best && relative_time(plan, ranks) >= relative_time(*best, ranks)) continue;
      count(plan, ranks);
      if (fits(plan) && (!best || relative_time(plan, ranks) < relative_time(*best, ranks)))
        best = plan;
    }
    return best;
  }

  [[noreturn]] void refuse_job() const {
    const int ranks = machine_.grid.layout.ranks();
    Plan leanest = candidates(ranks, true).back();
    count(leanest, ranks);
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
  /// From the fastest to the leanest.
  [[nodiscard]] std::vector<Plan> candidates(int ranks, bool obey_deck) const {
    const bool training = use_ == Use::training;
    const auto allowed = [&](const std::string& wish, const std::string& level, bool helps) {
      return obey_deck && wish != "auto" ? level == wish : helps || level == "none";
    };
    std::vector<Plan> plans;
    for (const Index rows : micro_batches(ranks, obey_deck)) {
      for (std::size_t recompute = 0; recompute < recompute_levels.size(); ++recompute) {
        for (std::size_t offload = 0; offload < offload_levels.size(); ++offload) {
          if (allowed(settings_.memory.recompute, recompute_levels.at(recompute), training) &&
              allowed(settings_.memory.offload, offload_levels.at(offload),
                      machine_.gpu.has_value())) {
            plans.push_back(describe(rows, recompute, offload));
          }
        }
      }
    }
    return plans;
  }

  [[nodiscard]] std::vector<Index> micro_batches(int ranks, bool obey_deck) const {
    const Index fixed = obey_deck ? settings_.schedule.micro_batch.value_or(0) : 0;
    Index rows = fixed > 0 ? fixed : divide_up(tokens_for_full_speed(machine_), job_.seq_len());
    rows = std::min(rows,
                    divide_up(Index{1} << 24, job_.seq_len()));  // tokens are numbered in 32 bits
    if (use_ == Use::training)
      rows = std::min(
          rows, divide_up(job_.recipe().rows_per_gradient(settings_.schedule.global_batch), ranks));
    std::vector<Index> sizes{rows};
    while (fixed == 0 && sizes.back() > 1) sizes.push_back(sizes.back() / 2);
    return sizes;
  }

  [[nodiscard]] Plan describe(Index rows, std::size_t recompute, std::size_t offload) const {
    const std::string& precision = settings_.run.precision;
    DType type = precision == "fp16" ? DType::f16 : DType::bf16;
    if (precision == "fp32" || (precision == "auto" && !machine_.gpu)) type = DType::f32;
    const auto pinned_from = [&](std::size_t level) {
      return offload >= level ? Memory::pinned : Memory::device;
    };
    return {use_,
            {type, rows, job_.seq_len(), precision == "fp8", settings_.run.deterministic,
             static_cast<model::Recompute>(recompute), offload >= 3},
            {.values = pinned_from(2), .moments = pinned_from(1)},
            recompute_levels.at(recompute),
            offload_levels.at(offload)};
  }

  void count(Plan& plan, int ranks) const {
    const auto engine = Engine::counted(job_, machine_, {ranks}, plan);
    plan.on_device = engine->device->bytes_by_use();
    plan.on_device["libraries"] =
        machine_.gpu ? gpu_overhead : machine_.program_bytes + host_buffers;
    device::BytesByUse& host = machine_.gpu ? plan.on_host : plan.on_device;
    for (const auto& [use, bytes] : engine->device->bytes_by_use(Memory::pinned))
      host[use] += bytes;
    if (machine_.gpu)
      plan.on_host["libraries"] =
          gpu_overhead + (machine_.uses_nccl || ranks == 1 ? 0 : largest_gradient());
  }

  /// Without NCCL, a whole matrix passes through the host.
  [[nodiscard]] Index largest_gradient() const {
    Index largest = 0;
    for (const model::Parameter& parameter : job_.base().parameters().all)
      largest = std::max(largest, parameter.rows * parameter.columns * size_of(DType::f32));
    return largest;
  }

  [[nodiscard]] bool fits(const Plan& plan) const {
    return total_bytes(plan.on_device) <= machine_.memory_bytes &&
           total_bytes(plan.on_host) <= machine_.host_memory_bytes;
  }

  /// An update's time over the ideal one. The constants are estimates; they only rank the plans.
  [[nodiscard]] double relative_time(const Plan& plan, int ranks) const {
    constexpr std::array recomputed_share{0.0, 0.14, 0.26};
    constexpr double flops_per_bus_byte = 500e12 / 25e9;
    const auto tokens = static_cast<double>(plan.shape.rows * plan.shape.seq_len);
    const double small_products =
        0.04 * std::max(0.0, static_cast<double>(tokens_for_full_speed(machine_)) / tokens - 1);
    const double update_tokens =
        static_cast<double>(settings_.schedule.global_batch * job_.seq_len()) / ranks;
    double bus_bytes = 0;
    for (const auto& [use, bytes] : plan.on_host) {
      if (use == "libraries") continue;
      // State crosses about three times an update; activations twice a micro-batch, mostly hidden.
      bus_bytes +=
          static_cast<double>(bytes) * (use == "activations" ? 0.5 * update_tokens / tokens : 3);
    }
    return 1 + recomputed_share.at(static_cast<std::size_t>(plan.shape.recompute)) +
           small_products + bus_bytes * flops_per_bus_byte / (update_tokens * flops_per_token_);
  }

  [[nodiscard]] std::string what_would_fit(const Plan& leanest) const {
    const int ranks = machine_.grid.layout.ranks();
    if (const auto plan = best(ranks, false)) {
      return fmt::format(
          "it would fit with schedule.micro_batch = {}, memory.recompute = '{}' and memory.offload "
          "= '{}'",
          plan->shape.rows, plan->recompute, plan->offload);
    }
    std::vector<std::string> remedies;
    if (Plan halved = leanest; settings_.optimizer.moments == "fp32") {
      for (auto* bytes : {&halved.on_device, &halved.on_host}) (*bytes)["moments"] /= 2;
      if (fits(halved)) remedies.emplace_back("with optimizer.moments = 'bf16'");
    }
    for (int more = 2 * ranks; more <= 4096; more *= 2) {
      if (!best(more, true)) continue;
      remedies.push_back(fmt::format("on {} ranks with that much each", more));
      break;
    }
    if (machine_.gpu && leanest.on_host.at("libraries") > machine_.host_memory_bytes)
      remedies.emplace_back("with more host memory");
    if (!remedies.empty()) return fmt::format("it would fit {}", fmt::join(remedies, ", or "));
    return fmt::format(
        "no number of ranks would do, since each holds the whole model; use {}{}devices with more "
        "memory",
        leanest.shape.type == DType::f32 ? "run.precision = 'bf16', or " : "",
        job_.recipe().objective().distillation > 0 ? "no distillation, or " : "");
  }

  const Job& job_;
  const Settings& settings_;
  const Machine& machine_;
  Use use_;
  double flops_per_token_ = job_.flops_per_token();
};

}  // namespace

Plan make_plan(const Job& job, const Machine& machine, Use use) {
  const auto unaligned = [](const model::Parameter& p) {
    return p.role == model::Role::matrix && (p.rows % 16 != 0 || p.columns % 16 != 0);
  };
  if (machine.gpu && job.settings().run.precision == "fp8" &&
      std::ranges::any_of(job.base().parameters().all, unaligned)) {
    job.schema().refuse(
        "run.precision",
        "a GPU's FP8 products need layer sizes that are multiples of 16; use 'bf16'");
  }
  const Planner planner(job, machine, use);
  const std::optional<Plan> plan = planner.best(machine.grid.layout.ranks(), /*obey_deck=*/true);
  if (!plan) planner.refuse_job();
  return *plan;
}

}  // namespace llmtrain::train
