#include "llmtrain/train/totals.hpp"

#include "llmtrain/kernels/elementwise.hpp"
#include "llmtrain/kernels/sums.hpp"

namespace llmtrain::train {

Totals::Totals(device::Device& device, parallel::Communicator ranks)
    : device_(device),
      ranks_(std::move(ranks)),
      sums_(device.allocate("workspace", DType::f64, 64, 1)) {}

void Totals::clear() {
  names_.clear();
  device_.run(kernels::Fill{sums_});
  if (alarm_) device_.run(kernels::Fill{alarm_});
}

void Totals::add(const std::string& name, Tensor terms, double factor) {
  const Index slot = std::ranges::find(names_, name) - names_.begin();
  if (slot == std::ssize(names_)) names_.push_back(name);
  device_.run(kernels::AddToTotal{terms, factor, sums_.row_range({slot, slot + 1})});
  if (alarm_ && name == "loss") device_.run(kernels::AddToTotal{terms, 0, alarm_});
}

Series Totals::read() const {
  std::vector<double> sums = download_fp64(device_, sums_.first_rows(std::ssize(names_)));
  ranks_.sum(sums);
  Series series;
  for (std::size_t i = 0; i < sums.size(); ++i) series.emplace_back(names_[i], sums[i]);
  return series;
}

double Totals::own(const std::string& name) const {
  return download_fp64(device_, sums_).at(std::ranges::find(names_, name) - names_.begin());
}

std::vector<double> download_fp64(const device::Device& device, Tensor tensor) {
  std::vector<double> values(tensor.elements());
  device.on_host(tensor, device::Device::Access::read, [&](auto bytes) {
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
  });
  return values;
}

}  // namespace llmtrain::train
