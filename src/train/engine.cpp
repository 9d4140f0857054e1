#include "train/engine.hpp"

namespace llmtrain::train {

std::unique_ptr<Engine> Engine::start(const Job& job, const Machine& machine, const Plan& plan) {
  std::unique_ptr<device::Device> device;
  machine.world.agree([&] { device = machine.open_device(); });
  std::optional<double> nccl_deadline;
  // Later than the StallWatch, which can name the rank at fault.
  if (machine.uses_nccl) nccl_deadline = 1.25 * 60 * job.settings().parallel.timeout_minutes;
  auto grid = std::make_unique<parallel::Grid>(plan.layout, machine.world, *device, nccl_deadline);
  std::unique_ptr<Engine> engine;
  machine.world.agree(
      [&] { engine = std::make_unique<Engine>(job, plan, std::move(device), std::move(grid)); });
  return engine;
}

std::unique_ptr<Engine> Engine::counted(const Job& job, const Machine& machine, const Plan& plan,
                                        int rank) {
  auto device = device::open_counter(machine.kind(),
                                     machine.kind() == device::Kind::cpu ? machine.threads : 1);
  auto grid = std::make_unique<parallel::Grid>(
      plan.layout, parallel::Communicator::planned(rank, plan.layout.ranks()), *device);
  return std::make_unique<Engine>(job, plan, std::move(device), std::move(grid));
}

Engine::Engine(const Job& job, const Plan& plan, std::unique_ptr<device::Device> opened,
               std::unique_ptr<parallel::Grid> connected)
    : device(std::move(opened)),
      grid(std::move(connected)),
      sharding(plan.use == Use::base_model ? job.base().config() : job.config(),
               plan.use == Use::base_model ? job.base().parameters() : job.parameters(),
               grid->layout, grid->world.ranks().rank()),
      rank{*device, *grid, sharding},
      network(rank, job.base(), plan.shape,
              plan.use == Use::training
                  ? job.recipe().objective()
                  : Objective{.counts_predictions = job.recipe().objective().counts_predictions}),
      optimizer(rank, job.settings().optimizer, plan.shape.type, plan.placement,
                plan.use == Use::training),
      totals(*device, rank.world()) {
  if (plan.use == Use::base_model) return;
  recipe = job.recipe().build({job.settings(), job.base(), rank, rank.world(), *device, network,
                               optimizer, totals, plan.use == Use::training});
}

Score Engine::score(const data::Rows& data, Index rows, const std::string& label) {
  const std::optional<Score> own = recipe ? recipe->score(data, rows, label) : std::nullopt;
  return own ? *own : network.score(data, rows, label);
}

}  // namespace llmtrain::train
