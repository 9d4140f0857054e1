#include "train/machine.hpp"

#include <array>
#include <cstdlib>
#include <numeric>

#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"

namespace llmtrain::train {
namespace {

bool slurm_granted_gpus() {
  return std::ranges::any_of(std::array{"SLURM_STEP_GPUS", "SLURM_JOB_GPUS"}, [](const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr && *value != '\0';
  });
}

}  // namespace

int share_cores(const parallel::Communicator& node) {
  const std::vector<int> cores = device::allowed_cores();
  std::vector<Index> users(node.max_of(cores.back()) + 1);
  for (const int core : cores) users[core] = 1;
  node.sum(users);
  double share = 0;
  for (const int core : cores) share += 1 / static_cast<double>(users[core]);
  device::use_host_threads(std::max(1, static_cast<int>(share + 1e-6)));
  return device::host_threads();
}

std::vector<device::Gpu> chosen_gpus(const Job& job) {
  const std::string& wish = job.settings().run.device;
  if (wish == "cpu") return {};
  const device::GpuSurvey survey = device::survey_gpus();
  if (survey.usable.empty() && (wish == "cuda" || slurm_granted_gpus())) {
    job.schema().refuse(
        "run.device",
        fmt::format("{}no GPU is usable ({}); set run.device = 'cpu' to do without",
                    wish == "cuda" ? "" : "Slurm granted GPUs, but ", survey.why_none));
  }
  if (job.settings().run.precision == "fp8" &&
      !std::ranges::all_of(survey.usable, &device::Gpu::has_fp8)) {
    job.schema().refuse("run.precision",
                        "FP8 needs a GPU of compute capability 8.9 or later; use 'bf16'");
  }
  return survey.usable;
}

Machine Machine::discover(const Job& job, const parallel::Communicator& world) {
  const parallel::Communicator node = world.same_node();
  Machine machine{.world = world, .ranks_per_node = 0, .threads = share_cores(node)};
  for (const Index size : world.gather_all(node.size()))
    machine.ranks_per_node = std::gcd(machine.ranks_per_node, static_cast<int>(size));
  std::vector<device::Gpu> gpus;
  world.agree([&] { gpus = chosen_gpus(job); });
  const auto with_gpu = world.sum_of<Index>(gpus.empty() ? 0 : 1);
  if (with_gpu != 0 && with_gpu != world.size()) {
    job.schema().refuse("run.device",
                        fmt::format("only {} of {} ranks see a GPU; give each one, or use 'cpu'",
                                    with_gpu, world.size()));
  }
  machine.memory_bytes = machine.host_memory_bytes =
      world.min_of(device::host_memory_bytes() / node.size());
  machine.program_bytes = world.max_of(device::peak_resident_bytes());
  if (!gpus.empty()) {
    // Slurm may show each rank only its own GPU, so ranks that share one are found by its identity.
    machine.visible_gpus = narrow<int>(gpus.size());
    machine.gpu = gpus[node.rank() % gpus.size()];
    const Index sharers =
        std::ranges::count(node.gather_all(machine.gpu->identity), machine.gpu->identity);
    Index available = 0;
    world.agree([&] { available = device::free_bytes(*machine.gpu); });
    machine.memory_bytes = world.min_of(available / sharers);
    machine.uses_nccl = world.max_of(sharers) == 1 && world.size() > 1 &&
                        parallel::has_nccl();  // NCCL refuses a shared GPU
  }
  return machine;
}

device::Kind Machine::kind() const {
  if (gpu) return device::Kind::cuda;
  return device::requested_rehearsal() ? device::Kind::rehearsal : device::Kind::cpu;
}

std::unique_ptr<device::Device> Machine::open_device() const {
  if (gpu) return device::open_gpu(*gpu);
  const auto pace = device::requested_rehearsal();
  return pace ? device::open_rehearsal(*pace) : device::open_host();
}

std::optional<double> Machine::data_sheet_rate() const {
  for (const auto& [model, rate] : {std::pair{"H100 NVL", 835e12},
                                    {"H200 NVL", 835e12},
                                    {"H100 PCIe", 756e12},
                                    {"H100", 989e12},
                                    {"H200", 989e12},
                                    {"A100", 312e12}}) {
    if (gpu && gpu->name.find(model) != std::string::npos) return rate;
  }
  return {};
}

double Machine::measure_product_rate(DType type, double seconds) const {
  const Index rows = gpu ? 8192 : std::clamp<Index>(Index{512} * threads, 1024, 4096);
  const auto device = open_device();
  // Constant factors draw less power than real ones, and would run at a higher clock rate.
  const Tensor noise = device->allocate("workspace", DType::f32, rows, rows);
  device->run(kernels::FillNormal{noise});
  const auto matrix = [&] {
    const Tensor memory = device->allocate("workspace", type, rows, rows);
    device->run(kernels::Combine{.in = noise, .out = memory});
    return memory;
  };
  const Tensor a = matrix();
  const Tensor b = matrix();
  const Tensor c = matrix();
  double best = 0;
  // Which of a square and a cache-sized product is the faster depends on the processor.
  for (const Index width : {rows, rows * 9 / 16}) {
    const kernels::Matmul product{.left = kernels::plain(a.reshaped(rows, width)),
                                  .right = kernels::plain(b.reshaped(width, width)),
                                  .out = c.reshaped(rows, width)};
    double spent = 0;
    for (int i = 0; i < 2 || spent < seconds / 2; ++i) {
      device->synchronize();
      world.barrier();
      const Stopwatch clock;
      device->run(product);
      device->synchronize();
      const double taken = world.max_of_real(clock.seconds());
      spent += i == 0 ? 0 : taken;
      best = std::max(best, 2 * static_cast<double>(rows * width * width * world.size()) / taken);
    }
  }
  return best;
}

}  // namespace llmtrain::train
