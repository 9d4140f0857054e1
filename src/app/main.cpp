#include <csignal>
#include <cstdio>

#include <fmt/ranges.h>

#include "app/command_line.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/device/host.hpp"
#include "llmtrain/parallel/session.hpp"
#include "llmtrain/parallel/stall_watch.hpp"
#include "llmtrain/recipes/registry.hpp"

namespace llmtrain::app {
namespace {

void print_keys(const Invocation& call) {
  std::vector<deck::KeyDescription> keys = train::describe_keys(recipes::all());
  const auto group_of = [](const deck::KeyDescription& key) {
    return key.name.substr(0, key.name.find('.'));
  };
  std::vector<std::string> groups;
  for (const auto& key : keys) {
    if (groups.empty() || groups.back() != group_of(key)) groups.push_back(group_of(key));
  }
  if (!call.group.empty())
    std::erase_if(keys, [&](const auto& key) { return group_of(key) != call.group; });
  if (keys.empty())
    refuse("command line: there is no group '{}'; the groups are {}", call.group,
           fmt::join(groups, ", "));
  fmt::print("{}", call.markdown ? deck::render_markdown(keys) : deck::render_text(keys));
}

ExitStatus run_on_ranks(const Invocation& call) {
  const auto world = parallel::Communicator::world().by_node();
  std::optional<train::Job> job;
  const bool reads_data = call.command != Command::generate;
  world.agree([&] { job.emplace(call.read_deck(), recipes::all(), reads_data); });
  const parallel::StallWatch stalls(60 * job->settings().parallel.timeout_minutes, job->folder());
  if (call.command == Command::train)
    return train::run_training(*job, world, call.next_step(job->recipe().drafts()));
  if (call.command == Command::prepare) return train::run_preparation(*job, world);
  if (call.command == Command::eval) train::run_evaluation(*job, world);
  if (call.command == Command::generate) train::run_generation(*job, world);
  if (call.command == Command::export_model) train::run_export(*job, world);
  return ExitStatus::finished;
}

/// Runs `work`, and hands any exception to `report` as an Error.
template <class Work, class Report>
ExitStatus guarded(const Work& work, const Report& report) {
  try {
    return work();
  } catch (const Error& error) {
    report(error);
    return error.status();
  } catch (const std::exception& error) {
    report(Error(ExitStatus::failed, error.what()));
    return ExitStatus::failed;
  }
}

ExitStatus run(int argc, const char* const* argv) {
  device::check_processor();
  const auto parsed = parse_command_line(argc, argv);
  if (const auto* text = std::get_if<std::string>(&parsed)) {
    print_line(*text);
    return ExitStatus::finished;
  }
  const auto& call = std::get<Invocation>(parsed);
  if (call.command == Command::keys) {
    print_keys(call);
    return ExitStatus::finished;
  }
  if (call.command == Command::check) {
    train::Job job(call.read_deck(), recipes::all());
    train::run_check(job, call.hypothesis);
    return ExitStatus::finished;
  }
  // A closed pipe must not end the job, and a write past a size limit should fail with a message.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (call.command == Command::train || call.command == Command::prepare)
    train::catch_warning_signal();
  if (call.command == Command::generate) reserve_stdout();
  const parallel::Session session;
  return guarded([&] { return run_on_ranks(call); }, parallel::Session::report);
}

}  // namespace
}  // namespace llmtrain::app

int main(int argc, char** argv) {
  using namespace llmtrain;  // NOLINT(google-build-using-namespace)
  const bool speaks = parallel::launcher_rank() == 0;
  if (!speaks) mute_console();
  const auto report = [&](const Error& error) {
    if (speaks) fmt::print(stderr, "{}\n", error.what());
  };
  return static_cast<int>(app::guarded([&] { return app::run(argc, argv); }, report));
}
