"""Tests for chunking, queueing and distributing tasks."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from threading import Event, Lock
from types import SimpleNamespace

import mock_gpu
import numpy as np
import psutil
import pytest
from filelock import FileLock
from kit import create_dataset, create_table_source, list_quick_overrides, write_noise_table

from sweeps.config.composition import compose_configurations
from sweeps.evaluation import Evaluation
from sweeps.evaluation.chunks import Ranking
from sweeps.execution import is_never_cancelled
from sweeps.execution.dispatch import Dispatcher, Task
from sweeps.execution.gpus import Gpu
from sweeps.execution.inline import Inline
from sweeps.execution.local import _Pool
from sweeps.execution.processes import GpuProcess
from sweeps.execution.progress import Progress
from sweeps.models.linear import Ridge
from sweeps.sets.splits import KFold

pytestmark = pytest.mark.usefixtures("untracked")


def create_task(name, run, results, needed=True):
    return Task(
        name=name,
        run=run,
        is_needed=lambda: needed,
        on_result=results.append,
        on_error=results.append,
        work=0,
        size=1,
        estimated_seconds=1,
    )


def test_workers_run_later_tasks_while_slow_task_is_pending(tmp_path):
    results, last_ran = [], Event()
    slow_task = create_task("slow", partial(last_ran.wait, 20), results)
    later_tasks = [create_task(str(n), partial(int, n), results) for n in range(5)] + [
        create_task("last", last_ran.set, results)
    ]
    with ThreadPoolExecutor(2) as pool:
        dispatcher = Dispatcher(
            SimpleNamespace(size=2, gpu_size=0, submit=lambda run, gpu, is_cancelled: pool.submit(run)),
            tmp_path,
            Progress(),
        )
        dispatcher.add([slow_task, *later_tasks])
        dispatcher.finish([slow_task])
    assert results[:5] == [0, 1, 2, 3, 4]
    assert any(result is True for result in results)


def test_shortest_work_starts_first_except_while_order_is_kept(tmp_path):
    dispatcher, results = Dispatcher(Inline(), tmp_path, Progress()), []
    for round_index, context in enumerate([dispatcher.keep_order(), nullcontext()]):
        tasks = [create_task(str(seconds), partial(int, seconds), results) for seconds in (9, 1, 5)]
        tasks = [replace(task, work=(round_index, task.name), estimated_seconds=int(task.name)) for task in tasks]
        with context:
            dispatcher.add(tasks)
            dispatcher.finish(tasks)
    assert results == [9, 1, 5, 1, 5, 9]


@pytest.mark.parametrize("seed", range(3))
def test_each_task_completes_once_when_failed_locked_or_skipped(seed, tmp_path):
    rng, results, progress = random.Random(seed), [], Progress()
    kinds = [rng.choice(["works", "fails", "done"]) for _ in range(30)]
    runs = {"works": str, "fails": lambda n: 1 / 0, "done": pytest.fail}
    tasks = [create_task(str(n), partial(runs[kind], n), results, kind != "done") for n, kind in enumerate(kinds)]
    dispatcher = Dispatcher(Inline(), tmp_path, progress)
    dispatcher.add(tasks)
    with FileLock(tmp_path / "3.task"):
        dispatcher.finish(tasks[4:])
        assert not tasks[3].ended
    dispatcher.finish(tasks)
    assert sorted(int(result) for result in results if isinstance(result, str)) == [
        n for n in range(30) if kinds[n] == "works"
    ]
    assert len(results) == 30 - kinds.count("done")
    assert progress.get_fold_counts() == (30, 30)


def test_slow_folds_get_single_fold_chunks_unless_batching_helps():
    def compute_chunk_size(model, subject_count):
        dataset = create_dataset(
            {"table": create_table_source(np.zeros((subject_count, 38)))}, np.arange(subject_count) % 2
        )
        [configuration] = compose_configurations({"model": [model], "features": ["table"]})
        return Evaluation(configuration.build_pipeline(), dataset, KFold(repeats=1).split(dataset)).chunk_size

    assert [compute_chunk_size("forest", 100), compute_chunk_size("forest", 12_000)] == [10, 1]
    assert [compute_chunk_size("sae", 100), compute_chunk_size("sae", 12_000)] == [10, 1]
    assert compute_chunk_size("mlp", 12_000) == 50


def test_remaining_time_grows_when_estimate_is_exceeded(monkeypatch):
    progress = Progress()
    monkeypatch.setattr("time.monotonic", lambda: 0)
    progress.add_planned_folds("work", 2, 1)
    progress.start("task", "work", 1)
    monkeypatch.setattr("time.monotonic", lambda: 100)
    assert progress.estimate_remaining_seconds()[0] > 100


def test_start_up_time_of_short_work_does_not_inflate_other_estimates():
    progress = Progress()
    progress.add_planned_folds("3 epochs", 50, 0.002)
    progress.add_planned_folds("4000 epochs", 100, 3)
    progress.start("task", "3 epochs", 50)
    progress.finish("task", 6)
    assert progress.estimate_remaining_seconds()[0] == pytest.approx(300, rel=0.2)


def test_cheap_work_runs_before_slow_work_that_was_added_first(tmp_path):
    results, dispatcher = [], Dispatcher(Inline(), tmp_path, Progress())
    tasks = [
        replace(create_task(f"{work}{n}", partial(str, work), results), work=work, estimated_seconds=seconds)
        for work, seconds in [("slow", 100), ("cheap", 1)]
        for n in range(3)
    ]
    dispatcher.add(tasks)
    dispatcher.finish(tasks)
    assert results == ["cheap"] * 3 + ["slow"] * 3


def test_search_is_independent_of_worker_count(work):
    overrides = [
        "model=linear",
        "search=tpe",
        "search.trials=20",
        *write_noise_table(work.directory / "t.csv", signal=1),
    ]
    histories = []
    for workers in (1, 3):
        work.train(*overrides, f"executor.workers={workers}", "executor.threads=1", f"name=on{workers}")
        [search] = [run for run in work.store.runs.list_runs(f"on{workers}") if run.kind == "search"]
        histories.append([(trial["params"], trial["state"], trial["score"]) for trial in search.search["trials"]])
        for chunk in work.list_chunk_files():
            chunk.unlink()
    assert histories[0] == histories[1]
    assert {state for _, state, _ in histories[0]} == {"complete", "pruned"}


def test_failed_permutation_is_reported_and_preserves_results(work, monkeypatch):
    fit = Ridge.fit

    def fail_when_permuted(model, training_sets):
        if any(training.labels.tolist() != (training.subjects.rows % 2).tolist() for training in training_sets):
            raise MemoryError("no room")
        return fit(model, training_sets)

    monkeypatch.setattr(Ridge, "fit", fail_when_permuted)
    overrides = work.build_train_arguments(
        "model=linear", *write_noise_table(work.directory / "t.csv"), "permutations=50"
    )
    assert "error.log" in work.run_expecting_error(*overrides)
    assert "no room" in (work.directory / "out/error.log").read_text()
    assert "permutation_test" not in work.metrics()
    monkeypatch.setattr(Ridge, "fit", fit)
    work.run(*overrides)
    assert work.metrics()["permutation_test"]["permutations"] == 50


def test_gpu_tasks_and_cpu_tasks_fill_separate_workers(tmp_path):
    results, cpu_task_ran, gpu_flags = [], Event(), []
    gpu_tasks = [replace(create_task(f"gpu{n}", partial(cpu_task_ran.wait, 20), results), gpu=True) for n in range(3)]
    with ThreadPoolExecutor(4) as pool:
        workers = SimpleNamespace(
            size=1, gpu_size=1, submit=lambda run, gpu, is_cancelled: gpu_flags.append(gpu) or pool.submit(run)
        )
        dispatcher = Dispatcher(workers, tmp_path, Progress())
        dispatcher.add([*gpu_tasks, create_task("cpu", cpu_task_ran.set, results)])
        dispatcher.finish(gpu_tasks)
    assert gpu_flags == [True, False, True, True]
    assert results.count(True) == 3


def test_gpu_networks_get_large_chunks_and_precomputed_rankings(work, monkeypatch):
    """The workers of this mock GPU fall back to the CPU where there is no real one."""
    monkeypatch.setattr("sweeps.execution.local.find_gpus", lambda: [Gpu("0", 8 * 10**9)])
    submit, gpu_flags, task_types = _Pool.submit, [], []
    monkeypatch.setattr(
        _Pool,
        "submit",
        lambda pool, run, gpu, check: (
            gpu_flags.append(gpu) or task_types.append(type(run.args[0])) or submit(pool, run, gpu, check)
        ),
    )
    work.train(*list_quick_overrides("sae"), "pool=30", "cv.repeats=4")
    assert gpu_flags.count(True) == 1
    assert Ranking in task_types
    assert (
        len(list((work.store.folds.directory / work.store.runs.list_runs()[0].folds[0].evaluation_key).glob("*.npz")))
        == 1
    )
    assert work.metrics()["auc"] > 0.8


def test_task_that_exceeds_a_workers_gpu_memory_gets_the_entire_gpu(monkeypatch):
    monkeypatch.setattr("sweeps.execution.processes.attach_gpu", mock_gpu.attach_gpu)
    with closing(GpuProcess(1, Gpu("0", 80 * 10**9), Lock())) as process:
        tasks = [partial(mock_gpu.allocate_fraction, fraction) for fraction in (0.5, 0.2, 1.5)]
        assert [process.run(task, is_never_cancelled) for task in tasks[:2]] == [1, 4]
        with pytest.raises(RuntimeError, match="out of memory"):
            process.run(tasks[2], is_never_cancelled)


@pytest.mark.parametrize(
    ("overrides", "count"), [(["model=sae"], 2), (["model=sae", "device=cpu"], 0), (["model=linear"], 0)]
)
def test_gpu_workers_start_before_the_cohort_is_read_and_end_on_its_error(overrides, count, work, monkeypatch):
    monkeypatch.setattr("sweeps.execution.local.find_gpus", lambda: [Gpu("0", 80 * 10**9)])
    monkeypatch.setattr("sweeps.execution.local.count_available_threads", lambda: 8)
    processes, preload = [], GpuProcess.preload
    monkeypatch.setattr(
        GpuProcess, "preload", lambda self, name: preload(self, name) or processes.extend(self.executor._processes)
    )
    data = ["data.table=missing.csv", *work.data[1:]]
    assert "missing.csv" in work.run_expecting_error("train", "-m", "pool=5,6", *data, *overrides)
    assert len(processes) == count
    assert not any(map(psutil.pid_exists, processes))
