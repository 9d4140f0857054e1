#include "data/tokenise.hpp"

#include <deque>
#include <exception>
#include <mutex>

#include <omp.h>

#include "data/dataset_part.hpp"
#include "data/piece_reader.hpp"
#include "llmtrain/core/console.hpp"

namespace llmtrain::data {
namespace {

/// How often the ranks meet, to show progress and to learn of an error before hours are lost.
constexpr double round_seconds = 1;

/// Bounds on a batch, for each thread: enough to even out the load, and little memory.
constexpr std::size_t batch_pieces = 32;
constexpr std::size_t batch_bytes = std::size_t{8} << 20U;

/// Likewise on the stored bytes of a part, which is what a killed rank may lose.
constexpr Index least_part_bytes = Index{4} << 20;
constexpr Index most_part_bytes = Index{64} << 20;

/// Threads take turns to read a piece, and encode it while others read. Results keep their order.
class Team {
 public:
  explicit Team(const Encoding& encoding) : encoding_(encoding), encoders_(omp_get_max_threads()) {}

  /// Returns whether the reader has more.
  bool run_batch(PieceReader& reader, PartWriter& part) {
    reader_ = &reader;
    finished_ = false;
    batch_.clear();
    bytes_ = 0;
#pragma omp parallel num_threads(encoders_.size())
    work(encoders_[omp_get_thread_num()]);
    for (const Task& task : batch_) {
      if (task.error) std::rethrow_exception(task.error);
      part.append(task.documents);
    }
    return !finished_;
  }

 private:
  struct Task {
    std::optional<Piece> piece;
    Documents documents;
    std::exception_ptr error;  ///< no exception may leave an OpenMP region
  };

  void work(std::unique_ptr<PieceEncoder>& encoder) {
    while (Task* task = take()) {
      try {
        if (!encoder) encoder = std::make_unique<PieceEncoder>(encoding_);
        if (task->piece) task->documents = encoder->encode(*task->piece);
        task->piece.reset();
      } catch (...) {
        task->error = std::current_exception();
      }
    }
  }

  Task* take() {
    const std::scoped_lock lock(mutex_);
    const std::size_t threads = encoders_.size();
    if (finished_ || batch_.size() >= threads * batch_pieces || bytes_ >= threads * batch_bytes)
      return nullptr;
    Task& task = batch_.emplace_back();
    try {
      task.piece = reader_->next();
    } catch (...) {
      task.error = std::current_exception();
    }
    finished_ = !task.piece;
    if (task.piece) bytes_ += task.piece->content.size();
    return &task;
  }

  PieceReader* reader_ = nullptr;
  const Encoding& encoding_;
  std::vector<std::unique_ptr<PieceEncoder>> encoders_;
  std::mutex mutex_;
  std::deque<Task> batch_;
  std::size_t bytes_ = 0;
  bool finished_ = false;
};

/// Works through one rank's parts.
class Assignment {
 public:
  Assignment(const Source& source, const Encoding& encoding, std::filesystem::path folder,
             std::vector<Range> parts)
      : files_left_(source.files),
        tokenizer_(encoding.text ? &encoding.text->tokenizer : nullptr),
        folder_(std::move(folder)),
        parts_(std::move(parts)),
        team_(encoding) {}

  [[nodiscard]] bool finished() const { return parts_done_ == std::ssize(parts_); }
  [[nodiscard]] Index parts_done() const { return parts_done_; }
  [[nodiscard]] Index positions_done() const {
    return positions_stored_ + (reader_ ? reader_->positions_done() : 0);
  }

  void run_round() try {
    for (const Stopwatch round; !finished() && round.seconds() < round_seconds;) {
      if (!reader_) open(parts_[parts_done_]);
      if (team_.run_batch(*reader_, *writer_)) continue;
      writer_->commit();
      reader_.reset();
      positions_stored_ += parts_[parts_done_++].size();
    }
  } catch (const BadContent& fault) {
    fault.refuse_with_line();
  }

 private:
  /// Gives the reader only the part's own files, since a source may have millions.
  void open(Range part) {
    for (; passed_ + count_positions(files_left_.first(1)) <= part.begin;
         files_left_ = files_left_.subspan(1))
      passed_ += count_positions(files_left_.first(1));
    std::size_t files = 0;
    for (Index end = passed_; end < part.end; ++files)
      end += count_positions(files_left_.subspan(files, 1));
    reader_ =
        std::make_unique<PieceReader>(files_left_.first(files), part.shifted(-passed_), tokenizer_);
    writer_ = std::make_unique<PartWriter>(folder_, part);
  }

