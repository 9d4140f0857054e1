#include "data/tasks/table.hpp"

#include <algorithm>
#include <array>
#include <set>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "data/source.hpp"
#include "llmtrain/io/files.hpp"
#include "llmtrain/io/json.hpp"

namespace llmtrain::data {
namespace {

using Json = nlohmann::ordered_json;

constexpr Index largest_file = Index{1} << 20;
constexpr std::size_t longest_name = 64;
constexpr double largest_weight = 1e9;
constexpr std::array<std::string_view, 4> predict_names{"none", "all", "suffix", "scattered"};

/// By id. No record is of the third.
std::vector<Task> built_in_tasks() {
  using enum Predict;
  std::vector<Task> tasks{
      {"mlm", "lm", 1, {{"text", 1, scattered}}},
      {"lm", "lm", 2, {{"text", 2, suffix}}},
      {"mix_lm"},
      {"summarization", "sum", 3, {{"passage", 1}, {"abstract", 2, all}}},
      {"qa", "qa", 4, {{"passage", 1}, {"question_list", 2}, {"answer_list", 3, all}}},
      {"en_zh", "mt", 5, {{"english", 1}, {"chinese", 2, all}}},
      {"zh_en", "mt", 6, {{"chinese", 1}, {"english", 2, all}}}};
  for (Task& task : tasks) task.is_built_in = true;
  return tasks;
}

std::string key_of(const Task& task) {
  std::string key = fmt::format("{:?} {}", task.records, task.prompt);
  for (const auto& [field, type, predict] : task.segments)
    key += fmt::format(" {:?} {} {}", field, type, static_cast<int>(predict));
  return key;
}

/// A value of the file, read with errors that say where it is.
struct Value {
  const Json& json;
  std::string place;

  [[noreturn]] void reject(std::string_view reason) const { refuse("{}: {}", place, reason); }

  [[nodiscard]] bool has(const std::string& key) const { return json.contains(key); }
  [[nodiscard]] Value operator[](const std::string& key) const {
    if (!has(key)) reject(fmt::format("{:?} is missing; add it", key));
    return {json.at(key), fmt::format("{}: {:?}", place, key.substr(0, 4 * longest_name))};
  }

  void check_keys(std::initializer_list<std::string_view> known) const {
    const std::string all = fmt::format("{}", fmt::join(known.begin(), known.end(), ", "));
    if (!json.is_object()) reject("expected an object with some of " + all);
    for (const auto& item : json.items()) {
      if (std::ranges::count(known, item.key()) == 0)
        (*this)[item.key()].reject("there is no such key; use " + all);
    }
  }

  [[nodiscard]] Index below(Index limit) const {
    if (!json.is_number_integer() || json < 0 || json >= limit)
      reject(fmt::format("expected an integer from 0 to {}", limit - 1));
    return json.get<Index>();
  }
  [[nodiscard]] double weight() const {
    if (!json.is_number() || json < 0 || json > largest_weight)
      reject(fmt::format("expected a weight from 0 to {:g}", largest_weight));
    return json.get<double>();
  }
  [[nodiscard]] std::string text() const {
    if (!json.is_string() || json.get<std::string>().empty()) reject("expected a name in quotes");
    return json.get<std::string>();
  }
};

TaskSegment read_segment(const Value& value, Index number, const TaskOptions& options) {
  value.check_keys({"field", "type", "predict"});
  TaskSegment segment{value["field"].text()};
  if (segment.field == "task") value["field"].reject("that names the kind of record; use another");
  const Json usual = number;
  segment.type = narrow<std::int32_t>(
      (value.has("type") ? value["type"] : Value{usual, value.place + ": \"type\""})
          .below(options.segment_types));
  if (!value.has("predict")) return segment;
  const auto* name = std::ranges::find(predict_names, value["predict"].text());
  if (name == predict_names.end())
    value["predict"].reject(fmt::format("expected one of {}", fmt::join(predict_names, ", ")));
  segment.predict = static_cast<Predict>(name - predict_names.begin());
  return segment;
}

Task read_own_task(const Value& value, const std::string& name, const TaskOptions& options) {
  Task task{.records = value.has("records") ? value["records"].text() : name,
            .prompt = value["prompt"].below(options.prompt_types)};
  const Value list = value["segments"];
  if (!list.json.is_array()) list.reject("expected a list");
  for (const Json& item : list.json) {
    const Index number = std::ssize(task.segments) + 1;
    task.segments.push_back(
        read_segment({item, fmt::format("{}: segment {}", value.place, number)}, number, options));
  }
  if (std::ranges::all_of(task.segments, [](const auto& s) { return s.predict == Predict::none; }))
    list.reject(R"(nothing is predicted; give one of them "predict": "all")");
  return task;
}

/// It becomes part of a name in the logs.
void check_name(const Value& value, const std::string& name) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c >= 0x80 || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || name.size() > longest_name || !std::ranges::all_of(name, is_plain))
    value.reject(
        fmt::format("a task's name has up to {} letters, digits, _, - and .", longest_name));
}

