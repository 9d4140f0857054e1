#include "llmtrain/parallel/pipeline.hpp"

#include <map>

namespace llmtrain::parallel {
namespace {

/// The forward actions that a stage takes before it begins to alternate.
Index warm_up(const Layout& layout, int stage, Index passes) {
  const int above = layout.pipeline - 1 - stage;
  const int rounds = layout.interleave();
  return std::min<Index>(passes * rounds,
                         rounds == 1 ? above : 2 * above + (rounds - 1) * layout.pipeline);
}

/// Micro-batches go through a stage's chunks in groups of one for each stage.
Action nth_action(const Layout& layout, int stage, Index n, bool forward) {
  const int stages = layout.pipeline;
  const int rounds = layout.interleave();
  const auto round = static_cast<int>(n / stages % rounds);
  return {forward, n / stages / rounds * stages + n % stages,
          stage + stages * (forward ? round : rounds - 1 - round)};
}

std::vector<Action> order_of(const Layout& layout, int stage, Index passes, bool backward) {
  const Index count = passes * layout.interleave();
  const Index ahead = backward ? warm_up(layout, stage, passes) : 0;
  std::vector<Action> order;
  std::map<std::pair<Index, int>, int> slots;
  std::vector<int> free;
  for (Index n = 0; n < count + ahead; ++n) {
    if (n < count) {
      Action& action = order.emplace_back(nth_action(layout, stage, n, true));
      if (!backward) continue;
      if (free.empty()) free.push_back(static_cast<int>(slots.size()));
      action.slot = slots[{action.pass, action.chunk}] = free.back();
      free.pop_back();
    }
    if (n < ahead) continue;
    Action& action = order.emplace_back(nth_action(layout, stage, n - ahead, false));
    free.push_back(action.slot = slots.extract({action.pass, action.chunk}).mapped());
  }
  return order;
}

/// Plays all stages' orders, each action taking one beat and starting as soon as it can.
class Timetable {
 public:
  Timetable(const Layout& layout, int stage, Index passes, bool backward)
      : stage_(stage),
        stages_(layout.pipeline),
        chunks_(static_cast<int>(layout.chunks.size())),
        done_(2 * passes * chunks_) {
    std::vector<std::vector<Action>> orders(stages_);
    for (int each = 0; each < stages_; ++each)
      orders[each] = order_of(layout, each, passes, backward);
    std::vector<std::size_t> next(stages_);
    // Interleaved stages form a ring, where any beat that mixed the two directions would last as
    // long as a backward action. In a chain, neighbours gain by taking opposite turns.
    const bool take_turns = backward && layout.interleave() > 1;
    Index idle_beats = 0;
    for (std::size_t left = stages_ * orders.front().size(); left > 0;) {
      beats.emplace_back();
      ++idle_beats;
      for (int each = 0; each < stages_; ++each) {
        if (next[each] == orders[each].size()) continue;
        const Action& action = orders[each][next[each]];
        if ((take_turns && action.forward != (beats.size() % 2 == 1)) || !try_action(action))
          continue;
        ++next[each];
        --left;
        idle_beats = 0;
      }
      if (idle_beats > 1) fail("the pipeline's schedule for {} micro-batches is stuck", passes);
    }
  }

  std::vector<Beat> beats;

 private:
  struct Done {
    Index beat;
    Action action;
  };

  std::optional<Done>& record_of(const Action& action, int chunk) {
    return done_[2 * (action.pass * chunks_ + chunk) + (action.forward ? 0 : 1)];
  }

  bool try_action(const Action& action) {
    const Index now = std::ssize(beats) - 1;
    const bool is_own = action.chunk % stages_ == stage_;
    if (const int source = action.chunk + (action.forward ? -1 : 1);
        source >= 0 && source < chunks_) {
      const std::optional<Done>& input = record_of(action, source);
      if (!input || input->beat == now) return false;
      Beat& beat = beats[action.forward ? now - 1 : input->beat];
      // Both ends list the messages of a beat as they are met here, so they agree on the order.
      if (source % stages_ == stage_) beat.sent.push_back(input->action);
      if (is_own) beat.received.push_back(action);
    }
    record_of(action, action.chunk) = Done{now, action};
    if (is_own) beats.back().action = action;
    return true;
  }

  int stage_;
  int stages_;
  int chunks_;
  std::vector<std::optional<Done>> done_;
};

}  // namespace

Index schedulable_passes(const Layout& layout, Index wanted) {
  return layout.interleave() == 1 ? wanted : round_up(wanted, layout.pipeline);
}

Index slots_in_flight(const Layout& layout, int stage, Index passes) {
  return std::min(passes * layout.interleave(), warm_up(layout, stage, passes) + 1);
}

std::vector<Beat> schedule_stage(const Layout& layout, int stage, Index passes, bool backward) {
  return Timetable(layout, stage, passes, backward).beats;
}

}  // namespace llmtrain::parallel
