#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llmtrain/core/integers.hpp"
#include "llmtrain/deck/deck.hpp"
#include "llmtrain/deck/key.hpp"
#include "llmtrain/deck/reference.hpp"

namespace llmtrain::deck {

/// A key and its value, as a deck spells them.
struct Setting {
  std::string name;   ///< "schedule.lr"
  std::string value;  ///< empty for an unset optional or an empty list
  bool restart_may_change = false;

  bool operator==(const Setting&) const = default;
};

/// All the keys that one job accepts, bound to the variables that hold their values.
/// The variables must outlive the schema.
class Schema {
 public:
  Schema();
  Schema(Schema&&) noexcept;
  Schema& operator=(Schema&&) noexcept;
  ~Schema();

  /// `name` is "group.key". T is bool, Index, double, std::string, or a std::vector or
  /// std::optional of one of these. The reference is valid for as long as the schema.
  template <class T>
  Key& key(std::string name, T& variable);

  /// Assigns the declared keys that the deck sets and ignores all others.
  void read_known(const Deck& deck);

  /// Assigns every key that the deck sets; an unknown key or group is refused. `elsewhere` lists
  /// keys that exist but not for this job, each with the reason that its refusal gives:
  /// "FILE:LINE: lora.rank does not apply: <reason>; remove it".
  void read(const Deck& deck, std::span<const std::pair<std::string, std::string>> elsewhere = {});

  /// Gives a key a value that settings() once reported.
  void restore(const Setting& setting);

  /// Whether the deck or an override set the key.
  [[nodiscard]] bool given(std::string_view name) const;

  /// Where the key was set: "FILE:LINE" or "command line". "FILE" if it was not.
  [[nodiscard]] std::string place(std::string_view name) const;

  /// Refuses a value: "FILE:LINE: schedule.lr = 3: <reason>".
  [[noreturn]] void refuse(std::string_view name, std::string_view reason) const;

  /// The variables' present values, in declaration order.
  [[nodiscard]] std::vector<Setting> settings() const;

  /// A deck that reproduces the present values exactly.
  [[nodiscard]] std::string effective_deck() const;

  /// The reference of every key, in declaration order.
  [[nodiscard]] std::vector<KeyDescription> descriptions() const;

 private:
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] const Declaration& declared(std::string_view name) const;

  std::vector<std::unique_ptr<Declaration>> keys_;
  std::string file_name_ = "deck";
};

}  // namespace llmtrain::deck
