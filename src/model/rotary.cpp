#include "model/rotary.hpp"

#include <cmath>
#include <numbers>

#include "model/families.hpp"

namespace llmtrain::model {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr const char* base_key = "rope_theta";
constexpr const char* fraction_key = "partial_rotary_factor";

/// Moves a frequency towards its fully scaled value by `share`, cut to [0, 1].
void slow_down(double& frequency, double factor, double share) {
  frequency *= std::lerp(1.0, 1 / factor, std::clamp(share, 0.0, 1.0));
}

void scale_llama3(const ConfigFile& scaling, double original_length, Rotary& rotary) {
  const double factor = scaling.positive("factor");
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "it must exceed low_freq_factor");
  for (double& frequency : rotary.frequencies) {
    const double turns = original_length * frequency / turn;
    slow_down(frequency, factor, (high - turns) / (high - low));
  }
}

void scale_yarn(const ConfigFile& scaling, double original_length, double length, Rotary& rotary) {
  const double factor = scaling.positive("factor", length / original_length);
  const auto rotated = static_cast<double>(2 * rotary.frequencies.size());
  const auto pair_that_makes = [&](double turns) {
    return rotated * std::log(original_length / (turn * turns)) / (2 * std::log(rotary.theta));
  };
  double first = pair_that_makes(scaling.positive("beta_fast", 32));
  double last = pair_that_makes(scaling.positive("beta_slow", 1));
  if (scaling.get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rotated - 1);
  if (first == last) last += 0.001;
  for (std::size_t pair = 0; pair < rotary.frequencies.size(); ++pair) {
    slow_down(rotary.frequencies[pair], factor,
              (static_cast<double>(pair) - first) / (last - first));
  }

  const auto gain = [&](double weight) {
    return factor > 1 ? 1 + 0.1 * weight * std::log(factor) : 1;
  };
  const double above = scaling.get("mscale", 0.0);
  const double below = scaling.get("mscale_all_dim", 0.0);
  rotary.amplitude = scaling.get("attention_factor",
                                 above != 0 && below != 0 ? gain(above) / gain(below) : gain(1));
}

std::optional<ConfigFile> nested_object(const ConfigFile& file) {
  auto nested = file.object("rope_scaling");
  return nested ? nested : file.object("rope_parameters");
}

std::string type_key_of(const ConfigFile& nested) {
  return nested.mentions("rope_type") ? "rope_type" : "type";
}

/// A positive number that the nested object may hold, and otherwise the file itself.
struct Number {
  Number(const ConfigFile& file, const std::string& nested_key, const Field& outer)
      : holder(file), key(outer.key) {
    if (const auto nested = nested_object(file); nested && nested->find<double>(nested_key)) {
      holder = *nested;
      key = nested_key;
    }
    value = holder.positive(key, outer.fallback.get<double>());
  }

  [[noreturn]] void reject(const std::string& reason) const { holder.reject(key, reason); }

  ConfigFile holder;
  std::string key;
  double value = 0;
};

Number read_fraction(const ConfigFile& file, const Family& family) {
  const bool is_option = family.has("rotary_fraction");
  Number fraction(file, fraction_key,
                  is_option ? family.fields.at("rotary_fraction") : Field{fraction_key, 1});
  if (!is_option && fraction.value != 1) fraction.reject("this family rotates the whole head");
  if (fraction.value > 1) fraction.reject("expected at most 1");
  return fraction;
}

Index read_rotated_values(const ConfigFile& file, const Family& family, Index head_size) {
  const Number fraction = read_fraction(file, family);
  const auto rotated = static_cast<Index>(static_cast<double>(head_size) * fraction.value);
  if (rotated == 0)
    fraction.reject(fmt::format("it rotates none of a head's {} values; raise it", head_size));
  // An odd count is rounded up to whole pairs, as in Transformers.
  if (round_up(rotated, 2) > head_size || head_size > 4096) {
    file.reject(
        family.fields.at(family.has("head_size") ? "head_size" : "heads").key,
        fmt::format("rotary positions need an even head size, of at most 4096, not {}", head_size));
  }
  return rotated;
}

}  // namespace

Rotary read_rotary(const ConfigFile& file, const Config& config) {
  const Family& family = family_of(config);
  const Index rotated = read_rotated_values(file, family, config.head_size);
  Rotary rotary{.theta = Number(file, base_key, family.fields.at("rotary_base")).value};
  for (Index i = 0; i < rotated; i += 2) {
    rotary.frequencies.push_back(
        std::pow(rotary.theta, -static_cast<double>(i) / static_cast<double>(rotated)));
  }
  const auto nested = nested_object(file);
  if (!nested) return rotary;

  const std::string type_key = type_key_of(*nested);
  const auto type = nested->get<std::string>(type_key, "default");
  const auto length = static_cast<double>(config.positions);
  const std::string original_key = "original_max_position_embeddings";
  const double original_length = Number(file, original_key, {original_key, length}).value;
  if (type == "linear") {
    for (double& frequency : rotary.frequencies)
      slow_down(frequency, nested->positive("factor"), 1);
  } else if (type == "llama3") {
    scale_llama3(*nested, original_length, rotary);
  } else if (type == "yarn") {
    scale_yarn(*nested, original_length, length, rotary);
  } else if (type != "default") {
    nested->reject(type_key, "llmtrain has the rotary scalings linear, llama3 and yarn");
  }
  return rotary;
}

nlohmann::json with_old_rotary_keys(const ConfigFile& file, const Config& config) {
  nlohmann::json fields = file.json();
  if (!config.rotary) return fields;
  const auto erase_numbers = [](nlohmann::json& object) {
    object.erase(base_key);
    object.erase(fraction_key);
  };
  erase_numbers(fields);
  fields.erase("rope_parameters");
  fields.erase("rope_scaling");
  const Family& family = family_of(config);
  fields[family.fields.at("rotary_base").key] = config.rotary->theta;
  if (family.has("rotary_fraction"))
    fields[family.fields.at("rotary_fraction").key] = read_fraction(file, family).value;
  const auto nested = nested_object(file);
  if (nested && nested->get<std::string>(type_key_of(*nested), "default") != "default")
    erase_numbers(fields["rope_scaling"] = nested->json());
  return fields;
}

}  // namespace llmtrain::model
