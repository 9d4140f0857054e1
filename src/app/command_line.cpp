#include "app/command_line.hpp"

#include <cmath>
#include <filesystem>

#include <CLI/CLI.hpp>

#include "llmtrain/core/shell.hpp"
#include "llmtrain/device/device.hpp"

namespace llmtrain::app {
namespace {

constexpr const char* usage =
    R"(Trains language models on HPC clusters, alone or under mpirun or srun.

  llmtrain DECK            prepare the data, start or restart, train, validate and export
  llmtrain check DECK      validate and plan; write nothing
      --ranks N              for so many ranks
      --ranks-per-node K     of which a node has so many (8 with GPUs, otherwise all)
      --gpu-gib G            each with a GPU of that size, whatever this machine has
      --gpu NAME             and that speed: H100 (default), H200, A100, 'H100 NVL', 'H100 PCIe'
      --host-gib H           each with that much host memory
  llmtrain prepare DECK    only turn the sources into HDF5 datasets
  llmtrain eval DECK       score the validation data
  llmtrain generate DECK   continue generate.prompt; text on stdout, statistics on stderr
  llmtrain export DECK     write export/ from a checkpoint
  llmtrain keys [GROUP]    list the deck's keys; --markdown gives tables
  llmtrain --help | --version

Words of the form group.key=value after the deck override it.
Exit status: 0 finished, 2 bad deck or input, 75 stopped with a checkpoint, 1 anything else.)";

bool is_file(const char* word) {
  std::error_code absent;
  return std::filesystem::is_regular_file(word, absent);
}

std::string key_of(const std::string& word) {
  return CLI::detail::to_lower(word.substr(0, word.find('=')));
}

/// Whether an override gives its key a value, rather than clearing it or turning it off.
bool turns_on(const std::string& word) {
  const std::string value = CLI::detail::to_lower(word.substr(word.find('=') + 1));
  const bool is_false =
      key_of(word) == "data.mock" && (value.starts_with('f') || value.starts_with(".f"));
  return !value.empty() && !is_false;
}

/// An override replaces what the deck says under keys that cannot stand beside it.
void clear_rivals(std::vector<std::string>& overrides) {
  static const std::map<std::string, std::vector<std::string>> rivals{
      {"data.mock",
       {"data.files=", "data.weights=", "data.valid_files=", "data.valid_weights=",
        "data.test_files=", "data.test_weights=", "data.split=", "data.reset_positions=F",
        "data.reset_attention=F", "data.mask_end_loss=F",
        "data.end_token=", "data.overlong=drop_few", "data.text_field=text",
        "data.prompt_field=prompt", "data.completion_field=completion", "data.ids_field=input_ids",
        "data.labels_field=labels"}},
      {"data.files", {"data.mock=F", "data.mock_lengths=full"}},
      {"data.valid_files", {"data.valid_weights=", "data.split=", "data.mock=F"}},
      {"data.test_files", {"data.test_weights=", "data.mock=F"}},
      {"generate.prompt", {"generate.prompt_file="}},
      {"generate.prompt_file", {"generate.prompt="}},
      {"schedule.warmup_steps", {"schedule.warmup_fraction="}},
      {"schedule.warmup_fraction", {"schedule.warmup_steps=0"}},
      {"schedule.steps", {"schedule.epochs="}},
      {"schedule.epochs", {"schedule.steps="}}};
  const auto find = [&](const std::string& key) {
    return std::ranges::find(overrides, key, key_of);
  };
  for (const auto& [key, clearings] : rivals) {
    if (find(key) == overrides.end() || !turns_on(*find(key))) continue;
    for (const std::string& clearing : clearings) {
      if (find(key_of(clearing)) == overrides.end()) overrides.push_back(clearing);
    }
  }
}

}  // namespace

deck::Deck Invocation::read_deck() const {
  std::vector<std::string> words = overrides;
  clear_rivals(words);
  return deck::Deck::read(deck_file, words);
}

std::string Invocation::next_step(bool trains_drafter) const {
  std::string text = shell_word(deck_file);
  for (const std::string& word : overrides) {
    const std::string key = key_of(word);
    if (key != "data.valid_files" && key != "data.valid_weights" && key != "data.split" &&
        key != "data.mock")
      text += " " + shell_word(word);
  }
  return trains_drafter ? "decode with it: llmtrain generate " + text + " generate.prompt=TEXT"
                        : "score other text: llmtrain eval " + text + " data.valid_files=FILE";
}

std::variant<Invocation, std::string> parse_command_line(int argc, const char* const* argv) {
  static const std::map<std::string, Command> commands{
      {"check", Command::check},       {"prepare", Command::prepare},     {"eval", Command::eval},
      {"generate", Command::generate}, {"export", Command::export_model}, {"keys", Command::keys}};
  if (argc < 2) refuse("{}", usage);
  Invocation call;
  const auto named = commands.find(argv[1]);
  const int skipped = named == commands.end() ? 0 : 1;
  if (skipped == 1) call.command = named->second;
  if (skipped == 0 && argc > 2 && !is_file(argv[1]) && is_file(argv[2])) {
    refuse("command line: '{}' is neither a command nor a deck; see llmtrain --help", argv[1]);
  }

  CLI::App parser;
  parser.set_version_flag("--version", fmt::format("llmtrain " LLMTRAIN_VERSION "\nback ends: {}",
                                                   device::built_back_ends()));
  if (call.command == Command::keys) {
    parser.add_option("GROUP", call.group)->transform(CLI::detail::to_lower);
    parser.add_flag("--markdown", call.markdown);
  } else {
    parser.add_option("DECK", call.deck_file)->required();
    parser.add_option("overrides", call.overrides);
  }
  if (call.command == Command::check) {
    parser.add_option("--ranks", call.hypothesis.ranks)->check(CLI::Range(1, 1 << 16));
    parser.add_option("--ranks-per-node", call.hypothesis.ranks_per_node)
        ->check(CLI::Range(1, 1 << 16));
    parser.add_option("--gpu-gib", call.hypothesis.gpu_gib)->check(CLI::Range(1e-3, 1e6));
    parser.add_option("--gpu", call.hypothesis.gpu)->needs("--gpu-gib");
    parser.add_option("--host-gib", call.hypothesis.host_gib)->check(CLI::Range(1e-3, 1e6));
  }
  try {
    parser.parse(argc - skipped, argv + skipped);
  } catch (const CLI::CallForHelp&) {
    return usage;
  } catch (const CLI::CallForVersion& version) {
    return version.what();
  } catch (const CLI::ParseError& error) {
    refuse("command line: {}; see llmtrain --help", error.what());
  }
  for (const auto& size : {call.hypothesis.gpu_gib, call.hypothesis.host_gib}) {
    if (size && std::isnan(*size)) refuse("command line: --gpu-gib and --host-gib take a number");
  }
  return call;
}

}  // namespace llmtrain::app
