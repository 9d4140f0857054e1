#include "recipes/speculator/state.hpp"

#include <cmath>

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/train/master_weights.hpp"
#include "recipes/speculator/files.hpp"

namespace llmtrain::recipes::speculator {

State::State(const train::Context& context, const Heads& heads)
    : context_(context),
      heads_(heads),
      is_aliased_(heads.type() == DType::f32 &&
                  context.optimizer.placement().values == device::Memory::device) {
  for (const Array& array : heads.sizes().arrays()) {
    const Range own = context.ranks.share({0, array.rows});
    const Tensor memory = is_aliased_ ? heads.weights().of(array).row_range(own) : Tensor{};
    masters_.push_back({array, own,
                        context.optimizer.add_beside(array.name(), array.rows, array.columns,
                                                     {.decays = true}, memory)});
  }
}

void State::load(const Master& master,
                 const std::function<void(Range, std::span<float>)>& read) const {
  context_.ranks.agree([&] {
    train::upload_rows(
        context_.device, {.columns = master.array.columns}, 0,
        [&](auto /*id*/, Range rows, std::span<float> values) { read(rows, values); }, master.own,
        master.values);
  });
}

void State::initialise(const Options& options) const {
  std::optional<StoredSpeculator> stored;
  if (options.from) context_.ranks.agree([&] { stored.emplace(*options.from); });
  for (const Master& master : masters_) {
    const Array& array = master.array;
    if (stored) {
      load(master, std::bind_front(&StoredSpeculator::read, &*stored, array));
    } else if (array.is_vector()) {
      context_.device.run(kernels::Fill{master.values, array.part == gain ? 1.0F : 0.0F});
    } else {
      const RandomStream random{static_cast<std::uint64_t>(context_.settings.run.seed),
                                Purpose::initial_speculator,
                                narrow<std::uint32_t>(array.head * part_count + array.part)};
      context_.device.run(kernels::FillNormal{
          master.values, 1 / std::sqrt(static_cast<float>(heads_.sizes().width)), random,
          master.own.begin});
    }
  }
}

void State::publish() const {
  const parallel::Channel& world = context_.rank.grid.world;
  for (const auto& [array, own, values] : masters_) {
    const Tensor whole = heads_.weights().of(array);
    if (!is_aliased_)
      context_.device.run(kernels::Combine{.in = values, .out = whole.row_range(own)});
    world.gather_rows(whole);
  }
  world.wait();
}

void State::step(const train::Update& update, const Tensors& gradients) const {
  const parallel::Channel& world = context_.rank.grid.world;
  std::vector<train::Gradient> own_rows;
  for (const Master& master : masters_) {
    world.reduce_rows(gradients.of(master.array));
    own_rows.push_back(
        train::stored_gradient(context_.device, gradients.of(master.array).row_range(master.own)));
  }
  world.wait();
  context_.optimizer.step(update, own_rows);
}

void State::export_to(const std::filesystem::path& folder) const {
  const auto read = [&](const Array& array, Range rows, std::span<float> values) {
    const Master& master = *std::ranges::find(masters_, array.name(),
                                              [](const Master& each) { return each.array.name(); });
    std::ranges::copy(train::download_rows(context_.device, master.values, master.own.begin, rows),
                      values.begin());
  };
  export_speculator(folder, heads_.sizes(), context_.base, read, context_.ranks);
}

}  // namespace llmtrain::recipes::speculator
