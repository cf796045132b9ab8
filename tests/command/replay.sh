#!/bin/sh
# replay.sh MESHFUSE PROGRAM: checks the program, and that its dumped repro writes the same outputs.
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

MESHFUSE_DUMP=repro MESHFUSE_DUMP_RANKS=0 MESHFUSE_DUMP_DIR="$scratch" \
  "$1" run "$2" --device emulator --check --shards --outputs "$scratch/first"
"$1" run "$scratch"/*.fusion --device emulator --shards --outputs "$scratch/again"
cmp "$scratch/first" "$scratch/again"
