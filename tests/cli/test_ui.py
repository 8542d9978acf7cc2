"""Tests for the MLflow and Optuna UIs in a real browser."""

import signal
import urllib.error
import urllib.request

import psutil
import pytest
from kit import find_free_port
from optuna import get_all_study_names, load_study


def assert_contour_pairs_scores_with_their_settings(page, address, work):
    storage = f"sqlite:///{work.store.root}/optuna.db"
    [name] = [name for name in get_all_study_names(storage) if name.startswith("search")]
    study = load_study(study_name=name, storage=storage)
    assert "PRUNED" in [trial.state.name for trial in study.trials[: study.best_trial.number + 4]]
    page.goto(f"{address}studies/{study._study_id}/analytics")
    page.wait_for_function("document.getElementById('graph-contour')?.data?.length")
    plot = page.evaluate("(({data, layout}) => ({...data[0], layout}))(document.getElementById('graph-contour'))")
    x_name, y_name = (plot["layout"][axis]["title"]["text"] for axis in ("xaxis", "yaxis"))
    for trial in (trial for trial in study.trials if trial.state.name == "COMPLETE"):
        row, column = plot["y"].index(trial.params[y_name]), plot["x"].index(trial.params[x_name])
        assert plot["z"][row][column] == trial.value


def test_ui_links_open_ranked_runs_and_optuna_study(work, page):
    work.train("-m", "model=linear", "features=table,gmd", "pool=77")
    work.train("model=linear", "features=gmd", "pool=77", "seed=1")
    work.train(
        "model=linear",
        "features=gmd",
        "pool=interval(5,50)",
        "model.penalty=interval(0.1,9.5)",
        "search=random",
        "search.trials=12",
        "name=search",
    )
    ports = find_free_port(), find_free_port()
    server = work.start("ui", "name=participants", f"port={ports[0]}", f"optuna_port={ports[1]}")
    try:
        lines = [server.stdout.readline() for _ in range(3)]
        mlflow, optuna = (line.split()[-1] for line in lines[1:])
        processes = psutil.Process(server.pid).children(recursive=True)
        listening = {
            connection.laddr for p in processes for connection in p.net_connections() if connection.status == "LISTEN"
        }
        assert listening == {("127.0.0.1", port) for port in ports}
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(f"http://127.0.0.1:{ports[0]}/ajax-api/3.0/mlflow/assistant/config")

        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        page.set_viewport_size({"width": 1280, "height": 900})
        page.goto(mlflow.partition("/runs?")[0])
        link = page.get_by_role("link", name="The ranked configurations")
        assert link.evaluate("link => link.href") == mlflow
        page.set_viewport_size({"width": 1440, "height": 900})
        page.goto(mlflow)
        best, worst = page.get_by_text("linear gmd pool=77 (simulated)"), page.get_by_text("linear table (simulated)")
        page.get_by_text("balanced_accuracy").wait_for()
        assert best.bounding_box()["y"] < worst.bounding_box()["y"]
        other_group_y = page.get_by_text("linear gmd pool=77 seed=1 (simulated)").bounding_box()["y"]
        assert not best.bounding_box()["y"] < other_group_y < worst.bounding_box()["y"]
        assert page.get_by_text("Group: ").count() == 2
        assert not page.get_by_text("repeat 0 fold 0").count()

        page.goto(optuna)
        page.get_by_text("participants-grid-").first.click()
        page.get_by_text("Best Trial").first.wait_for()
        assert "pool" in page.inner_text("body")
        assert "Objective 0" not in page.inner_text("body")
        assert_contour_pairs_scores_with_their_settings(page, optuna, work)
    finally:
        server.send_signal(signal.SIGINT)
        work.finish(server)
    assert not psutil.wait_procs(processes, timeout=5)[1] or all(
        p.status() == "zombie" for p in processes if p.is_running()
    )
