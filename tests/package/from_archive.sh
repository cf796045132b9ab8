#!/usr/bin/env bash
# Usage: from_archive.sh SOURCE BUILD [CMAKE_OPTION]...
# Unpacks the CPack archive outside the checkout, and builds and runs a consumer against it.
set -euo pipefail
source=$1 build=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cpack --config "$build/CPackConfig.cmake" -B archive
mkdir prefix
tar -xf archive/meshfuse-*.tar.gz -C prefix --strip-components=1
if grep -rlF "$source/" prefix; then
  echo "These installed files refer to the checkout." >&2
  exit 1
fi

# Every exported name must be one that a public header declares.
nm -DC --defined-only prefix/lib*/libmeshfuse.so | cut -d' ' -f3- |
  sed -E 's/^(typeinfo|typeinfo name|vtable) for //; s/(\[abi|\(|::operator).*//; s/::~?/\n/g' | sort -u >names
grep -qx Executor names
while read -r name; do
  grep -rqw -- "$name" prefix/include || { echo "The library exports $name, which is not public." >&2; exit 1; }
done <names

cp -r "$source/tests/package/consumer" "$source/examples/reordered_copy.fusion" .
prefix/bin/meshfuse run reordered_copy.fusion --device emulator --check
cmake -S consumer -B consumer/build -DCMAKE_PREFIX_PATH="$scratch/prefix" "$@"
cmake --build consumer/build
consumer/build/consumer
