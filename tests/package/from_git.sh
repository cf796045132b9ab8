#!/usr/bin/env bash
# Usage: from_git.sh SOURCE [CMAKE_OPTION]...
# Commits the sources as they are now to a new repository, and builds and runs a consumer that fetches it.
set -euo pipefail
source=$1
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git init -q -b main repository
cp -r "$source"/{CMakeLists.txt,cmake,csrc,include,tools} repository
mkdir repository/build && touch repository/build/.keep  # the consumer builds here
git -C repository add -A
git -C repository -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -qm sources

# Make runs each compiler in its own project's build folder, which lets ccache reuse the main build's results.
cp -r "$source/tests/package/consumer" .
cmake -S consumer -B consumer/build -G "Unix Makefiles" -DMESHFUSE_URL="file://$scratch/repository" "$@"
cmake --build consumer/build --parallel "$(nproc)" --target consumer
consumer/build/consumer
