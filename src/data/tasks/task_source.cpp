#include "data/tasks/task_source.hpp"

#include <algorithm>
#include <numeric>

#include "data/documents.hpp"
#include "data/tasks/field_tag.hpp"
#include "llmtrain/core/console.hpp"
#include "llmtrain/data/packing.hpp"

namespace llmtrain::data {
namespace {

constexpr Index open_rows = 64;
constexpr Index shortest_piece = 32;

struct Field {
  FieldTag tag;
  Range tokens;
};

/// A task, with the names that the tags of its fields have in a record with and without a "task".
struct Reader {
  const Task* task;
  std::array<std::vector<Index>, 2> names;
  std::array<std::vector<Range>, 3> found;  ///< by share: the fields of one example after another
  std::vector<Range> fields;                ///< in the present record

  explicit Reader(const Task& read) : task(&read) {
    for (const TaskSegment& segment : read.segments) {
      names[0].push_back(FieldTag::name_of(read.records, segment.field));
      names[1].push_back(FieldTag::name_of("", segment.field));
    }
  }

  /// Lists belong together item by item, so they must be equally long.
  bool fits(std::span<const Field> record) {
    fields.clear();
    Index items = 0;
    for (std::size_t i = 0; i < names[0].size(); ++i) {
      const auto field = std::ranges::find_if(record, [&](const Field& own) {
        return own.tag.name == names[0][i] || own.tag.name == names[1][i];
      });
      if (field == record.end() || (items > 0 && field->tag.items > 0 && field->tag.items != items))
        return false;
      items = std::max(items, field->tag.items);
      fields.push_back(field->tokens);
    }
    return true;
  }
};

/// Deals a source's records to tasks and shares.
class Sorter {
 public:
  Sorter(const std::vector<const Task*>& tasks, const TaskSource::Rules& rules) : rules_(rules) {
    for (const Task* task : tasks) readers_.emplace_back(*task);
  }

  void add(const Dataset& dataset, Index first_token) {
    const OpenDataset file(dataset.path);
    const std::vector<Index> offsets = file.offsets();
    const std::vector<Index> tags = file.field_tags();
    std::vector<Field> record;
    for (std::size_t i = 0; i < tags.size(); ++i) {
      record.push_back(
          {FieldTag::from(tags[i]), Range{offsets[i], offsets[i + 1]}.shifted(first_token)});
      if (i + 1 < tags.size() && !FieldTag::from(tags[i + 1]).starts_record) continue;
      add_record(record);
      record.clear();
      ++fates_.records;
    }
  }

  [[nodiscard]] TaskExamples pack(const std::shared_ptr<const DatasetStream>& stream,
                                  const std::string& label) const {
    TaskExamples examples{.fates = fates_};
    for (const Reader& reader : readers_) {
      const Task& task = *reader.task;
      const std::string key = format_hash(hash_text(task.key, hash_text(label)));
      for (std::size_t share = 0; share < reader.found.size(); ++share) {
        if (reader.found.at(share).empty()) continue;
        auto part = std::make_shared<TaskPart>(TaskPart{key, task, rules_.frame, stream});
        pack_rows(reader.found.at(share), *part);
        examples.by_share.at(share)[task.key] = std::move(part);
      }
    }
    return examples;
  }

  void report(const Source& source) const {
    say("{}: of {} records, {} dropped as bad and {} as longer than {}; {} short pieces dropped",
        source.name, format_count(fates_.records), format_count(fates_.without_target),
        format_count(fates_.overlong), rules_.seq_len, format_count(short_pieces_));
    for (const auto& [number, fault] :
         {std::pair{first_bad_, "lacks the fields of a task, or its lists differ in length"},
          {first_overlong_, "is longer than a row"}}) {
      if (number) say("  the first: {}", describe_record(source, *number, fault));
    }
  }

 private:
  /// A record without a "task" is of the first kind that it fits.
  void add_record(std::span<const Field> record) {
    fitting_.clear();
    for (Reader& reader : readers_) {
      const bool is_same_kind =
          fitting_.empty() || fitting_[0]->task->records == reader.task->records;
      if (is_same_kind && reader.fits(record)) fitting_.push_back(&reader);
    }
    if (fitting_.empty()) return count(fates_.without_target, first_bad_);
    Reader& reader = choose(0);
    if (reader.task->is_cut()) return add_pieces(reader);
    if (length_of(*reader.task, reader.fields) > rules_.seq_len)
      return count(fates_.overlong, first_overlong_);
    keep(reader, reader.fields, 0);
  }

  void add_pieces(const Reader& first) {
    const Range text = first.fields.front();
    const Index room = rules_.seq_len - rules_.frame.size(*first.task);
    std::erase_if(fitting_, [&](const Reader* other) { return other->fields != first.fields; });
    Index number = 0;
    text.for_each_piece(room, [&](Range piece) {
      if (piece.size() < std::min(shortest_piece, room)) {
        ++short_pieces_;
      } else {
        keep(choose(number), {&piece, 1}, number);
      }
      ++number;
    });
  }

  void count(Index& dropped, std::optional<Index>& first) const {
    if (dropped++ == 0) first = fates_.records;
  }

  [[nodiscard]] Reader& choose(Index piece) const {
    const RandomStream random{.purpose = Purpose::task_masks, .tensor = 1};
    const RandomBits bits =
        random.bits(static_cast<std::uint32_t>(fates_.records), static_cast<std::uint32_t>(piece));
    return *fitting_[bits.word[0] % fitting_.size()];
  }

