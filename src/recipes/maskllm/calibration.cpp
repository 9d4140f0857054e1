#include "recipes/maskllm/calibration.hpp"

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/matmul.hpp"
#include "llmtrain/kernels/sums.hpp"
#include "recipes/maskllm/tiles.hpp"

namespace llmtrain::recipes::maskllm {
namespace {

/// Enough for a product to take far longer than adding it to the sum.
constexpr Index tokens_per_chunk = 2048;
/// Rows that are whole pages apart compete for a few cache sets, which halves a tile's speed.
constexpr Index row_padding = 16;

}  // namespace

Calibration::Calibration(const train::Context& context, const Options& options,
                         device::Arena& memory, bool off_diagonal)
    : context_(context),
      options_(options),
      seq_len_(context.settings.data.seq_len.value()),
      rows_per_chunk_(std::min(options.calibration_rows, divide_up(tokens_per_chunk, seq_len_))),
      block_(context.rank, context.base, context.network.type(), seq_len_, memory) {
  const DType type = context.network.type();
  const Index tokens = rows_per_chunk_ * seq_len_;
  // Where only the diagonal is wanted, narrower tiles spend less on the rest.
  const Index step = tile_size(context.device) / (off_diagonal ? 1 : 4);
  Index widest = 0;
  for (const model::ParameterId id : options.masked_ids()) {
    const model::Parameter& matrix = context.base.parameters()[id];
    if (inputs_.contains(site_of(matrix))) continue;
    inputs_[site_of(matrix)].values =
        memory.take(type, tokens, matrix.columns + row_padding).column_range({0, matrix.columns});
    widest = std::max(widest, std::min(step, matrix.columns));
    Range{0, matrix.columns}.for_each_piece(step, [&](Range rows) {
      const Range columns{rows.begin, off_diagonal ? matrix.columns : rows.end};
      bands_.push_back({site_of(matrix), rows, columns,
                        memory.take(DType::f64, rows.size() * columns.size(), 1)});
    });
  }
  for (int worker = 0; worker < context.device.workers(); ++worker)
    products_.push_back(memory.take(DType::f32, widest, widest));
  const Index chunks = divide_up(options.calibration_rows, rows_per_chunk_);
  for (Index i = 0; i < divide_up(chunks, context.ranks.size()); ++i)
    streams_.push_back(memory.take(type, tokens, context.base.config().width));
}

void Calibration::for_each_chunk(const std::function<void(Range, Tensor)>& visit) const {
  const Range own = context_.ranks.share({0, divide_up(rows_, rows_per_chunk_)});
  context_.device.synchronize();  // no device collective may be pending when MPI is next called
  context_.ranks.agree([&] {
    for (Index chunk = own.begin; chunk < own.end; ++chunk) {
      visit(Range{0, rows_per_chunk_}.shifted(chunk * rows_per_chunk_).intersect({0, rows_}),
            streams_[chunk - own.begin]);
    }
  });
}

Index Calibration::begin(const data::TrainingRows& data) {
  tiles_.clear();
  for (const Tile& band : bands_) {
    band.columns.for_each_piece(tile_size(context_.device), [&](Range columns) {
      const Index first = band.rows.size() * (columns.begin - band.columns.begin);
      const Tensor room = band.sum.row_range({first, band.sum.rows});
      tiles_.push_back(
          {band.site, band.rows, columns, room.reshaped(band.rows.size(), columns.size())});
    });
  }
  data_ = &data;
  rows_ = std::min(options_.calibration_rows, data.rows_per_pass());
  for_each_chunk([&](Range rows, Tensor stream) { block_.embed(data, rows, stream); });
  return rows_;
}

void Calibration::note_input(model::ParameterId weight, Tensor input) {
  const model::Parameter& matrix = context_.base.parameters()[weight];
  if (!options_.masks(matrix)) return;
  Inputs& inputs = inputs_.at(site_of(matrix));
  const Range tokens = Range{0, input.rows}.shifted(inputs.count);
  context_.device.run(kernels::Combine{.in = input, .out = inputs.values.row_range(tokens)});
  inputs.count = tokens.end;
}

void Calibration::add_products() const {
  const device::Device& device = context_.device;
  run_alone(device, std::ssize(tiles_), [&](Index number, int worker) {
    const Tile& tile = tiles_[number];
    const Inputs& inputs = inputs_.at(tile.site);
    if (inputs.count == 0) return;
    const Tensor x = inputs.values.first_rows(inputs.count);
    const Tensor product = products_[worker].reshaped(tile.sum.rows, tile.sum.columns);
    device.run(kernels::Matmul{.left = kernels::transposed(x.column_range(tile.rows)),
                               .right = kernels::plain(x.column_range(tile.columns)),
                               .out = product});
    device.run(kernels::AddToTotals{product, tile.sum});
  });
}

void Calibration::measure(bool advance) {
  const device::Device& device = context_.device;
  for (const Tile& tile : tiles_) device.run(kernels::Fill{tile.sum});
  for_each_chunk([&](Range rows, Tensor stream) {
    for (auto& [site, inputs] : inputs_) inputs.count = 0;
    block_.run(*data_, rows, stream, advance ? stream : Tensor{},
               std::bind_front(&Calibration::note_input, this));
    add_products();
  });
  for (const Tile& band : bands_) context_.rank.grid.world.sum(band.sum);
  device.synchronize();
}

void Calibration::advance() {
  for_each_chunk([&](Range rows, Tensor stream) { block_.run(*data_, rows, stream, stream); });
}

std::vector<float> Calibration::hessian_of(const Tile& tile) const {
  const std::vector<double> sums = train::download_fp64(context_.device, tile.sum);
  std::vector<float> values(sums.size());
  const double factor = 2 / static_cast<double>(rows_);
  std::ranges::transform(sums, values.begin(),
                         [&](double sum) { return static_cast<float>(factor * sum); });
  return values;
}

std::vector<float> Calibration::diagonal(const model::Parameter& matrix) const {
  std::vector<float> diagonal;
  for (const Tile& tile : tiles_) {
    if (tile.site != site_of(matrix) || tile.rows != tile.columns) continue;
    const std::vector<float> values = hessian_of(tile);
    for (Index i = 0; i < tile.rows.size(); ++i)
      diagonal.push_back(values[i * (tile.rows.size() + 1)]);
  }
  return diagonal;
}

void Calibration::write_hessian(const model::Parameter& matrix, std::span<const float> diagonal,
                                Tensor out) const {
  const device::Device& device = context_.device;
  run_alone(device, std::ssize(tiles_), [&](Index number, int worker) {
    const Tile& tile = tiles_[number];
    if (tile.site != site_of(matrix)) return;
    std::vector<float> values = hessian_of(tile);
    for (Index i = 0; tile.rows == tile.columns && i < tile.rows.size(); ++i)
      values[i * (tile.rows.size() + 1)] = diagonal[tile.rows.begin + i];
    const Tensor arrived = products_[worker].reshaped(tile.sum.rows, tile.sum.columns);
    device.upload(values, arrived);
    device.run(kernels::Combine{.in = arrived, .out = out.block(tile.rows, tile.columns)});
  });
}

}  // namespace llmtrain::recipes::maskllm
