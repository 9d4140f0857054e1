#include "train/engine.hpp"

namespace llmtrain::train {

std::unique_ptr<Engine> Engine::start(const Job& job, const Machine& machine, const Plan& plan) {
  const parallel::Grid& grid = machine.grid;
  std::unique_ptr<device::Device> device;
  grid.world.agree([&] { device = machine.open_device(); });
  auto collectives = machine.uses_nccl
                         ? parallel::open_nccl_collectives(
                               *device, grid.data, 60 * job.settings().parallel.timeout_minutes)
                         : parallel::open_host_collectives(*device, grid.data);
  std::unique_ptr<Engine> engine;
  grid.world.agree([&] {
    engine =
        std::make_unique<Engine>(job, plan, std::move(device), grid.data, std::move(collectives));
  });
  return engine;
}

std::unique_ptr<Engine> Engine::counted(const Job& job, const Machine& machine,
                                        const parallel::Layout& layout, const Plan& plan) {
  const parallel::Communicator ranks = parallel::Grid::planned(layout).data;
  auto device = device::open_counter(machine.kind(),
                                     machine.kind() == device::Kind::cpu ? machine.threads : 1);
  auto collectives = parallel::open_host_collectives(*device, ranks);
  return std::make_unique<Engine>(job, plan, std::move(device), ranks, std::move(collectives));
}

Engine::Engine(const Job& job, const Plan& plan, std::unique_ptr<device::Device> opened,
               const parallel::Communicator& ranks,
               std::unique_ptr<parallel::Collectives> connected)
    : device(std::move(opened)),
      collectives(std::move(connected)),
      network({*device, ranks, *collectives}, job.base(), plan.shape,
              plan.use == Use::training ? job.recipe().objective() : Objective{}),
      optimizer({*device, ranks, *collectives}, job.settings().optimizer, plan.placement,
                plan.use == Use::training),
      totals(*device, ranks) {
  if (plan.use == Use::base_model) return;
  recipe = job.recipe().build({job.settings(), job.base(), ranks, *collectives, *device, network,
                               optimizer, totals, plan.use == Use::training});
}

}  // namespace llmtrain::train
