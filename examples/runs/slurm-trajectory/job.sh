#!/bin/bash
#SBATCH --requeue
#SBATCH --signal=B:TERM@120
set -euo pipefail

# This checks each file's size and sha256. A later segment finds the files in place and fetches nothing.
ckptsync pull me/base start --step 0

# With exec, SLURM's signal reaches ckptsync, which passes it to the trainer and then sends the last save.
exec ckptsync watch --config ckptsync.toml --grace 100 -- python train.py
