"""Paginated MLflow searches, which return all results and not only the first page of 1,000."""

from collections.abc import Callable, Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run, ViewType


def search_runs(client: MlflowClient, experiment_ids: list[str], condition: str, view: Any) -> list[Run]:
    return list(
        _iterate_results(lambda page_token: client.search_runs(experiment_ids, condition, view, page_token=page_token))
    )


def list_experiments(client: MlflowClient) -> dict[str, Experiment]:
    """Return all experiments by ID, deleted ones included."""
    experiments = _iterate_results(lambda page_token: client.search_experiments(ViewType.ALL, page_token=page_token))
    return {experiment.experiment_id: experiment for experiment in experiments}


def _iterate_results(search: Callable[[str | None], Any]) -> Iterator[Any]:
    page = search(None)
    yield from page
    while page.token:
        yield from (page := search(page.token))
