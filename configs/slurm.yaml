# Runs each job of a sweep or a comparison on Slurm (the slurm extra):
#   python train.py -m --config-name slurm seed=0,1,2 hydra.launcher.partition=PARTITION
defaults:
  - train
  - override hydra/launcher: submitit_slurm
  - _self_

hydra:
  launcher:
    timeout_min: 60
    cpus_per_task: 1
    gpus_per_node: -1 # -1: one if a run would use it, and else none.
    mem_gb: -1 # -1: what the largest run needs.
    array_parallelism: 64
    max_num_timeout: 20 # A job that runs out of time is requeued this often, and resumes.
    signal_delay_s: -1 # Time to save in, before the limit. -1: enough for the largest run.