  std::span<const SourceFile> files_left_;
  Index passed_ = 0;  ///< the positions before those files
  const Tokenizer* tokenizer_;
  std::filesystem::path folder_;
  std::vector<Range> parts_;
  Index parts_done_ = 0;
  Index positions_stored_ = 0;
  Team team_;
  std::unique_ptr<PieceReader> reader_;
  std::unique_ptr<PartWriter> writer_;
};

/// Where parts end: after a file, or inside a large one that need not be read from its start.
std::vector<Index> part_borders(const Source& source, Index threads) {
  std::vector<Index> borders{0};
  Index end = 0;
  for (const SourceFile& file : source.files) {
    end += count_positions({&file, 1});
    const bool can_be_entered = file.compression == io::Compression::none &&
                                (file.format == Format::text || file.path.extension() == ".jsonl");
    while (can_be_entered && end - borders.back() > threads * most_part_bytes)
      borders.push_back(borders.back() + threads * most_part_bytes);
    if (end - borders.back() >= threads * least_part_bytes) borders.push_back(end);
  }
  return borders;
}

std::vector<Range> gaps_between(const std::vector<Range>& parts, Index positions) {
  std::vector<Range> gaps;
  gaps.reserve(parts.size() + 1);
  Index end = 0;
  for (const Range part : parts) gaps.push_back({std::exchange(end, part.end), part.begin});
  gaps.push_back({end, positions});
  std::erase_if(gaps, [](Range gap) { return gap.empty(); });
  return gaps;
}

/// The parts that cover `work`, a range of the gaps' positions when these are laid end to end.
std::vector<Range> parts_for(Range work, const std::vector<Range>& gaps,
                             const std::vector<Index>& borders) {
  std::vector<Range> parts;
  Index before = 0;
  for (const Range gap : gaps) {
    Range left = gap.intersect(work.shifted(gap.begin - before));
    before += gap.size();
    for (auto border = std::ranges::upper_bound(borders, left.begin); !left.empty();) {
      const Index end = border == borders.end() ? left.end : std::min(*border++, left.end);
      parts.push_back({std::exchange(left.begin, end), end});
    }
  }
  return parts;
}

std::vector<Range> parts_at_hand(const std::filesystem::path& folder,
                                 const parallel::Communicator& ranks) {
  std::vector<Range> parts;
  ranks.on_root([&] { parts = finished_parts(folder); });
  parts.resize(ranks.max_of(std::ssize(parts)));
  ranks.merge(std::as_writable_bytes(std::span(parts)));
  return parts;
}

}  // namespace

std::vector<Range> tokenise(const Source& source, const Encoding& encoding,
                            const std::filesystem::path& folder,
                            const parallel::InterruptiblePhase& phase,
                            const parallel::Communicator& ranks) {
  const Index positions = count_positions(source.files);
  std::vector<Range> parts = parts_at_hand(folder, ranks);
  const std::vector<Range> gaps = gaps_between(parts, positions);
  Range work;
  for (const Range gap : gaps) work.end += gap.size();
  if (!parts.empty())
    say("{}: {}% was tokenised earlier", source.name, 100 * (positions - work.size()) / positions);

  const std::vector<Index> borders = part_borders(source, ranks.min_of(omp_get_max_threads()));
  for (int rank = 0; rank < ranks.size(); ++rank)
    std::ranges::copy(parts_for(work.part(rank, ranks.size()), gaps, borders),
                      std::back_inserter(parts));
  std::ranges::sort(parts, {}, &Range::begin);

  Assignment own(source, encoding, folder, parts_for(ranks.share(work), gaps, borders));
  Progress progress(fmt::format("tokenising {}", source.name), work.size());
  for (Index shown = 0, stored = 0; ranks.min_of(own.finished() ? 1 : 0) == 0;) {
    phase.check();
    ranks.agree([&] { own.run_round(); });
    const Index done = ranks.sum_of(own.positions_done());
    progress.advance(done - std::exchange(shown, done));
    const Index stored_now = ranks.sum_of(own.parts_done());
    if (std::exchange(stored, stored_now) < stored_now && ranks.is_root())
      parallel::note_event(parallel::progress_event);
  }
  return parts;
}

}  // namespace llmtrain::data