  // Steps of the golden ratio spread the held-out examples evenly, even over a file that is sorted
  // by task. No change of the tasks moves a record to another share.
  void keep(Reader& reader, std::span<const Range> fields, Index piece) const {
    const auto& [model, frame, seq_len, shares] = rules_;
    const Task& task = *reader.task;
    const auto is_outside = [&](const TaskSegment& s) {
      return s.type >= rules_.model.segment_types;
    };
    if (task.prompt >= model.prompt_types || std::ranges::any_of(task.segments, is_outside)) {
      refuse(
          "the model has too few prompt_types or segment_types for the task {}; describe that "
          "task anew in the tasks file",
          task.name);
    }
    const std::uint64_t steps =
        static_cast<std::uint64_t>(fates_.records + piece) * 0x9E3779B97F4A7C15U;
    const double place = static_cast<double>(steps >> 11U) * 0x1p-53;
    Share share = Share::train;
    if (place < shares[1] + shares[2]) share = place < shares[1] ? Share::valid : Share::test;
    std::vector<Range>& found = reader.found.at(static_cast<std::size_t>(share));
    found.insert(found.end(), fields.begin(), fields.end());
  }

  [[nodiscard]] Index length_of(const Task& task, std::span<const Range> fields) const {
    Index length = rules_.frame.size(task);
    for (const Range field : fields) length += field.size();
    return length;
  }

  void pack_rows(std::span<const Range> found, TaskPart& part) const {
    const Index each = std::ssize(part.task.segments);
    std::vector<Index> lengths(found.size() / each);
    for (Index i = 0; i < std::ssize(lengths); ++i)
      part.tokens += lengths[i] = length_of(part.task, found.subspan(i * each, each));
    const std::vector<Index> rows = first_fit(lengths, rules_.seq_len, open_rows);
    part.starts.resize(std::ranges::max(rows) + 2);
    for (const Index row : rows) ++part.starts[row + 1];
    std::partial_sum(part.starts.begin(), part.starts.end(), part.starts.begin());
    std::vector<Index> next = part.starts;
    part.fields.resize(found.size());
    for (Index i = 0; i < std::ssize(rows); ++i)
      std::ranges::copy(found.subspan(i * each, each),
                        part.fields.begin() + each * next[rows[i]]++);
  }

  const TaskSource::Rules& rules_;
  std::vector<Reader> readers_;
  std::vector<Reader*> fitting_;
  Fates fates_;
  Index short_pieces_ = 0;
  std::optional<Index> first_bad_, first_overlong_;
};

std::vector<Extent> whole_extents(const std::vector<Dataset>& datasets) {
  std::vector<Extent> extents;
  extents.reserve(datasets.size());
  for (const Dataset& dataset : datasets) extents.push_back({dataset, {0, dataset.tokens}});
  return extents;
}

}  // namespace

void TaskPart::append(Index row, std::uint64_t seed, Index pass, std::int32_t reported,
                      Batch& batch) const {
  const Index each = std::ssize(task.segments);
  std::vector<std::vector<Token>> texts(each);
  std::vector<std::uint8_t> carries_loss;
  for (Index example = starts[row]; example < starts[row + 1]; ++example) {
    const auto own = std::span(fields).subspan(example * each, each);
    for (Index i = 0; i < each; ++i) {
      texts[i].resize(own[i].size());
      carries_loss.resize(own[i].size());
      if (!own[i].empty()) stream->read(own[i].begin, texts[i], carries_loss);
    }
    const RandomStream random{hash_bytes(std::as_bytes(own), hash_text(task.key, seed)),
                              Purpose::task_masks, 0, static_cast<std::uint32_t>(pass)};
    append_example(task, texts, frame, random, reported, batch);
  }
}

TaskSource::TaskSource(Source source, std::string label, std::vector<Dataset> datasets,
                       Index vocabulary_size)
    : source_(std::move(source)),
      label_(std::move(label)),
      datasets_(std::move(datasets)),
      stream_(std::make_shared<DatasetStream>(whole_extents(datasets_), vocabulary_size)) {
  Index dropped = 0;
  for (const Dataset& dataset : datasets_) dropped += dataset.dropped_characters;
  if (dropped == 0) return;
  say("warning: {} characters of {} have no token in the vocabulary, and are dropped",
      format_count(dropped), source_.name);
}

const TaskExamples& TaskSource::examples(const TaskTable& table, const Rules& rules,
                                         const parallel::Communicator& ranks) {
  // The user's own tasks come first, then those with more fields. The file's order has no effect.
  std::vector<const Task*> tasks;
  for (const Task& task : table.tasks) tasks.push_back(&task);
  std::ranges::sort(tasks, {}, [](const Task* task) {
    return std::tuple{task->is_built_in, -std::ssize(task->segments), task->key};
  });
  std::vector<std::string> keys;
  keys.reserve(tasks.size());
  for (const Task* task : tasks) keys.push_back(fmt::format("{} {}", task->is_built_in, task->key));
  if (keys == task_keys_) return examples_;

  TaskExamples found;
  ranks.agree([&] {
    Sorter sorter(tasks, rules);
    Index first_token = 0;
    for (const Dataset& dataset : datasets_)
      sorter.add(dataset, std::exchange(first_token, first_token + dataset.tokens));
    found = sorter.pack(stream_, label_);
    if (ranks.is_root()) sorter.report(source_);
  });
  task_keys_ = keys;
  return examples_ = std::move(found);
}

}  // namespace llmtrain::data
