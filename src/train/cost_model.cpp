#include "train/cost_model.hpp"

#include <cmath>

#include "llmtrain/model/flops.hpp"

// The GPU constants are fitted to published single-H100 throughputs, and the CPU's to runs on two
// cores; docs/parallel.md compares predictions with both.

namespace llmtrain::train {
namespace {

constexpr double gpu_product_share = 0.68;  // of the data sheet's rate
constexpr double fp8_gain = 1.7;
constexpr double host_bus = 25e9;

double real(Index count) { return static_cast<double>(count); }

double flops_per_weight(const Objective& objective, const model::Parameter& parameter) {
  if (!objective.needs_gradient) return 2;
  return 4 + (objective.needs_gradient(parameter) ? 2 : 0) + (objective.distillation > 0 ? 2 : 0);
}

double block_flops(const model::Source& base, const Objective& objective) {
  const auto& blocks = base.parameters().blocks;
  const Range ids{blocks.front().ids.begin, blocks.back().ids.end};
  double flops = 0;
  for (model::ParameterId id = ids.begin; id < ids.end; ++id) {
    const model::Parameter& parameter = base.parameters()[id];
    flops +=
        flops_per_weight(objective, parameter) * model::visited_elements(base.config(), parameter);
  }
  return flops / real(std::ssize(blocks));
}

double head_flops(const model::Source& base, const Objective& objective) {
  if (objective.own_head_flops) return *objective.own_head_flops;
  const model::Parameter& head = base.parameters()[base.parameters().head];
  return flops_per_weight(objective, head) * real(head.rows * head.columns);
}

}  // namespace

Speeds Speeds::nominal(const Job& job, const Machine& machine, DType type) {
  const ParallelOptions& options = job.settings().parallel;
  if (machine.gpu) {
    const double peak = machine.data_sheet_rate().value_or(300e12);
    return {gpu_product_share * peak / (type == DType::f32 ? 16 : 1),
            std::max(1.5e12, peak / 400),
            1e9 * options.node_bandwidth.value_or(300),
            1e9 * options.network_bandwidth.value_or(40),
            2e-6,
            6e-6,
            true};
  }
  return {100e9 * machine.threads,
          std::min(20e9 * machine.threads, 100e9),
          1e9 * options.node_bandwidth.value_or(5),
          1e9 * options.network_bandwidth.value_or(5),
          5e-6,
          20e-6};
}

double head_in_layers(const Job& job) {
  const Objective objective = job.recipe().objective();
  const double attention = model::attention_flops_per_token(job.base().config(), 0, job.seq_len());
  return head_flops(job.base(), objective) / (block_flops(job.base(), objective) + 5 * attention);
}

Index CostModel::tokens_for_full_speed(const Machine& machine) {
  return machine.gpu ? 8192 : std::clamp<Index>(Index{256} * machine.threads, 1024, 8192);
}

CostModel::CostModel(const Job& job, const Speeds& speeds, int ranks_per_node, Use use,
                     device::BytesByUse state_bytes)
    : config_(job.base().config()),
      speeds_(speeds),
      ranks_per_node_(ranks_per_node),
      batch_(job.settings().schedule.global_batch),
      state_bytes_(std::move(state_bytes)) {
  const Objective objective = use == Use::training ? job.recipe().objective() : Objective{};
  trains_ = static_cast<bool>(objective.needs_gradient);
  distils_ = objective.distillation > 0;
  block_products_ = block_flops(job.base(), objective);
  head_products_ = head_flops(job.base(), objective);
  for (Index layer = 0; layer < config_.layers; ++layer)
    attention_ +=
        model::attention_flops_per_token(config_, layer, job.seq_len()) / real(config_.layers);
  const model::Parameters& parameters = job.parameters();
  block_parameters_ = parameters.blocks.front().ids.size();
  for (const model::Parameter& parameter : parameters.all) {
    const double elements = real(parameter.rows * parameter.columns);
    // Of the mean layer, since a model may drop sub-blocks.
    if (parameter.layer)
      (parameter.expert ? expert_elements_ : dense_elements_) += elements / real(config_.layers);
    if (!parameter.layer) table_elements_ += elements;
    if (trains_ && objective.needs_gradient(parameter))
      (parameter.layer ? trained_block_share_ : trained_table_elements_) += elements;
  }
  trained_block_share_ /=
      std::max(1.0, real(config_.layers) * (dense_elements_ + expert_elements_));
}

/// One plan's arithmetic. Times are of one micro-batch unless they are said to be an update's.
class CostModel::Estimate {
 public:
  Estimate(const CostModel& model, const Plan& plan)
      : model_(model),
        config_(model.config_),
        speeds_(model.speeds_),
        plan_(plan),
        layout_(plan.layout),
        slice_(config_, 0, layout_.tensor),
        bytes_(real(size_of(plan.shape.type))) {
    // Scoring has no batch, and usually rows in plenty.
    const Index rows = plan.use == Use::training ? plan.shape.gradient_rows
                                                 : 16 * plan.shape.rows * layout_.ranks();
    const Index passes = passes_for(layout_, rows, plan.shape.rows);
    gradients_ = real(model.batch_) / real(rows);
    passes_ = real(passes);
    // The longest of its micro-batches decides for the ranks that wait for each other.
    const double own_rows = real(divide_up(rows, layout_.row_groups()));
    tokens_ = (layout_.pipeline > 1 ? std::ceil(own_rows / passes_) : own_rows / passes_) *
              real(plan.shape.seq_len) / layout_.context;
    const auto recompute = plan.shape.recompute;
    forwards_ = 1 + (model.distils_ ? 1 : 0) + (recompute == model::Recompute::block ? 1 : 0);
  }

