#!/usr/bin/env bash
# Installs from conda-forge the programs that check the workflows, and nvcc if the machine has none.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=(act=0.2.87 actionlint=1.7.12 shellcheck=0.11.0)
cuda=(cuda-{nvcc-tools,nvcc-dev_linux-64,cudart-dev,cudart-static,nvvm-impl}"=13.0")

# Makes .venv/$1 hold the other arguments, unless it does already.
provide() {
  local prefix=$PWD/.venv/$1 conda
  shift
  [[ $(cat "$prefix/pins" 2> /dev/null) == "$*" ]] && return
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "$* need micromamba, mamba or conda. The tests that use them will not run." >&2
    [[ ${CI:-} != true ]]
    exit
  fi
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" > "$prefix/pins"
}

provide tools "${tools[@]}"
mkdir -p .venv/bin
for tool in "${tools[@]%%=*}"; do
  ln -sf "../tools/bin/$tool" ".venv/bin/$tool"
done

# The places are those of autokernel_ci/runtime/native.py. tests/conftest.py names ours in CUDA_HOME.
home=${CUDA_HOME:-${CUDA_PATH:-}}
if [[ -x $(command -v "${home:+$home/bin/}nvcc") || -x /usr/local/cuda/bin/nvcc ]]; then
  [[ $home -ef .venv/cuda ]] || rm -rf .venv/cuda
else
  provide cuda "${cuda[@]}"
fi
