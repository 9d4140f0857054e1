#include "train/log.hpp"

#include <limits>

#include "llmtrain/io/hdf5.hpp"

namespace llmtrain::train {
namespace {

auto members(auto& series, const std::string& group) {
  return std::pair{series.lower_bound(group + '/'), series.lower_bound(group + char{'/' + 1})};
}

}  // namespace

void Log::add(const std::string& group, Index step, const Series& values) {
  constexpr double missing = std::numeric_limits<double>::quiet_NaN();
  const std::string prefix = group + "/";
  std::vector<double>& steps = series[prefix + "step"];
  if (steps.empty() || steps.back() != static_cast<double>(step))
    steps.push_back(static_cast<double>(step));
  const std::size_t row = steps.size() - 1;
  for (const auto& [name, value] : values) {
    series[prefix + name].resize(row, missing);
    series[prefix + name].push_back(value);
  }
  for (auto [at, end] = members(series, group); at != end; ++at)
    at->second.resize(row + 1, missing);
}

std::vector<std::string> Log::groups() const {
  std::vector<std::string> names;
  for (auto at = series.begin(); at != series.end(); at = members(series, names.back()).second)
    names.push_back(at->first.substr(0, at->first.find('/')));
  return names;
}

std::span<const double> Log::column(const std::string& name) const {
  const auto found = series.find(name);
  return found == series.end() ? std::span<const double>{} : found->second;
}

Series Log::row(const std::string& group, std::size_t number) const {
  Series values;
  for (auto [at, end] = members(series, group); at != end; ++at) {
    std::string name = at->first.substr(group.size() + 1);
    if (name != "step") values.emplace_back(std::move(name), at->second.at(number));
  }
  return values;
}

void Log::write(const std::filesystem::path& file, const parallel::Layout& layout) const {
  io::Hdf5Writer out(file, "llmtrain log", 1);
  out.set_attribute("ranks", layout.ranks());
  out.set_attribute("tensor", layout.tensor);
  out.set_attribute("pipeline", layout.pipeline);
  out.set_attribute("context", layout.context);
  out.set_attribute("expert", layout.expert);
  auto all = series;
  for (const char* name :
       {"train/step", "train/loss", "train/lr", "train/grad_norm", "train/tokens",
        "train/tokens_per_second", "valid/step", "valid/loss", "valid/perplexity"}) {
    all.try_emplace(name);  // readers can count on these from the start
  }
  for (const auto& [name, values] : all) {
    if (name.ends_with("/step") || name.ends_with("/tokens")) {
      out.write_all<Index>(name, std::vector<Index>(values.begin(), values.end()));
    } else {
      out.write_all<double>(name, values);
    }
  }
  out.commit();
}

}  // namespace llmtrain::train
