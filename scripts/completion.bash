# shellcheck shell=bash
# Completes llmtrain's commands, decks, options and keys. The binary itself lists its keys.

_llmtrain() {
  local program=${1/#\~/$HOME} word=$2 previous=$3 words="" decks=no
  local commands="check prepare eval generate export keys"
  if [[ $previous == = || $word == = ]]; then
    return # a value, for which the shell offers files
  elif ((COMP_CWORD == 1)); then
    words="$commands --help --version" decks=yes
  elif [[ ${COMP_WORDS[1]} == keys ]]; then
    words="--markdown $("$program" keys | sed -n 's/^&//p')"
  elif [[ ${COMP_WORDS[1]} == check && $word == -* ]]; then
    words=$("$program" --help | sed -n 's/^ \+\(--[a-z-]*\) .*/\1/p')
  elif [[ " $commands " == *" $previous "* ]]; then
    decks=yes
  else
    words=$("$program" keys | sed -n 's/^  \([a-z_]*\.[a-z_0-9]*\) .*/\1=/p')
  fi
  mapfile -t COMPREPLY < <(
    compgen -W "$words" -- "$word"
    [[ $decks == no ]] || compgen -f -X '!*.in' -o plusdirs -- "$word"
  )
  # This fails where no terminal is completing.
  case $decks:${COMPREPLY[0]:-} in
    *=) compopt -o nospace ;;
    yes:*) compopt -o filenames ;;
  esac 2>/dev/null || true
}
complete -o default -F _llmtrain llmtrain
