#include "train/checkpoint.hpp"

#include <limits>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"
#include "llmtrain/kernels/elementwise.hpp"

namespace llmtrain::train {
namespace {

constexpr std::string_view format_name = "llmtrain checkpoint";
constexpr Index format_version = 1;

Index row_bytes(const StateArray& array) { return array.values.columns * size_of(DType::f32); }

/// Calls visit(rows, their values) on the rows that this rank holds, a piece at a time.
template <class Visit>
void for_each_piece(const StateArray& array, const Visit& visit) {
  constexpr Index piece_bytes = Index{4} << 20;
  array.rows.held.for_each_piece(divide_up(piece_bytes, row_bytes(array)), [&](Range rows) {
    visit(rows, array.values.row_range(rows.shifted(-array.rows.held.begin)));
  });
}

/// This rank's part, in these rows, of the array's checksum. That is a sum of row hashes, so it
/// does not depend on who holds which rows.
std::uint64_t hash_rows(const StateArray& array, Range rows, std::span<const std::byte> bytes) {
  const Index size = row_bytes(array);
  const Range counted = rows.intersect(array.rows.reported);
  std::uint64_t checksum = 0;
  for (Index row = counted.begin; row < counted.end; ++row)
    checksum += hash_bytes(bytes.subspan((row - rows.begin) * size, size), row);
  return checksum;
}

/// Returns this rank's part of the checksum.
std::uint64_t read_rows(const io::Hdf5Array& stored, const StateArray& array,
                        const device::Device& device) {
  // New pages cost more than reading does, and HDF5 would take them all on one thread.
  if (device.kind() == device::Kind::cpu) device.run(kernels::Fill{array.values});
  std::uint64_t checksum = 0;
  std::vector<float> wide;
  for_each_piece(array, [&](Range rows, const Tensor& piece) {
    device.on_host(piece, device::Device::Access::write, [&](std::span<std::byte> bytes) {
      const bool is_narrow = piece.type != DType::f32;
      wide.resize(is_narrow ? piece.elements() : 0);
      const auto target = is_narrow ? std::as_writable_bytes(std::span(wide)) : bytes;
      stored.read(rows, target);
      checksum += hash_rows(array, rows, target);
      if (is_narrow) round_to(piece.type, wide, bytes);
    });
  });
  return checksum;
}

std::uint64_t hash_series(const std::vector<double>& values) {
  return hash_bytes(std::as_bytes(std::span(values)));
}

}  // namespace

Index checkpoint_bytes(const std::vector<StateArray>& state) {
  Index bytes = 0;
  for (const StateArray& array : state) bytes += array.shape.front() * row_bytes(array);
  return bytes;
}

Index stated_step(const std::filesystem::path& file) {
  constexpr Index any_version = std::numeric_limits<Index>::max();
  return io::Hdf5Reader(file, format_name, any_version).integer_attribute("step");
}

CheckpointWriter::CheckpointWriter(const std::filesystem::path& file, const Identity& identity,
                                   const std::string& deck, const Position& position,
                                   std::vector<StateArray> state, Index alignment,
                                   parallel::Communicator ranks)
    : ranks_(std::move(ranks)),
      file_(file, format_name, format_version, ranks_, alignment),
      state_(std::move(state)),
      checksums_(state_.size()) {
  nlohmann::json header{{"step", position.step},
                        {"rows", position.rows},
                        {"tokens", position.tokens},
                        {"data", position.data},
                        {"milestones", position.milestones},
                        {"owes_validation", position.owes_validation},
                        {"settings", identity.settings},
                        {"fingerprints", identity.fingerprints},
                        {"given", identity.given},
                        {"updates", identity.updates},
                        {"series", nlohmann::json::array()}};
  for (const auto& [name, values] : position.log.series) header["series"].push_back(name);
  const std::string text = header.dump(1, ' ', false, nlohmann::json::error_handler_t::replace);
  // The log may have thousands of series, so the ranks meet once for all of them.
  std::vector<std::pair<io::Hdf5Array, std::span<const std::byte>>> of_root;
  const auto add = [&]<class T>(const std::string& name, std::span<const T> values) {
    const auto bytes = std::as_bytes(values);
    of_root.emplace_back(file_.create(name, io::stored_as<T>(), {std::ssize(values)}), bytes);
    sealed_.push_back(name);
    checksums_.push_back(ranks_.is_root() ? hash_bytes(bytes) : 0);
  };
  for (const StateArray& array : state_) sealed_.push_back(array.name);
  for (const auto& [name, values] : position.log.series) add("log/" + name, std::span(values));
  add("header", std::span(reinterpret_cast<const std::uint8_t*>(text.data()), text.size()));
  ranks_.on_root([&] {
    for (auto& [array, bytes] : of_root) array.write({0, array.shape().front()}, bytes);
  });
  file_.write_text("deck", deck);
  file_.set_attribute("step", position.step);
  for (const StateArray& array : state_) {
    const io::Hdf5Array stored = file_.create(array.name, io::Stored::f32, array.shape);
    offsets_.push_back(array.values.elements() > 0 ? stored.offset() : 0);
  }
}

void CheckpointWriter::write_rows(Index array, device::SideReader& reader) {
  const StateArray& source = state_[array];
  std::vector<float> wide;
  for_each_piece(source, [&](Range rows, const Tensor& piece) {
    std::span<const std::byte> bytes = reader.read(piece);
    if (piece.type != DType::f32) {
      wide.resize(piece.elements());
      widen(piece.type, bytes, wide);
      bytes = std::as_bytes(std::span(wide));
    }
    checksums_[array] += hash_rows(source, rows, bytes);
    bulk_.write(offsets_[array] + rows.begin * row_bytes(source), bytes);
  });
}

void CheckpointWriter::sync() const { file_.raw_file().sync(); }

void CheckpointWriter::commit() {
  ranks_.sum(checksums_);
  for (std::size_t i = 0; i < sealed_.size(); ++i)
    file_.set_attribute("checksum", format_hash(checksums_[i]), sealed_[i]);
  file_.commit();
}

CheckpointReader::CheckpointReader(std::filesystem::path file, Index step,
                                   parallel::Communicator ranks)
    : path_(std::move(file)), ranks_(std::move(ranks)) {
  read_together([&] {
    read_header();
    if (position_.step != step)
      fail("{}: holds update {}, not {}", path_.string(), position_.step, step);
  });
}

void CheckpointReader::read_together(const std::function<void()>& work) const {
  try {
    ranks_.agree(work);
  } catch (const Error& error) {
    if (error.status() == ExitStatus::failed) throw DamagedCheckpoint(error);
    throw;
  }
}

void CheckpointReader::verify(const std::string& name, std::uint64_t checksum) const {
  if (file_->text_attribute("checksum", name) != format_hash(checksum)) {
    fail("{}: /{} does not match its checksum", path_.string(), name);
  }
}

void CheckpointReader::read_header() {
  if (!std::filesystem::exists(path_)) fail("{}: the file is missing", path_.string());
  const io::Hdf5Reader& file = file_.emplace(path_, format_name, format_version);
  const std::string text = file.text("header");
  verify("header", hash_text(text));
  const auto header = nlohmann::json::parse(text);
  header.at("step").get_to(position_.step);
  header.at("rows").get_to(position_.rows);
  header.at("tokens").get_to(position_.tokens);
  header.at("data").get_to(position_.data);
  header.at("milestones").get_to(position_.milestones);
  header.at("owes_validation").get_to(position_.owes_validation);
  header.at("settings").get_to(identity_.settings);
  header.at("fingerprints").get_to(identity_.fingerprints);
  header.at("given").get_to(identity_.given);
  header.at("updates").get_to(identity_.updates);
  for (const std::string name : header.at("series")) {
    position_.log.series[name] = file.read_all<double>("log/" + name);
    verify("log/" + name, hash_series(position_.log.series[name]));
  }
}

void CheckpointReader::read(const std::vector<StateArray>& state,
                            const device::Device& device) const {
  Progress progress("reading the checkpoint", std::ssize(state));
  std::vector<std::uint64_t> checksums;
  read_together([&] {
    for (const StateArray& array : state) {
      if (!file_->has(array.name) || file_->array(array.name).shape() != array.shape) {
        refuse(
            "{}: there is no /{} of shape [{}], so it is of another model or pattern; use the "
            "run's own deck.in, "
            "or a new run.dir",
            path_.string(), array.name, fmt::join(array.shape, ", "));
      }
      checksums.push_back(read_rows(file_->array(array.name), array, device));
      progress.advance(1);
    }
  });
  ranks_.sum(checksums);
  read_together([&] {
    for (std::size_t i = 0; i < state.size(); ++i) verify(state[i].name, checksums[i]);
  });
}

}  // namespace llmtrain::train
