#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "llmtrain/core/dtype.hpp"
#include "llmtrain/core/integers.hpp"

namespace llmtrain::parallel {

/// A group of ranks and its collectives on host memory. Copies refer to the same group.
/// Every member must make the same calls in the same order.
class Communicator {
 public:
  /// This process alone. Needs no MPI.
  Communicator() = default;

  /// Stands for one rank of a job that is only being planned; it cannot communicate.
  static Communicator planned(int rank, int size);

  /// All ranks of the job. Needs a live Session.
  static Communicator world();

  /// The group of `members`, which are ranks of this one and include the caller. Only they call.
  [[nodiscard]] Communicator subgroup(std::span<const int> members) const;

  /// The same members, renumbered so that those of a host are consecutive. The root stays.
  [[nodiscard]] Communicator by_node() const;

  /// The members that have this host's name.
  [[nodiscard]] Communicator same_node() const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_root() const { return rank_ == 0; }

  /// This rank's piece of work or rows that all members divide evenly.
  [[nodiscard]] Range share(Range whole) const { return whole.part(rank_, size_); }

  void barrier() const;
  void sum(std::span<double> values) const;
  void sum(std::span<Index> values) const;
  void sum(std::span<std::uint64_t> values) const;  ///< modulo 2^64

  template <class T>
  [[nodiscard]] T sum_of(T value) const {
    sum(std::span<T>(&value, 1));
    return value;
  }
  [[nodiscard]] Index min_of(Index value) const;
  [[nodiscard]] Index max_of(Index value) const { return -min_of(-value); }

  [[nodiscard]] double max_of_real(double value) const;

  /// Every member's value, in rank order.
  [[nodiscard]] std::vector<Index> gather_all(Index value) const;
  [[nodiscard]] std::string broadcast(std::string text, int from = 0) const;

  /// `matrix` has `rows` rows, of which each member has filled its share; afterwards all have all.
  void gather_rows(std::span<std::byte> matrix, Index rows) const;

  /// Leaves in each member's share of the rows their sum over all members, added in a fixed order.
  void reduce_rows(std::span<std::byte> matrix, Index rows, DType type = DType::f32) const;

  /// Gives all members every byte that any of them has set. The others must have left it zero.
  void merge(std::span<std::byte> bytes) const;

  struct Message {
    int peer;
    std::span<std::byte> bytes;
  };
  /// Only the members that send or receive need call. Between two, messages match in order.
  void exchange(std::span<const Message> sent, std::span<const Message> received) const;

  /// Runs `work`, which must not communicate. If it throws on any member, all throw the error of
  /// the lowest such rank, so that nobody is left waiting in the next collective.
  void agree(const std::function<void()>& work) const;

  /// As agree, with `work` run by the root alone.
  void on_root(const std::function<void()>& work) const;

  /// The MPI_Comm as MPI_Comm_c2f gives it, for libraries. Only for groups of several ranks.
  [[nodiscard]] int fortran_handle() const;

 private:
  struct Handle;
  explicit Communicator(std::shared_ptr<const Handle> handle);
  [[nodiscard]] const Handle& handle() const;

  std::shared_ptr<const Handle> handle_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace llmtrain::parallel
