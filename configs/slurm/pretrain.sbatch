#!/usr/bin/env bash
# From the checkout, with its environment active:
#   sbatch configs/slurm/pretrain.sbatch RUN --config vit_base --data SHARDS --batch-size 4096
#SBATCH --job-name=bimim
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=$1
shift
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# srun and the launcher kill their children soon after a signal. The stop file leaves the ranks time to save.
# USR1 is the time limit. TERM is scancel, or a pre-emption that Slurm requeues by itself.
signal=
trap 'signal=USR1' USR1
trap 'signal=TERM' TERM

# shellcheck disable=SC2016  # each node fills in its own rank
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file configs/accelerate/multi_node.yaml \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first_node" \
  pretrain/main.py --out "$run" "$@" &
job=$!

while kill -0 "$job" 2>/dev/null; do
  if [ -n "$signal" ] && [ -d "$run" ]; then touch "$run/stop"; fi
  sleep 1
done
wait "$job"

if [ "$signal" = USR1 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
