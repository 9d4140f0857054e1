#include "train/checkpoint.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "llmtrain/core/console.hpp"
#include "llmtrain/core/hash.hpp"

namespace llmtrain::train {
namespace {

constexpr std::string_view format_name = "llmtrain checkpoint";
constexpr Index format_version = 1;

using Access = device::Device::Access;

/// Calls move(rows, bytes) on the rows that this rank reads or writes, a piece at a time, and
/// returns its part of the array's checksum. That is a sum of row hashes, so it does not depend on
/// who holds which rows.
template <class Move>
std::uint64_t move_rows(const StateArray& array, const device::Device& device, Access access,
                        const Move& move) {
  constexpr Index piece_bytes = Index{16} << 20;
  const Index row_bytes = array.values.columns * size_of(DType::f32);
  std::uint64_t checksum = 0;
  std::vector<float> widened;
  const auto [held, reported] = array.rows;
  (access == Access::read ? reported : held)
      .for_each_piece(divide_up(piece_bytes, row_bytes), [&](Range rows) {
        const auto move_and_hash = [&](std::span<std::byte> bytes) {
          move(rows, bytes);
          const Range counted = rows.intersect(array.rows.reported);
          for (Index row = counted.begin; row < counted.end; ++row)
            checksum += hash_bytes(bytes.subspan((row - rows.begin) * row_bytes, row_bytes), row);
        };
        const Tensor piece = array.values.row_range(rows.shifted(-array.rows.held.begin));
        device.on_host(piece, access, [&](std::span<std::byte> bytes) {
          if (piece.type == DType::f32) return move_and_hash(bytes);
          widened.resize(piece.elements());
          if (access == Access::read) widen(piece.type, bytes, widened);
          move_and_hash(std::as_writable_bytes(std::span(widened)));
          if (access == Access::write) round_to(piece.type, widened, bytes);
        });
      });
  return checksum;
}

std::uint64_t hash_series(const std::vector<double>& values) {
  return hash_bytes(std::as_bytes(std::span(values)));
}

}  // namespace

void write_checkpoint(const std::filesystem::path& file, const Identity& identity,
                      const std::string& deck, const Position& position,
                      const std::vector<StateArray>& state, const device::Device& device,
                      const parallel::Communicator& ranks) {
  io::Hdf5Writer out(file, format_name, format_version, ranks);
  const auto seal = [&](const std::string& name, std::uint64_t own_part) {
    out.set_attribute("checksum", format_hash(ranks.sum_of(own_part)), name);
  };
  nlohmann::json header{{"step", position.step},
                        {"rows", position.rows},
                        {"tokens", position.tokens},
                        {"data", position.data},
                        {"milestones", position.milestones},
                        {"settings", identity.settings},
                        {"fingerprints", identity.fingerprints},
                        {"given", identity.given},
                        {"updates", identity.updates},
                        {"series", nlohmann::json::array()}};
  for (const auto& [name, values] : position.log.series) {
    header["series"].push_back(name);
    out.write_all<double>("log/" + name, values);
    seal("log/" + name, ranks.is_root() ? hash_series(values) : 0);
  }
  const std::string text = header.dump(1, ' ', false, nlohmann::json::error_handler_t::replace);
  out.write_text("header", text);
  seal("header", ranks.is_root() ? hash_text(text) : 0);
  out.write_text("deck", deck);
  out.set_attribute("step", position.step);

  Progress progress("saving", std::ssize(state));
  for (const StateArray& array : state) {
    io::Hdf5Array stored = out.create(array.name, io::Stored::f32, array.shape);
    std::uint64_t checksum = 0;
    ranks.agree([&] {
      checksum = move_rows(array, device, Access::read,
                           [&](Range rows, auto bytes) { stored.write(rows, bytes); });
    });
    seal(array.name, checksum);
    progress.advance(1);
  }
  out.commit();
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
      const io::Hdf5Array stored = file_->array(array.name);
      checksums.push_back(move_rows(array, device, Access::write,
                                    [&](Range rows, auto bytes) { stored.read(rows, bytes); }));
      progress.advance(1);
    }
  });
  ranks_.sum(checksums);
  read_together([&] {
    for (std::size_t i = 0; i < state.size(); ++i) verify(state[i].name, checksums[i]);
  });
}

}  // namespace llmtrain::train
