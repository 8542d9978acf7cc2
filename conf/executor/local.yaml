_target_: sweeps.execution.local.Local
workers: null # one a core, or one a GPU, as far as memory allows
threads: null # for each worker; by default the cores are shared out
