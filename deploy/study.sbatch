#!/bin/bash
# A study on one Slurm node, with a run on each GPU. UNTESTED: it has never been submitted.
#   sbatch deploy/study.sbatch params/skin.yaml strategy
# Submit it from the project's folder, with fedlens's environment active. Compute nodes often have
# no network, so train once on the login node first, to fetch the weights.
#SBATCH --job-name=fedlens
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# The cache has many small files, and patients' pixels: keep it on the node's own disk.
export FEDLENS_CACHE="${TMPDIR:-/tmp}/fedlens-$SLURM_JOB_ID"
trap 'rm -rf "$FEDLENS_CACHE"' EXIT

# A job that is cut off goes on where it was when it runs again. Run one job in a project at a
# time, since SQLite's locks are not sure on a network file system.
fedlens ablations "$1" --study "$2" --jobs "${SLURM_GPUS_ON_NODE:-1}"
