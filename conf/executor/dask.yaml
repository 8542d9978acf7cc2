_target_: sweeps.execution.cluster.Dask
address: null # of a running scheduler, such as tcp://HOST:8786
workers: null # the most chunks at a time; by default the cluster's threads
