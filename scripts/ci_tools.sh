#!/usr/bin/env bash
# Puts the programs that check the workflows in .venv/bin, from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=(act=0.2.87 actionlint=1.7.12 shellcheck=0.11.0)
prefix=$PWD/.venv/tools
[[ $(cat "$prefix/pins" 2> /dev/null) == "${tools[*]}" ]] && exit

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "${tools[*]} need micromamba, mamba or conda. Tests of the workflows will not run." >&2
  [[ ${CI:-} != true ]]
  exit
fi
rm -rf "$prefix"
"$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${tools[@]}"
mkdir -p .venv/bin
for tool in "${tools[@]%%=*}"; do
  ln -sf "../tools/bin/$tool" ".venv/bin/$tool"
done
echo "${tools[*]}" > "$prefix/pins"
