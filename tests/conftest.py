import gc
import os
import shutil
from functools import cache
from pathlib import Path

import hydra
import pytest
from filelock import FileLock
from hydra.core.global_hydra import GlobalHydra
from hypothesis import settings
from kit import CliRunner
from matplotlib.figure import Figure
from processes import write_slow_model

from sweeps.cohort.load import audit_cohort
from sweeps.cohort.settings import DataSettings
from sweeps.cohort.simulation import Simulation
from sweeps.core.threads import limit_threads
from sweeps.execution.devices import use_device
from sweeps.execution.gpus import find_gpus
from sweeps.figures.plots import encode_figure
from sweeps.tracking.uris import OFFLINE

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ.update(OFFLINE)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each subprocess would compile the package again
if not find_gpus():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    limit_threads(1)


@pytest.fixture(scope="session", autouse=True)
def shared_state():
    """Keep imported modules out of garbage collections, and compose each choice of shipped configs once."""
    gc.freeze()
    gc.set_threshold(50_000)
    compose_shipped = cache(lambda name, overrides: hydra.compose(name, list(overrides), return_hydra_config=True))

    def compose(name, overrides, **options):
        paths = GlobalHydra.instance().config_loader().get_search_path().get_path()
        has_config_dir = any(path.provider == "command-line" for path in paths)
        return hydra.compose(name, overrides, **options) if has_config_dir else compose_shipped(name, tuple(overrides))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sweeps.config.files.compose", compose)
        yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def directory_factory(tmp_path_factory):
    """Return a function that creates and populates a named directory once across all test processes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get_or_create(name, populate):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                populate(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return get_or_create


@pytest.fixture(scope="session")
def simulated_table(directory_factory):
    """Return the table of 60 simulated subjects on a 9 mm grid, with a strong effect."""
    return directory_factory("simulated", Simulation(subjects=60, voxel_mm=9, effect=6).write) / "participants.csv"


@pytest.fixture(scope="session")
def cohort(simulated_table, tmp_path_factory):
    data = DataSettings(table=simulated_table, label="diagnosis", positive="schizophrenia", site="site")
    return audit_cohort(data, ["t1", "gmd", "lvc", "table"], tmp_path_factory.mktemp("cache")).cohort


@pytest.fixture(scope="session")
def empty_database(directory_factory):
    def create_database(directory):
        from sweeps.tracking.mlflow_file import create_tables

        create_tables(directory / "mlflow.db")

    return directory_factory("database", create_database) / "mlflow.db"


def encode_svg_only(figure, file_format):
    """Stand in for `encode_figure`, whose PDF and PNG take half of a report's time."""
    return encode_figure(figure if file_format == "svg" else Figure((0.1, 0.1)), file_format)


@pytest.fixture(scope="session")
def image_cache(simulated_table, directory_factory):
    data = DataSettings(table=simulated_table, label="diagnosis", positive="schizophrenia")
    return directory_factory("images", lambda directory: audit_cohort(data, ["t1", "gmd", "lvc"], directory))


@pytest.fixture
def cold(request, tmp_path, monkeypatch, capsys, simulated_table):
    """Return a CliRunner in an empty working directory, whose name an indirect parameter may give."""
    (directory := tmp_path / getattr(request, "param", "")).mkdir(exist_ok=True)
    monkeypatch.chdir(directory)
    if "all_figures" not in request.keywords:
        monkeypatch.setattr("sweeps.report.blocks.encode_figure", encode_svg_only)
        monkeypatch.setattr("sweeps.tracking.mlflow_runs.plot_performance", lambda *_: Figure())
    return CliRunner(directory, capsys, simulated_table)


@pytest.fixture
def work(cold, empty_database, image_cache):
    """Return `cold` with a prebuilt MLflow database and image cache, which take seconds to create."""
    shutil.copytree(image_cache, cold.store.cache, copy_function=shutil.copyfile)
    shutil.copy(empty_database, cold.directory / "mlruns")
    return cold


@pytest.fixture
def untracked(monkeypatch):
    """Skip MLflow and Optuna, which take most of a small command's time."""
    monkeypatch.setattr("sweeps.tracking.Tracker._attempt_sync", lambda *_, **__: None)
    monkeypatch.setattr("sweeps.tracking.sync_worker.SyncWorker._spawn_process", lambda _: None)


@pytest.fixture
def one_cpu_thread(monkeypatch):
    """Keep networks on the CPU and in this thread, as torch's modes apply to one thread."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with use_device("cpu"):
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SWEEPS_DATA"):
        pytest.skip("SWEEPS_DATA does not name the directory of real cohorts")
    return Path(os.environ["SWEEPS_DATA"]).absolute()


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1900, "height": 1000})
        page.set_default_timeout(90_000)
        yield page
        browser.close()


@pytest.fixture
def slow_model_arguments(cold):
    return write_slow_model(cold.directory)