  [[nodiscard]] Prediction update() const {
    const double block = block_seconds();
    const double head = head_seconds();
    // Stages keep in step, so each round of chunks takes as long as its slowest.
    double layers = 0;
    double slowest = 0;
    Range{0, std::ssize(layout_.chunks)}.for_each_piece(layout_.pipeline, [&](Range round) {
      const auto chunks = std::span(layout_.chunks).subspan(round.begin, round.size());
      const double most = real(std::ranges::max(chunks));
      const double last =
          real(chunks.back()) * block + (round.end == std::ssize(layout_.chunks) ? head : 0);
      layers += most;
      slowest += std::max(most * block, last);
    });
    const double passes = gradients_ * passes_;
    Prediction time{.compute = passes * slowest,
                    .data = gradients_ * data_seconds(layers, slowest),
                    .tensor = passes * layers * tensor_seconds(),
                    .pipeline = passes * pipeline_seconds(),
                    .context = passes * layers * context_seconds(),
                    .expert = passes * layers * expert_seconds(),
                    .optimizer = optimizer_seconds() + passes * layers * offload_seconds(block)};
    // The pipeline fills and drains at the pace of an average chunk.
    const double waits = (time.tensor + time.context + time.expert) / passes / layers;
    time.bubble = gradients_ * (layout_.pipeline - 1) *
                  (real(config_.layers) * (block + waits) + head) /
                  real(std::ssize(layout_.chunks));
    return time;
  }

 private:
  [[nodiscard]] double head_share() const {
    return real(slice_.query_heads.size()) / real(config_.heads);
  }
  [[nodiscard]] double stream_bytes() const { return tokens_ * real(config_.width) * bytes_; }
  [[nodiscard]] double backwards() const { return model_.trains_ ? 1 : 0; }
  [[nodiscard]] double picks() const { return real(std::max<Index>(1, config_.experts.per_token)); }

  /// Short and narrow products run below the machine's rate.
  [[nodiscard]] double product_rate(double rows) const {
    const double full_rows = speeds_.is_gpu ? 8192 : 1024;
    const double full_width = speeds_.is_gpu ? 2048 : 512;
    const double width = real(config_.query_width()) * head_share();
    return speeds_.products / (1 + 0.04 * std::max(0.0, full_rows / rows - 1) +
                               0.05 * std::max(0.0, full_width / width - 1));
  }

  [[nodiscard]] double block_seconds() const {
    constexpr std::array recomputed_share{0.0, 0.16, 0.26};
    const double again = recomputed_share.at(static_cast<std::size_t>(plan_.shape.recompute));
    const double share = (head_share() + 2.0 / layout_.tensor) / 3;
    const double rows = config_.experts.count == 0
                            ? tokens_
                            : tokens_ * picks() * layout_.expert / real(config_.experts.count);
    const double products = model_.block_products_ * share * (1 + again) / product_rate(rows) /
                            (plan_.shape.fp8 && speeds_.is_gpu ? fp8_gain : 1);
    // On a GPU, context parallelism leaves cuDNN's kernels for tiles.
    const double attention_rate =
        speeds_.products * (speeds_.is_gpu && layout_.context > 1 ? 0.15 : 0.7);
    const double attention =
        model_.attention_ * head_share() * (forwards_ + 2.5 * backwards()) / attention_rate;
    const double elements = 20 * real(config_.width) + 4 * real(config_.qkv_width()) +
                            4 * picks() * real(config_.mlp_in_width());
    const double traffic = elements * bytes_ * (plan_.shape.fp8 ? 1.5 : 1) / layout_.tensor *
                           (forwards_ + 2 * backwards()) / 3;
    return tokens_ * (products + attention + traffic / speeds_.memory);
  }

