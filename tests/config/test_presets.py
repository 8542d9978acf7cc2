"""Tests that a key means the same in an experiment's YAML as on the command line, and of Hydra's own flags."""

import shlex

import pytest
import yaml
from config.test_composition import compose_line

from sweeps.config.commands import list_overrides
from sweeps.config.composition import compose_configurations
from sweeps.config.files import list_group_options
from sweeps.config.params import list_params
from sweeps.core.errors import InputError

pytestmark = pytest.mark.usefixtures("untracked")

HEADER = "# @package _global_\n"
LINEAR = "defaults: [override /model: linear]\n"


def compose_preset(directory, text, **overrides):
    (directory / "experiment").mkdir(exist_ok=True)
    (directory / "experiment/mine.yaml").write_text(HEADER + text)
    return compose_configurations({"experiment": ["mine"], **overrides}, str(directory))


def test_sweeper_params_form_a_grid_that_the_command_line_overrides(tmp_path):
    text = LINEAR + 'hydra: {mode: MULTIRUN, sweeper: {params: {model.penalty: "0.1,1,10", +seed: "range(2)"}}}'
    points = [(config.model.penalty, config.general.seed) for config in compose_preset(tmp_path, text)]
    assert points == [(penalty, seed) for penalty in (0.1, 1, 10) for seed in (0, 1)]
    assert len(compose_preset(tmp_path, text, **{"model.penalty": [5]})) == 2


def test_list_in_a_grid_is_one_value_of_a_key_that_takes_a_list(tmp_path):
    configurations = compose_preset(tmp_path, "grids: {a: {confounds: [age, sex]}, b: {confounds: [[], [age]]}}")
    assert [config.general.confounds for config in configurations] == [("age", "sex"), (), ("age",)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("pol: 100", "Did you mean pool"),
        ("model.l2: 1", "Nest its parts"),
        ("model: linear", "override /model: linear"),
        ("grids: {a: {model.layer: [5, 6]}}", "Did you mean model.layers"),
        ("grids: [1]", "a name for each grid"),
        ("hydra: {sweeper: {params: {pol: '1,2'}}}", "Did you mean pool"),
        ("hydra: {sweeper: {max_batch_size: 2}}", "search=tpe"),
        ("hydra: {sweep: {subdir: x}}", "no effect"),
        ("hydra: {job: {chdir: true}}", "no effect"),
        ("hydra: {mode: RUN, sweeper: {params: {pool: '1,2'}}}", "needs hydra.mode: MULTIRUN"),
        ("model: {space: {l2: {high: 2}}}", "needs a search"),
    ],
)
def test_key_without_effect_is_refused(text, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        compose_preset(tmp_path, text)


def test_key_that_an_interpolation_reads_is_accepted(tmp_path):
    assert compose_preset(tmp_path, "size: 70\npool: ${size}")[0].pool == 70


def test_fixed_key_is_not_searched_and_trial_command_reproduces_trial(tmp_path):
    text = "defaults: [override /search: tpe]\nsearch: {trials: 3}\nmodel: {l2: 0.004}\npool: 50\n"
    [search] = compose_preset(tmp_path, text, **{"model.sparsity": [0.1, 0.2]})
    assert set(search.space) == {"features", "model.layers", "model.sparsity"}
    trial = search.create_trial({"model.layers": "7", "model.sparsity": 0.2})
    [repeated] = compose_line(shlex.join(list_overrides(trial.raw_config)), str(tmp_path))
    assert (repeated.search, list_params(repeated)) == (None, list_params(trial))


def test_deleted_key_takes_the_default_of_its_target():
    [configuration] = compose_line("model=forest ~model.n_estimators ~model.max_features")
    assert (configuration.model.estimator.n_estimators, configuration.model.estimator.max_features) == (100, "sqrt")
    assert "~model.n_estimators" in list_overrides(configuration.raw_config)
    with pytest.raises(InputError, match="only a key that is set"):
        compose_line("model=forest ~model.max_depth")


def test_glob_selects_options_of_a_group():
    assert [config.model_name for config in compose_line("-m model=glob(*)")] == list_group_options("model")
    assert [config.model_name for config in compose_line("-m model=glob(s*,exclude=sae)")] == [
        "sfcn",
        "subspace",
        "svm",
    ]


def test_cfg_resolves_interpolations_only_on_request(cold):
    arguments = ["train", "name=run${seed}", "seed=3", "--cfg", "job"]
    assert yaml.safe_load(cold.run(*arguments))["name"] == "run${seed}"
    assert yaml.safe_load(cold.run(*arguments, "--resolve"))["name"] == "run3"
    assert yaml.safe_load(cold.run(*arguments, "--package", "cv"))["folds"] == 10


def test_info_lists_the_selected_configs(cold):
    output = cold.finish(cold.start("train", "model=svm", "seed=5", "--info"))
    assert all(text in output for text in ("Config search path", "Defaults Tree", "model/svm", "seed: 5"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("sweeps tr", "train"),
        ("sweeps train -m data.label=a(b model=su", "model=subspace"),
        ("python train.py model=linear model.pen", "model.penalty="),
    ],
)
def test_shell_completion_suggests_commands_options_and_keys(line, expected, cold, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert cold.run("-sc", "query=bash").split() == [expected]
