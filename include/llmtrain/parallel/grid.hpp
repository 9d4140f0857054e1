#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "llmtrain/parallel/channel.hpp"
#include "llmtrain/parallel/layout.hpp"

namespace llmtrain::parallel {

/// A rank's ways to the other replicas of a parameter; see Replicas.
struct ReplicaChannels {
  Channel inner, outer;

  /// Both use one stream.
  [[nodiscard]] const Channel& either() const { return inner.ranks().size() > 1 ? inner : outer; }
};

/// One rank's groups in a layout, each with its channel.
class Grid {
 public:
  /// Collective, unless `ranks` is only planned. Given a deadline, the groups use NCCL.
  Grid(Layout chosen, const Communicator& ranks, const device::Device& device,
       std::optional<double> nccl_deadline_seconds = {});
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;
  ~Grid() = default;

  [[nodiscard]] const ReplicaChannels& replicas(bool of_expert) const {
    return replicas_.at(of_expert && layout.expert > 1 ? 1 : 0);
  }

  /// What has passed since the last call, by axis. The device must be idle.
  std::map<std::string, Traffic> take_traffic();

  Layout layout;
  Place place;
  int groups = 0;  ///< of several ranks
  Channel world, tensor, context, expert, pipeline;

 private:
  std::array<ReplicaChannels, 2> replicas_;
  std::map<std::string, Traffic> traffic_;  ///< of the axes with several ranks
  Traffic no_traffic_;
};

}  // namespace llmtrain::parallel
