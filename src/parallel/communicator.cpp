#include "llmtrain/parallel/communicator.hpp"

#include <exception>
#include <map>
#include <numeric>

#include <mpi.h>

#include "llmtrain/core/hash.hpp"
#include "llmtrain/parallel/activity.hpp"
#include "llmtrain/parallel/session.hpp"

// MPI's default error handler ends the job, so return codes need no checks.

namespace llmtrain::parallel {

struct Communicator::Handle {
  MPI_Comm comm = MPI_COMM_NULL;

  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (comm != MPI_COMM_WORLD) MPI_Comm_free(&comm);
  }
};

namespace {

template <class T>
void reduce_all(std::span<T> values, MPI_Datatype type, MPI_Op operation, MPI_Comm comm) {
  const Waiting waiting;
  MPI_Allreduce(MPI_IN_PLACE, values.data(), narrow<int>(values.size()), type, operation, comm);
}

// By name, because MPI takes several Slurm nodes on one host for separate machines.
std::vector<Index> hosts_of(const Communicator& ranks) {
  return ranks.gather_all(static_cast<Index>(hash_text(host_name())));
}

/// MPI counts in int.
template <class Visit>
void for_each_countable(std::span<std::byte> bytes, const Visit& visit) {
  Range{0, std::ssize(bytes)}.for_each_piece(Index{1} << 30, [&](Range part) {
    visit(bytes.data() + part.begin, static_cast<int>(part.size()));
  });
}

void add_to(DType type, std::span<std::byte> sums, std::span<const float> incoming) {
  const Index count = std::ssize(sums) / size_of(type);
  if (type == DType::f32) {
    auto* values = reinterpret_cast<float*>(sums.data());
    for (Index i = 0; i < count; ++i) values[i] += incoming[i];
    return;
  }
  static std::vector<float> wide;
  wide.resize(2 * count);
  widen(type, sums, std::span(wide).first(count));
  widen(type, std::as_bytes(incoming).first(sums.size()), std::span(wide).last(count));
  for (Index i = 0; i < count; ++i) wide[i] += wide[count + i];
  round_to(type, std::span(wide).first(count), sums);
}

}  // namespace

Communicator::Communicator(std::shared_ptr<const Handle> handle) : handle_(std::move(handle)) {
  MPI_Comm_rank(handle_->comm, &rank_);
  MPI_Comm_size(handle_->comm, &size_);
}

const Communicator::Handle& Communicator::handle() const {
  if (!handle_) fail("a communicator without MPI was asked to communicate");
  return *handle_;
}

Communicator Communicator::planned(int rank, int size) {
  Communicator result;
  result.rank_ = rank;
  result.size_ = size;
  return result;
}

Communicator Communicator::world() {
  auto all = std::make_shared<Handle>();
  all->comm = MPI_COMM_WORLD;
  return Communicator(all);
}

Communicator Communicator::subgroup(std::span<const int> members) const {
  if (members.size() == 1) return {};
  if (std::ssize(members) == size_ && std::ranges::is_sorted(members)) return *this;
  if (!handle_) {
    return planned(static_cast<int>(std::ranges::find(members, rank_) - members.begin()),
                   static_cast<int>(members.size()));
  }
  MPI_Group parent = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm_group(handle().comm, &parent);
  MPI_Group_incl(parent, narrow<int>(members.size()), members.data(), &group);
  auto created = std::make_shared<Handle>();
  const Waiting waiting;
  MPI_Comm_create_group(handle().comm, group, /*tag=*/0, &created->comm);
  MPI_Group_free(&group);
  MPI_Group_free(&parent);
  return Communicator(created);
}

Communicator Communicator::by_node() const {
  const std::vector<Index> hosts = hosts_of(*this);
  std::map<Index, int> first_member;
  for (int member = 0; member < size_; ++member) first_member.try_emplace(hosts[member], member);
  std::vector<int> members(size_);
  std::iota(members.begin(), members.end(), 0);
  std::ranges::stable_sort(members, {}, [&](int member) { return first_member[hosts[member]]; });
  return subgroup(members);
}

Communicator Communicator::same_node() const {
  const std::vector<Index> hosts = hosts_of(*this);
  std::vector<int> members;
  for (int member = 0; member < size_; ++member) {
    if (hosts[member] == hosts[rank_]) members.push_back(member);
  }
  return subgroup(members);
}

void Communicator::barrier() const {
  const Waiting waiting;
  if (size_ > 1) MPI_Barrier(handle().comm);
}

void Communicator::sum(std::span<double> values) const {
  if (size_ > 1) reduce_all(values, MPI_DOUBLE, MPI_SUM, handle().comm);
}

void Communicator::sum(std::span<Index> values) const {
  if (size_ > 1) reduce_all(values, MPI_INT64_T, MPI_SUM, handle().comm);
}

void Communicator::sum(std::span<std::uint64_t> values) const {
  if (size_ > 1) reduce_all(values, MPI_UINT64_T, MPI_SUM, handle().comm);
}

Index Communicator::min_of(Index value) const {
  if (size_ > 1) reduce_all(std::span(&value, 1), MPI_INT64_T, MPI_MIN, handle().comm);
  return value;
}

double Communicator::max_of_real(double value) const {
  if (size_ > 1) reduce_all(std::span(&value, 1), MPI_DOUBLE, MPI_MAX, handle().comm);
  return value;
}

