#include "llmtrain/deck/reference.hpp"

#include <fmt/format.h>

#include "deck/text.hpp"

namespace llmtrain::deck {
namespace {

std::string paragraph(const std::string& indent, const std::string& text) {
  auto words = split(text, ' ');
  words[0].insert(0, indent);
  return wrapped(words, 80, "      ") + "\n";
}

std::string text_entry(const KeyDescription& key) {
  std::vector<std::string> facts{key.type};
  if (!key.allowed.empty()) facts.push_back(key.allowed);
  if (key.required) facts.emplace_back("required");
  if (!key.default_value.empty()) facts.push_back("default: " + key.default_value);
  if (key.restart_may_change) facts.emplace_back("a restart may change it");
  return paragraph("  ", fmt::format("{} ({})", key.name, joined(facts, "; "))) +
         (key.help.empty() ? "" : paragraph("      ", key.help));
}

/// Keeps text such as runs/<deck name> or *.json from being taken for markup.
std::string cell(std::string_view text) {
  std::string escaped;
  bool in_code = false;
  for (const char c : text) {
    if (c == '`') in_code = !in_code;
    if (c == '|' || (!in_code && (c == '<' || c == '*'))) escaped += '\\';
    escaped += is_line_end(c) ? ' ' : c;
  }
  return escaped;
}

std::string markdown_row(const KeyDescription& key) {
  return fmt::format("| `{}` | {} | {} | {} | {} | {} |\n", key_of(key.name), key.type,
                     key.required ? "required" : cell(key.default_value), cell(key.allowed),
                     key.restart_may_change ? "yes" : "no", cell(key.help));
}

std::string render_groups(std::span<const KeyDescription> keys,
                          std::string (*heading)(const std::string&),
                          std::string (*entry)(const KeyDescription&)) {
  std::vector<std::string> sections;
  for (const auto& group : groups_of(keys)) {
    sections.push_back(heading(group));
    for (const auto& key : keys) {
      if (group_of(key.name) == group) sections.back() += entry(key);
    }
  }
  return joined(sections, "\n");
}

}  // namespace

std::string render_text(std::span<const KeyDescription> keys) {
  const auto heading = [](const std::string& group) { return fmt::format("&{}\n", group); };
  return render_groups(keys, heading, text_entry);
}

std::string render_markdown(std::span<const KeyDescription> keys) {
  const auto heading = [](const std::string& group) {
    return fmt::format(
        "## &{}\n\n| Key | Type | Default | Allowed | A restart may change it | Meaning |\n"
        "|---|---|---|---|---|---|\n",
        group);
  };
  return render_groups(keys, heading, markdown_row);
}

}  // namespace llmtrain::deck
