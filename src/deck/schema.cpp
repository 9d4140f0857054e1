#include "llmtrain/deck/schema.hpp"

#include "deck/assign.hpp"
#include "deck/names.hpp"
#include "deck/text.hpp"

namespace llmtrain::deck {
namespace {

template <class T>
void set_kind(Declaration& key, Shape shape) {
  key.type = static_cast<Type>(Scalar(T{}).index());
  key.shape = shape;
}

template <class T>
void bind_variable(Declaration& key, T& variable) {
  set_kind<T>(key, Shape::scalar);
  key.get = [&variable] { return std::vector<Scalar>(1, variable); };
  key.set = [&variable](std::span<const Scalar> values) { variable = std::get<T>(values[0]); };
}

template <class T>
void bind_variable(Declaration& key, std::optional<T>& variable) {
  set_kind<T>(key, Shape::optional);
  key.get = [&variable] { return std::vector<Scalar>(variable ? 1 : 0, variable.value_or(T{})); };
  key.set = [&variable](std::span<const Scalar> values) {
    variable = values.empty() ? std::nullopt : std::optional(std::get<T>(values[0]));
  };
}

template <class T>
void bind_variable(Declaration& key, std::vector<T>& variable) {
  set_kind<T>(key, Shape::list);
  key.get = [&variable] { return std::vector<Scalar>(variable.cbegin(), variable.cend()); };
  key.set = [&variable](std::span<const Scalar> values) {
    variable.clear();
    for (const Scalar& value : values) variable.push_back(std::get<T>(value));
  };
}

/// "  key = value, value", continued on further lines where a list is long.
std::string assignment_lines(const Declaration& key) {
  std::vector<std::string> words = spell_each(key.get());
  if (words.empty()) return "";
  if (joined(words).find_first_of("\r\n") != std::string::npos) {
    refuse("{} has a line break, which a deck cannot hold; remove it", key.name);
  }
  for (std::size_t i = 0; i + 1 < words.size(); ++i) words[i] += ',';
  const std::string head = "  " + key_of(key.name) + " = ";
  words[0].insert(0, head);
  return wrapped(words, 100, std::string(head.size(), ' ')) + "\n";
}

}  // namespace

Schema::Schema() = default;
Schema::Schema(Schema&&) noexcept = default;
Schema& Schema::operator=(Schema&&) noexcept = default;
Schema::~Schema() = default;

template <class T>
Key& Schema::key(std::string name, T& variable) {
  if (split(name, '.').size() != 2 || name != lower_case(name)) {
    fail("the key {} is not named group.key in lower case", name);
  }
  for (const auto& other : keys_) {
    if (other->name == name) fail("the key {} is declared twice", name);
  }
  Declaration& declaration = *keys_.emplace_back(std::make_unique<Declaration>());
  declaration.name = std::move(name);
  bind_variable(declaration, variable);
  declaration.defaults = declaration.get();
  return declaration.key;
}

template Key& Schema::key(std::string, bool&);
template Key& Schema::key(std::string, Index&);
template Key& Schema::key(std::string, double&);
template Key& Schema::key(std::string, std::string&);
template Key& Schema::key(std::string, std::optional<bool>&);
template Key& Schema::key(std::string, std::optional<Index>&);
template Key& Schema::key(std::string, std::optional<double>&);
template Key& Schema::key(std::string, std::optional<std::string>&);
template Key& Schema::key(std::string, std::vector<bool>&);
template Key& Schema::key(std::string, std::vector<Index>&);
template Key& Schema::key(std::string, std::vector<double>&);
template Key& Schema::key(std::string, std::vector<std::string>&);

void Schema::read_known(const Deck& deck) {
  file_name_ = deck.file_name();
  for (const auto& key : keys_) assign(*key, *deck.contents_);
  for (const auto& key : keys_) {
    if (key->required && !key->given_at) {
      refuse_missing(*deck.contents_, key->name, names(), allowed_values(*key));
    }
  }
}

void Schema::read(const Deck& deck,
                  std::span<const std::pair<std::string, std::string>> elsewhere) {
  check_names(*deck.contents_, names(), elsewhere);
  read_known(deck);
}

void Schema::restore(const Setting& setting) {
  const auto key = std::ranges::find(keys_, setting.name, &Declaration::name);
  if (key == keys_.end()) fail("the key {} is not declared", setting.name);
  if (setting.value.empty()) return (*key)->set({});
  const auto parts = split(setting.name, '.');
  const std::string text = fmt::format("&{} {} = {} /", parts[0], parts[1], setting.value);
  assign(**key, *Deck::parse(text, file_name_).contents_);
}

bool Schema::given(std::string_view name) const { return declared(name).given_at.has_value(); }

std::string Schema::place(std::string_view name) const {
  return declared(name).given_at.value_or(file_name_);
}

void Schema::refuse(std::string_view name, std::string_view reason) const {
  const Declaration& key = declared(name);
  const std::string value = excerpt(joined(spell_each(key.get())));
  llmtrain::refuse("{}: {}{}: {}{}", place(name), name, value.empty() ? "" : " = " + value, reason,
                   key.repeat_note);
}

std::vector<Setting> Schema::settings() const {
  std::vector<Setting> settings;
  settings.reserve(keys_.size());
  for (const auto& key : keys_) {
    settings.push_back({key->name, joined(spell_each(key->get())), key->restart_may_change});
  }
  return settings;
}

std::string Schema::effective_deck() const {
  std::string text;
  for (const auto& group : groups_of(settings())) {
    std::string lines;
    for (const auto& key : keys_) {
      if (group_of(key->name) == group) lines += assignment_lines(*key);
    }
    if (!lines.empty()) text += fmt::format("&{}\n{}/\n", group, lines);
  }
  return text;
}

std::vector<KeyDescription> Schema::descriptions() const {
  std::vector<KeyDescription> descriptions;
  descriptions.reserve(keys_.size());
  for (const auto& key : keys_) descriptions.push_back(describe(*key));
  return descriptions;
}

std::vector<std::string> Schema::names() const {
  std::vector<std::string> names;
  names.reserve(keys_.size());
  for (const auto& key : keys_) names.push_back(key->name);
  return names;
}

const Declaration& Schema::declared(std::string_view name) const {
  for (const auto& key : keys_) {
    if (key->name == name) return *key;
  }
  fail("the key {} is not declared", name);
}

}  // namespace llmtrain::deck
