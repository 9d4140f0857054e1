#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "llmtrain/train/master_weights.hpp"

namespace llmtrain::train {

/// The recipe that trains every parameter of the base model, and exports that model.
class FullTraining : public Recipe {
 public:
  FullTraining(const Context& context, bool decays_vectors);

  void load_frozen() override {}
  void initialise(const data::TrainingRows& /*data*/) override { masters_.load_base(); }
  Series update(const Update& update) override;
  void set_result_weights() override { masters_.publish(model::any_parameter); }
  [[nodiscard]] std::string result_name() const override { return "trained"; }
  void export_to(const std::filesystem::path& folder) override;

 protected:
  [[nodiscard]] const Context& context() const { return context_; }
  void keep_zeros_of(const std::vector<model::ParameterId>& matrices) { sparse_ = matrices; }

 private:
  Context context_;
  MasterWeights masters_;
  std::vector<model::ParameterId> sparse_;
};

}  // namespace llmtrain::train
