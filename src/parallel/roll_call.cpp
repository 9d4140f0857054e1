#include "parallel/roll_call.hpp"

#include <array>
#include <fstream>
#include <random>

#include "llmtrain/core/clock.hpp"
#include "llmtrain/parallel/session.hpp"
#include "llmtrain/parallel/stall_watch.hpp"

namespace llmtrain::parallel {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> gather_host_names(const Communicator& ranks) {
  std::vector<std::array<char, 65>> padded(ranks.size());
  host_name().copy(padded[ranks.rank()].data(), padded.front().size() - 1);
  ranks.gather_rows(std::as_writable_bytes(std::span(padded)), ranks.size());
  std::vector<std::string> names;
  names.reserve(padded.size());
  for (const auto& name : padded) names.emplace_back(name.data());
  return names;
}

}  // namespace

RollCall::RollCall(const Communicator& ranks, const fs::path& parent)
    : rank_(ranks.rank()),
      hosts_(gather_host_names(ranks)),
      folder_(parent / ranks.broadcast(fmt::format("{}{:08x}.partial", roll_call_prefix,
                                                   std::random_device()()))) {}

RollCall::~RollCall() {
  std::error_code ignored;
  if (has_answered_) fs::remove_all(folder_, ignored);
}

void RollCall::open() const {
  std::error_code ignored;  // answer() reports it
  fs::create_directories(folder_, ignored);
}

bool RollCall::answer(State state, const std::string& activity) {
  std::error_code error;
  if (!fs::exists(folder_, error)) return false;
  has_answered_ = true;
  const fs::path draft = folder_ / fmt::format("{}.new", rank_);
  std::ofstream file(draft);
  file << fmt::format("{:.3f} {} {}\n", unix_seconds(), static_cast<int>(state), activity);
  file.close();
  fs::rename(draft, folder_ / std::to_string(rank_), error);
  return file.good() && !error;
}

std::vector<RollCall::Answer> RollCall::answers(double seconds) const {
  const double oldest = unix_seconds() - seconds;
  std::vector<Answer> all;
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    Answer& answer = all.emplace_back(Answer{rank, hosts_[rank]});
    std::ifstream file(folder_ / std::to_string(rank));
    double time = 0;
    int state = 0;
    if (std::getline(file >> time >> state >> std::ws, answer.activity) && time >= oldest)
      answer.state = static_cast<State>(state);
  }
  return all;
}

bool RollCall::claim(const std::string& name) const {
  std::error_code ignored;
  return fs::create_directory(folder_ / name, ignored);
}

bool RollCall::is_claimed(const std::string& name) const {
  std::error_code ignored;
  return fs::exists(folder_ / name, ignored);
}

}  // namespace llmtrain::parallel
