#!/bin/sh
# command.sh MESHFUSE: uses every flag, exit status and environment variable of the command.
# With a second argument, the command has NVRTC.
set -eux
meshfuse=$1
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"
cat >p.fusion <<END
m = mesh(d=2)
n = dim(6)
a = scalar(2.0)
x = input(f32, [n], shard=[d])
y = x * a
output(y, shard=[d])
END
cat >copy.fusion <<END
y = input(f32, [6])
z = clone(y)
output(z, name="y")
END

# exits STATUS WORDS COMMAND...: the command ends with that status, and its error has those words.
exits() {
  wanted=$1 words=$2 status=0
  shift 2
  "$@" >out 2>err || status=$?
  cat err
  test $status = "$wanted"
  grep -q -e "$words" err
}

links="--ranks-per-node 1 --intra-node-bandwidth 1e9 --intra-node-latency 1e-6 --inter-node-bandwidth 2e9
       --inter-node-latency 2e-6 --memory-bandwidth 3e9 --launch-latency 3e-6 --matmul-flops 4e9"
common="--set n=6 --set a=0.5 --arch sm_80 --strict"

"$meshfuse" --version | grep '^meshfuse [0-9]'
"$meshfuse" plan --help >out
grep -e --inter-node-bandwidth out

"$meshfuse" run p.fusion $common $links --device emulator --seed 3 --timeout 250 --check \
  --outputs y.safetensors --shards --report report.json >out
grep 'y matches the reference' out
grep -a '"y@1"' y.safetensors
grep '"arch": "sm_80"' report.json
grep '"memory_bandwidth": 3000000000' report.json
"$meshfuse" run copy.fusion --device emulator --inputs y.safetensors --outputs copied.safetensors
"$meshfuse" run p.fusion $common --device emulator --seed 3 --outputs whole.safetensors
cmp whole.safetensors copied.safetensors
"$meshfuse" run p.fusion --device auto --report /dev/stdout >out
test "$(head -c 1 out)" = '{'

"$meshfuse" plan p.fusion $common $links --rank 1 --json >plan.json
grep '"rank": 1' plan.json
"$meshfuse" plan p.fusion --dot >out
grep '^digraph' out

"$meshfuse" emit p.fusion $common --rank 1 --format cuda >all.cu
grep __global__ all.cu
kernel=$(sed -n '/"kind": "kernel"/,$s/.*"name": "\(.*\)".*/\1/p' plan.json | head -n 1)
"$meshfuse" emit p.fusion $common --rank 1 --kernel "$kernel" >one.cu
grep __global__ one.cu
if [ $# = 2 ]; then
  "$meshfuse" emit p.fusion --format ptx >out
  grep '\.entry' out
  "$meshfuse" emit p.fusion --format cubin >out
  head -c 4 out | grep -a ELF
fi

MESHFUSE_CACHE_DIR=$scratch/tuned "$meshfuse" bench copy.fusion --arch sm_80 --strict --device emulator \
  --inputs y.safetensors --seed 1 --timeout 250 --repeats 2 --tune >out
grep 'median of 2 runs' out
grep -rl 'tuning record' tuned

echo 'y = exp(x)' >bad.fusion
exits 1 '^bad.fusion:1:9: error: ' "$meshfuse" plan bad.fusion
exits 1 "named 'y'" "$meshfuse" plan "$here/programs/bias_gelu.fusion" --set y=1
exits 2 'no-such-flag' "$meshfuse" plan p.fusion --no-such-flag
exits 1 'error: ' env CUDA_VISIBLE_DEVICES= "$meshfuse" run p.fusion --device cuda

run() { env "$@" "$meshfuse" run p.fusion --device emulator; }

dumps="fusion_ir_original fusion_ir_math fusion_ir segmented_fusion scheduler_params vectorization kernel_ir
       cuda_kernel launch_param host_ir communication repro ${2:+ptx ptxas_verbose}"
MESHFUSE_DUMP=$(echo $dumps | tr ' ' ,) MESHFUSE_DUMP_RANKS=1 MESHFUSE_DUMP_DIR=dumps \
  "$meshfuse" run "$here/programs/bias_gelu.fusion" --set t=6 --device emulator
for name in $dumps; do ls dumps/"$name".rank1.*; done
test -z "$(find dumps -name '*.rank0.*')"
exits 0 fusion_ir_math run MESHFUSE_DUMP=help
exits 0 '== host_ir, rank 0 ==' run NVFUSER_DUMP=host_ir,no_such_dump
exits 1 no_such_dump run MESHFUSE_DUMP=no_such_dump

run MESHFUSE_TIMEOUT=250 MESHFUSE_CHECK_RANKS=1
exits 1 MESHFUSE_TIMEOUT run MESHFUSE_TIMEOUT=soon
exits 1 torchrun run TORCHELASTIC_RUN_ID=job WORLD_SIZE=2

mkdir temporary
run MESHFUSE_CACHE_DIR= XDG_CACHE_HOME="$scratch/caches" MESHFUSE_CACHE_MB=8 TMPDIR="$scratch/temporary"
test -n "$(ls caches/meshfuse)"
exits 1 no-such-compiler run MESHFUSE_CACHE_MB=0 MESHFUSE_CXX=no-such-compiler
