#!/bin/sh
# One night on a small GPT-2, in a scratch repository. The argument is the autokernel-ci program.
set -eu
program=$1
models=$(cd "$(dirname "$0")/../reference/models" && pwd)
unset GITHUB_TOKEN GH_TOKEN

cd "$(mktemp -d "${TMPDIR:-/tmp}/autokernel-demo.XXXXXX")"
cp "$models/gpt2.py" .
cat > pyproject.toml <<'TOML'
[tool.autokernel.workloads.gpt2]
factory = "gpt2.py:tiny"
TOML
git init --quiet
git add .
git -c user.name=demo -c user.email=demo@example.invalid -c commit.gpgsign=false commit --quiet -m "Add a model"

echo "Scratch repository: $PWD"
"$program" profile
"$program" nightly --minutes 3 --agent search