  [[nodiscard]] double head_seconds() const {
    return tokens_ / layout_.tensor *
           (model_.head_products_ / product_rate(tokens_) +
            4 * real(config_.vocabulary) * bytes_ / speeds_.memory);
  }

  /// To send so many bytes in so many steps, within a group of ranks that lie `stride` apart. The
  /// ranks that a group has on one node pool their ways out of it.
  [[nodiscard]] double transfer(double bytes, int steps, int group, int stride) const {
    if (group == 1) return 0;
    if (group * stride <= model_.ranks_per_node_)
      return bytes / speeds_.node_link + steps * speeds_.node_latency;
    const double ways = std::max(1, model_.ranks_per_node_ / stride);
    return bytes / std::min(speeds_.node_link, ways * speeds_.network_link) +
           steps * speeds_.network_latency;
  }
  /// An all-gather or a reduce-scatter.
  [[nodiscard]] double ring(double bytes, int group, int stride, double calls = 1) const {
    return transfer(bytes * (group - 1) / group, static_cast<int>(calls * (group - 1)), group,
                    stride);
  }
  /// Hidden work still takes some of the GPU. MPI hides none.
  [[nodiscard]] double exposed(double seconds, double cover) const {
    return speeds_.is_gpu ? std::max(0.1 * seconds, seconds - cover) : seconds;
  }

  [[nodiscard]] double tensor_seconds() const {
    const double one = ring(stream_bytes(), layout_.tensor, 1);
    return (4 * forwards_ + 2 * backwards()) * one +
           backwards() * exposed(4 * one, block_seconds() / 3);
  }

  [[nodiscard]] double context_seconds() const {
    const double keys =
        tokens_ * layout_.context * 2 * real(slice_.key_heads.size() * config_.head_size);
    return (forwards_ + 2 * backwards()) * ring(keys * bytes_, layout_.context, layout_.tensor);
  }

  [[nodiscard]] double expert_seconds() const {
    const int stride = layout_.tensor * layout_.context;
    const bool leaves_node = layout_.expert * stride > model_.ranks_per_node_;
    const double one = ring(stream_bytes() * picks(), layout_.expert,
                            leaves_node ? model_.ranks_per_node_ : stride);  // no ring to pool ways
    return (2 * forwards_ + 3 * backwards()) * one;
  }

  [[nodiscard]] double pipeline_seconds() const {
    const int stride = layout_.ranks() / layout_.pipeline;
    return (1 + backwards()) * layout_.interleave() *
           transfer(stream_bytes() / layout_.tensor, 1, layout_.pipeline, stride);
  }

  /// Of one gradient: all its micro-batches, each of which takes `pass` seconds.
  [[nodiscard]] double data_seconds(double layers, double pass) const {
    const double tables = layout_.pipeline == 1 ? 1 : (config_.tied_head ? 1 : 0.5);
    const double calls = layers * real(model_.block_parameters_);
    double every_pass = 0;
    double once = 0;
    for (const bool of_expert : {false, true}) {
      const parallel::Replicas replicas = layout_.replicas({}, of_expert);
      const double blocks =
          layers / layout_.tensor *
          (of_expert ? model_.expert_elements_ / layout_.expert : model_.dense_elements_);
      if (blocks == 0) continue;
      const double per_table = of_expert ? 0 : tables / layout_.tensor;
      const double trained =
          model_.trained_block_share_ * blocks + per_table * model_.trained_table_elements_;
      const int stride = layout_.tensor * (of_expert ? layout_.expert : 1);
      const auto inner = [&](double bytes) { return ring(bytes, replicas.inner, stride, calls); };
      const double gathered = blocks * (1 + backwards() + (model_.distils_ ? 1 : 0)) +
                              per_table * model_.table_elements_;
      if (layout_.shards_weights()) every_pass += inner(gathered * bytes_);
      if (!layout_.shards_weights()) once += inner(trained * bytes_);
      (layout_.shards_gradients() ? every_pass : once) += inner(4 * trained);
      const double back = layout_.shard == parallel::Shard::none ? 4 : bytes_;
      once += ring((4 + back) * trained / replicas.inner, replicas.outer, stride * replicas.inner,
                   2 * calls);
    }
    return passes_ * exposed(every_pass, pass) + exposed(once, pass / layout_.interleave());
  }