class TableReader {
 public:
  explicit TableReader(const TaskOptions& options) : options_(options) {}

  TaskTable read(const Value& file) {
    if (!file.json.is_object()) file.reject("expected an object with an entry for each task");
    if (std::ssize(file.json) + std::ssize(built_in_) > most_tasks)
      file.reject(fmt::format("the limit is {} tasks, with the built-in ones", most_tasks));
    for (const auto& item : file.json.items()) {
      const Value value = file[item.key()];
      item.key() == "sources" ? read_sources(value) : read_task(value, item.key());
    }
    if (!ids_.empty() && *ids_.rbegin() >= std::ssize(ids_))
      file.reject(fmt::format("the ids must be 0 to {}, each once", ids_.size() - 1));
    for (Index id = 0; id < std::ssize(built_in_); ++id) {
      if (taken_.contains(id)) continue;
      table_.tasks.push_back(built_in_[id]);
      table_.tasks.back().is_reported = ids_.empty();
    }
    std::erase_if(table_.tasks, [](const Task& task) { return task.segments.empty(); });
    std::set<std::string> keys;
    for (Task& task : table_.tasks) {
      task.key = key_of(task);
      if (!keys.insert(task.key).second)
        file.reject(fmt::format("{:?} is the same task as another; remove one", task.name));
    }
    return std::move(table_);
  }

 private:
  void read_sources(const Value& value) {
    if (!value.json.is_object()) value.reject(R"(expected weights by path, as in {"a.jsonl": 1})");
    for (const auto& item : value.json.items())
      table_.sources[item.key()] = value[item.key()].weight();
  }

  /// The built-in task that an entry stands for or replaces, if that is below their count.
  Index read_id(const Value& value, const std::string& name) {
    const Index by_name = std::ranges::find(built_in_, name, &Task::name) - built_in_.begin();
    if (value.json.is_object() && !value.has("id")) {
      if (by_name == std::ssize(built_in_) && !value.has("segments"))
        value.reject(R"(no such task is built in; give it a "prompt" and "segments")");
      return by_name;
    }
    const Index id = (value.json.is_object() ? value["id"] : value).below(most_tasks);
    if (!ids_.insert(id).second) value.reject(fmt::format("another task has the id {} too", id));
    return id;
  }

  void read_task(const Value& value, const std::string& name) {
    check_name(value, name);
    if (value.json.is_object()) value.check_keys({"id", "weight", "records", "prompt", "segments"});
    const Index id = read_id(value, name);
    Task task;
    if (id < std::ssize(built_in_)) {
      if (!taken_.insert(id).second)
        value.reject(fmt::format("another entry is the built-in task {} too", built_in_[id].name));
      task = built_in_[id];
    }
    if (value.has("segments") || value.has("prompt") || value.has("records"))
      task = read_own_task(value, name, options_);
    task.name = name;
    if (value.has("weight")) task.weight = value["weight"].weight();
    table_.tasks.push_back(std::move(task));
  }

  const TaskOptions& options_;
  std::vector<Task> built_in_ = built_in_tasks();
  std::set<Index> ids_, taken_;
  TaskTable table_;
};

}  // namespace

TaskTable TaskTable::parse(const std::string& text, const std::string& name,
                           const TaskOptions& options) {
  io::parse_json(text, name);  // for its errors; it forgets the order of the keys
  const Json file = Json::parse(text);
  return TableReader(options).read({file, name});
}

std::string read_tasks_file(const TaskOptions& options) {
  return options.file ? io::read_file(*options.file, largest_file) : "{}";
}

void check_tasks_file(const TaskOptions& options, const deck::Schema& schema) {
  const auto table = TaskTable::parse(read_tasks_file(options), options.file.value_or(""), options);
  for (const auto& [name, weight] : table.sources)
    find_sources({"multitask.tasks", {&name, 1}, {}, {&weight, 1}}, schema, {});
}

}  // namespace llmtrain::data