std::vector<Index> Communicator::gather_all(Index value) const {
  std::vector<Index> values(size_, value);
  gather_rows(std::as_writable_bytes(std::span(values)), size_);
  return values;
}

std::string Communicator::broadcast(std::string text, int from) const {
  if (size_ == 1) return text;
  auto length = narrow<Index>(text.size());
  const Waiting waiting;
  MPI_Bcast(&length, 1, MPI_INT64_T, from, handle().comm);
  text.resize(length);
  MPI_Bcast(text.data(), narrow<int>(length), MPI_CHAR, from, handle().comm);
  return text;
}

void Communicator::gather_rows(std::span<std::byte> matrix, Index rows) const {
  if (size_ == 1 || matrix.empty()) return;
  // Counting in rows keeps MPI's int arguments in range for any matrix.
  MPI_Datatype row = MPI_DATATYPE_NULL;
  MPI_Type_contiguous(narrow<int>(std::ssize(matrix) / rows), MPI_BYTE, &row);
  MPI_Type_commit(&row);
  std::vector<int> counts(size_);
  std::vector<int> starts(size_);
  for (int member = 0; member < size_; ++member) {
    const Range owned = Range{0, rows}.part(member, size_);
    counts[member] = narrow<int>(owned.size());
    starts[member] = narrow<int>(owned.begin);
  }
  const Waiting waiting;
  MPI_Allgatherv(MPI_IN_PLACE, 0, row, matrix.data(), counts.data(), starts.data(), row,
                 handle().comm);
  MPI_Type_free(&row);
}

// MPI_Reduce_scatter copies the whole matrix into fresh memory at every call. Pairwise exchange
// sends the same bytes through one buffer that stays in cache.
void Communicator::reduce_rows(std::span<std::byte> matrix, Index rows, DType type) const {
  if (size_ == 1 || matrix.empty()) return;
  constexpr Index piece = Index{1} << 19;
  static std::vector<float> incoming(piece / sizeof(float));
  const Index row_bytes = std::ssize(matrix) / rows;
  const auto bytes_of = [&](int member) {
    const Range owned = Range{0, rows}.part(member, size_);
    return Range{owned.begin * row_bytes, owned.end * row_bytes};
  };
  for (int distance = 1; distance < size_; ++distance) {
    const int to = (rank_ + distance) % size_;
    const int from = (rank_ + size_ - distance) % size_;
    Range{0, bytes_of(0).size()}.for_each_piece(piece, [&](Range part) {
      const auto part_of = [&](Range whole) { return whole.intersect(part.shifted(whole.begin)); };
      const Range sent = part_of(bytes_of(to));
      const Range kept = part_of(bytes_of(rank_));
      const Waiting waiting;
      MPI_Sendrecv(matrix.data() + sent.begin, narrow<int>(sent.size()), MPI_BYTE, to, 0,
                   incoming.data(), narrow<int>(kept.size()), MPI_BYTE, from, 0, handle().comm,
                   MPI_STATUS_IGNORE);
      if (!kept.empty()) add_to(type, matrix.subspan(kept.begin, kept.size()), incoming);
    });
  }
}

void Communicator::merge(std::span<std::byte> bytes) const {
  if (size_ == 1) return;
  for_each_countable(bytes, [&](std::byte* first, int count) {
    const Waiting waiting;
    MPI_Allreduce(MPI_IN_PLACE, first, count, MPI_BYTE, MPI_BOR, handle().comm);
  });
}

void Communicator::exchange(std::span<const Message> sent,
                            std::span<const Message> received) const {
  std::vector<MPI_Request> requests;
  const auto post = [&](std::span<const Message> messages, auto call) {
    for (const Message& message : messages) {
      for_each_countable(message.bytes, [&](std::byte* first, int count) {
        call(first, count, MPI_BYTE, message.peer, 0, handle().comm, &requests.emplace_back());
      });
    }
  };
  post(received, MPI_Irecv);
  post(sent, MPI_Isend);
  const Waiting waiting;
  MPI_Waitall(narrow<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
}

void Communicator::agree(const std::function<void()>& work) const {
  std::string report;  // the exit status as one byte, then the message
  try {
    work();
  } catch (const Error& error) {
    if (size_ == 1) throw;
    report = static_cast<char>(error.status()) + std::string(error.what());
  } catch (const std::exception& error) {
    if (size_ == 1) throw Error(ExitStatus::failed, error.what());
    report = static_cast<char>(ExitStatus::failed) + std::string(error.what());
  }
  if (size_ == 1) return;
  if (!report.empty() && static_cast<ExitStatus>(report.front()) == ExitStatus::failed) {
    report += fmt::format(" (rank {} on {})", world().rank(), host_name());
  }
  const Index first_failed = min_of(report.empty() ? size_ : rank_);
  if (first_failed == size_) return;
  report = broadcast(report, static_cast<int>(first_failed));
  throw Error(static_cast<ExitStatus>(report.front()), report.substr(1));
}

void Communicator::on_root(const std::function<void()>& work) const {
  agree([&] {
    if (is_root()) work();
  });
}

int Communicator::fortran_handle() const { return MPI_Comm_c2f(handle().comm); }

}  // namespace llmtrain::parallel