  [[nodiscard]] double own_state_bytes(const std::string& use) const {
    const int copies =
        layout_.shard == parallel::Shard::none ? layout_.context * layout_.row_groups() : 1;
    const auto entry = model_.state_bytes_.find(use);
    return entry == model_.state_bytes_.end() ? 0 : real(entry->second) * copies / layout_.ranks();
  }

  /// Of an update. State is read and written about three times, and what is not direct travels too.
  [[nodiscard]] double optimizer_seconds() const {
    const auto pass = [&](const std::string& use, device::Memory memory) {
      const bool crosses = speeds_.is_gpu && memory == device::Memory::pinned;
      return 3 * own_state_bytes(use) / (crosses ? host_bus : speeds_.memory);
    };
    const double blocks = real(config_.layers) * (model_.dense_elements_ + model_.expert_elements_);
    const double tied =
        layout_.pipeline > 1 && config_.tied_head ? model_.trained_table_elements_ : 0;
    const double regrouped =
        ((layout_.tensor > 1 ? blocks : 0) + tied * layout_.pipeline / 2) / layout_.ranks();
    const bool spans_nodes = layout_.ranks() > model_.ranks_per_node_;
    return pass("trained state", plan_.placement.values) +
           pass("moments", plan_.placement.moments) +
           backwards() * gradients_ * regrouped * (4 + bytes_) /
               (spans_nodes ? speeds_.network_link : speeds_.node_link);
  }

  /// Of one block's activations, there and back.
  [[nodiscard]] double offload_seconds(double block) const {
    if (!plan_.shape.offload_activations) return 0;
    const auto recompute = plan_.shape.recompute;
    double elements = real(config_.width);
    if (recompute != model::Recompute::block)
      elements += real(config_.width + config_.qkv_width() + config_.query_width());
    if (recompute == model::Recompute::none) elements += picks() * real(config_.mlp_in_width());
    const double seconds = 2 * tokens_ * elements * bytes_ / layout_.tensor / host_bus;
    return std::max(0.25 * seconds, seconds - block);
  }

  const CostModel& model_;
  const model::Config& config_;
  const Speeds& speeds_;
  const Plan& plan_;
  const parallel::Layout& layout_;
  model::Slice slice_;
  double bytes_;
  double gradients_ = 1;  ///< how often an update sums one
  double passes_ = 1;     ///< for each
  double tokens_ = 0;     ///< of a micro-batch, on one context rank
  double forwards_ = 1;

  friend class CostModel;
};

Prediction CostModel::predict(const Plan& plan) const { return Estimate(*this, plan).update(); }

double CostModel::predict(const Plan& plan, const GeneratingStage& stage) const {
  const parallel::Layout& layout = plan.layout;
  const GeneratorShape& shape = plan.shape.generation;
  const Index own = divide_up(stage.sequences, Generator::copies(layout));
  const double passes = real(divide_up(own, shape.sequences) * (shape.length - shape.prompt + 1));
  const double cached = real(shape.sequences * (shape.length + shape.prompt) * config_.key_width());
  const double elements = real(config_.layers) * (dense_elements_ + expert_elements_ + cached) +
                          real(config_.vocabulary * config_.width);
  // A pass reads all weights and keys, and the stages of a pipeline take turns.
  return passes * elements * real(size_of(plan.shape.type)) / layout.tensor / speeds_.memory +
         real(stage.tokens) * stage.flops_per_token * layout.pipeline / layout.ranks() /
             speeds_.products;
}

double CostModel::least_bytes(const Plan& plan) const {
  const Estimate estimate(*this, plan);
  const parallel::Layout& layout = plan.layout;
  const auto per_rank = [&](bool is_sharded) {
    const auto sharers = [&](bool of_expert) {
      return is_sharded ? layout.replicas({}, of_expert).inner : 1;
    };
    return real(config_.layers) / layout.tensor / layout.pipeline *
           (dense_elements_ / sharers(false) + expert_elements_ / layout.expert / sharers(true));
  };
  double bytes = per_rank(layout.shards_weights()) * estimate.bytes_;
  bytes +=
      trained_block_share_ * (4 * per_rank(layout.shards_gradients()) + (distils_ ? bytes : 0));
  const auto on_device = [&](const std::string& use, device::Memory memory) {
    return memory == device::Memory::device ? estimate.own_state_bytes(use) : 0;
  };
  return bytes + on_device("trained state", plan.placement.values) +
         on_device("moments", plan.placement.moments);
}

}  // namespace llmtrain::train
