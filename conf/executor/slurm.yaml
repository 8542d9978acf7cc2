# One Slurm job a worker, through dask-jobqueue.
_target_: sweeps.execution.cluster.Slurm
workers: 8
threads: 1 # cores for each
gpus: 0 # or 1 for each
memory: null # for each, such as 8GB; by default from the model's estimate
walltime: "12:00:00"
queue: null
account: null
host: null # this machine's address, as compute nodes reach it
directives: [] # further #SBATCH options
