#!/usr/bin/env bash
# One run on several nodes, which saves and requeues itself ahead of the time limit. See docs/sweeps.md.
#   sbatch --nodes=4 launch/slurm.sh configs/run.yaml train.shard_group_size=node
# Submit it from the checkout, or from anywhere with oneloop installed. Options to sbatch override these:
#SBATCH --job-name=oneloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ $# -eq 0 || -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [options] launch/slurm.sh CONFIG [dotted.key=value ...]" >&2
    exit 2
fi
# sbatch runs a copy of this file, so only the working directory can point to the checkout.
python=${PYTHON:-${VIRTUAL_ENV:-${CONDA_PREFIX:-$PWD/.venv}}/bin/python}
if ! command -v "$python" >/dev/null; then
    echo "error: there is no Python at $python. Activate an environment, or set PYTHON." >&2
    exit 1
fi
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# torchrun kills its ranks this long after it passes a signal on. Its own 30 s would cut a large save short.
# Staying below the warning's 600 s leaves time to requeue even if a rank hangs.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}
torchrun=(
    "$python" -m torch.distributed.run
    --nnodes="$SLURM_JOB_NUM_NODES"
    --nproc-per-node="${RANKS_PER_NODE:-gpu}"
    --master-addr="${nodes%%$'\n'*}"
    --master-port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
    "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
)

# srun passes USR1 on to its tasks, but would answer TERM by killing them.
# TERM is scancel, which must not come back, or pre-emption, after which Slurm requeues the job itself.
warned=0 cancelled=0
trap 'warned=1; interrupted=1; kill -USR1 "$!" 2>/dev/null || true' USR1
trap 'cancelled=1; interrupted=1; kill -USR1 "$!" 2>/dev/null || true' TERM

srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' torchrun "${torchrun[@]}" -m oneloop.train "$@" &
step=$!

interrupted=1
while ((interrupted)); do # a trap ends `wait` early
    interrupted=0 status=0
    wait "$step" || status=$?
done

if ((status != 0 && warned && !cancelled)); then
    echo "Stopped ahead of the time limit. Requeueing job $SLURM_JOB_ID, which resumes from the last checkpoint."
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
