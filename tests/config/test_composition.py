"""Tests for parsing command-line overrides and composing configurations."""

import shlex
import subprocess
import sys

import hydra
import pytest
from kit import SWEEPS

from sweeps.cli import COMMANDS
from sweeps.cli.arguments import parse_overrides
from sweeps.config.commands import format_command
from sweeps.config.composition import compose_configurations
from sweeps.config.overrides import parse_alternatives
from sweeps.config.params import list_params
from sweeps.config.space import Choices, Range
from sweeps.core.errors import InputError
from sweeps.core.settings import describe_settings


def compose_line(line, config_dir=None):
    arguments = shlex.split(line)
    overrides = parse_overrides([argument for argument in arguments if argument != "-m"])
    return compose_configurations(
        {key: parse_alternatives(key, text, "-m" in arguments) for key, text in overrides.items()}, config_dir
    )


def test_names_labels_and_paths_are_parsed_verbatim():
    line = (
        "'data.table=Müller a(1).xlsx' 'data.label=Age (years)' data.positive=295.30 data.drop=0506,1234e567 name=1e3"
    )
    [configuration] = compose_line(line)
    assert (configuration.data.table[0].name, configuration.data.label, configuration.experiment) == (
        "Müller a(1).xlsx",
        "Age (years)",
        "1e3",
    )
    assert (configuration.data.positive, configuration.data.drop) == (("295.30",), ("0506", "1234e567"))


def test_sweep_preserves_lists_and_parses_widths_without_brackets():
    assert [config.general.confounds for config in compose_line("-m confounds=age,sex")] == [("age", "sex")]
    assert [config.general.confounds for config in compose_line("-m confounds=[],[age,sex]")] == [(), ("age", "sex")]
    assert [config.model.layers for config in compose_line("-m model.layers=500,500-50,[9,3]")] == [
        (500,),
        (500, 50),
        (9, 3),
    ]
    assert [config.pool for config in compose_line("-m pool=range(100,301,100)")] == [100, 200, 300]


@pytest.mark.parametrize(
    "line",
    [
        "-m model=sae,cnn3d model.layers=5,[7,3] features=gmd+t1",
        """data.table=a.csv,'b c.tsv' 'data.label=it'"'"'s' 'data.positive=["a, b",null]' data.where=sex=M,'age<=40'""",
        "search=tpe pool=100,200 'model.l2=tag(log,interval(0.001,0.1))' model.space.layers.max_depth=2",
        "experiment=paper_records model.patience=null confounds=[]",
        "experiment=paper_table5",
        "model=linear,sae search=tpe search.across_models=true pool=5,7 search.objectives=auc,parameter_count",
        "model=forest ~model.n_estimators search=gp 'search.initial_trials=[{pool:200}]' tags.owner=a",
    ],
)
def test_recorded_command_reproduces_configuration(line):
    for original in compose_line(line):
        [reparsed] = compose_line(format_command(original.raw_config).removeprefix("sweeps train"))
        assert (list_params(reparsed), reparsed.space, reparsed.data) == (
            list_params(original),
            original.space,
            original.data,
        )


def test_overrides_restrict_and_extend_search_space():
    [configuration] = compose_line("search=tpe pool=500,1000 model.layers=50 'model.sparsity_weight=interval(1.0,8)'")
    assert configuration.space["pool"] == Choices(options=(500, 1000))
    assert configuration.space["model.sparsity_weight"] == Range(low=1.0, high=8.0)
    assert "model.layers" not in configuration.space


def test_presets_match_paper_grids():
    sizes = {
        name: len(compose_line(f"experiment=paper_{name}")) for name in ("table2", "table3", "table4", "table5", "mri")
    }
    assert sizes == {"table2": 36, "table3": 48, "table4": 21, "table5": 8, "mri": 113}
    assert len(compose_line("experiment=paper_records_splits")) == 15
    assert {config.model_name for config in compose_line("experiment=paper_mri model=cnn3d")} == {"cnn3d"}
    assert {(config.model_name, config.pool) for config in compose_line("experiment=paper_mri pool=1000")} == {
        ("sae", 1000)
    }


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("pol=1000", "Did you mean pool?"),
        ("model=sea", "Did you mean sae?"),
        ("model.layer=50", "Did you mean model.layers?"),
        ("repeats=2", "cv.repeats"),
        ("model.filters=10", "model=cnn3d"),
        ("cv.test_size=0.3", "cv=holdout"),
        ("-m pool=1000,lots", "pool=lots"),
        ("-m model.layers=500,500x50", "such as 500-50"),
        ("harmonize=kombat", "Did you mean combat?"),
        ("pool=1000,5000", "add -m"),
        ("data.label=dx", "data.table is not set"),
        ("search.trials=5", "search=tpe"),
        ("hydra/launcher=joblib", "executor="),
        ("hydra/sweeper=optuna", "search=tpe"),
        ("model=forest model.n_estimators=-1", "n_estimators"),
        ("tags.status=x", "another name"),
        ("search=tpe search.objectives=parameter_count,auc", "starts with the metric"),
        ("-m timeout_seconds=1,2", "cannot be swept"),
        ("rerun=nothing", "There is no run"),
        ("--pool 5", "key=value"),
    ],
)
def test_invalid_override_is_rejected_before_writing_files(line, expected_message, cold):
    assert expected_message in cold.run_expecting_error("train", *line.split())
    assert not list(cold.directory.iterdir())


def test_user_yaml_with_builtin_name_is_rejected(cold):
    (cold.directory / "mine/model").mkdir(parents=True)
    (cold.directory / "mine/model/sae.yaml").write_text("layers: 5")
    assert "Rename yours" in cold.run_expecting_error("train", "--config-dir", "mine")


def test_every_command_has_help_with_examples(cold):
    assert all(cold.run(command, "--help").count(f"sweeps {command}") > 1 for command in COMMANDS)


def test_invalid_override_imports_no_heavy_library(tmp_path):
    command = [sys.executable, "-X", "importtime", *SWEEPS[1:], "train", "model=cnn3d", "model.epoch=3"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Did you mean model.epochs?" in result.stderr
    assert not imported & {"torch", "mlflow", "optuna", "sklearn", "scipy", "pyarrow", "numba"}


def test_repeated_filter_overrides_accumulate():
    [config] = compose_line("data.where=sex=M 'data.where=age<40' data.exclude=x data.exclude=z pool=5 pool=7")
    assert (config.data.where, config.data.exclude, config.pool) == (("sex=M", "age<40"), ("x", "z"), 7)


def test_composition_preserves_caller_hydra_state(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        [configuration] = compose_configurations({"model": ["linear"]}, str(tmp_path))
        assert configuration.model_name == "linear"
        assert hydra.compose("theirs").answer == 42


def compose_yaml(directory, text, **overrides):
    (directory / "model").mkdir(exist_ok=True)
    (directory / "model/own.yaml").write_text(text)
    return compose_configurations({"model": ["own"], **overrides}, str(directory))


def test_overrides_apply_before_interpolations_resolve(tmp_path, monkeypatch):
    monkeypatch.setenv("TREE_COUNT", "9")
    text = "_target_: sklearn.ensemble.RandomForestClassifier\nrandom_state: ${seed}\n"
    text += "n_estimators: ${oc.decode:${oc.env:TREE_COUNT}}\nmax_depth: ???\n"
    overrides = {"seed": [7, 8], "model.max_depth": ["${cv.folds}"], "name": ["${hydra:runtime.choices.model}"]}
    configurations = compose_yaml(tmp_path, text, **overrides)
    estimators = [configuration.model.estimator for configuration in configurations]
    assert [(e.random_state, e.n_estimators, e.max_depth) for e in estimators] == [(7, 9, 10), (8, 9, 10)]
    assert configurations[0].experiment == "own"
    with pytest.raises(InputError, match=r"model\.max_depth cannot be resolved"):
        compose_yaml(tmp_path, text)


def test_interpolation_resolves_to_sampled_value(tmp_path):
    text = "_target_: sklearn.tree.DecisionTreeClassifier\nmax_depth: 2\nmin_samples_leaf: ${.max_depth}\n"
    [search] = compose_yaml(tmp_path, text + "space: {max_depth: {low: 1, high: 9}}", search=["tpe"])
    assert search.create_trial({"model.max_depth": 5}).model.estimator.min_samples_leaf == 5


def test_partials_and_nested_targets_are_instantiated_as_in_hydra(tmp_path):
    text = """
_target_: sklearn.pipeline.make_pipeline
_args_:
  - _target_: sklearn.feature_selection.SelectKBest
    k: 3
    score_func: {_target_: sklearn.feature_selection.mutual_info_classif, _partial_: true, n_neighbors: 5}
  - _target_: sklearn.naive_bayes.GaussianNB
"""
    first, second = (compose_yaml(tmp_path, text)[0].build_pipeline() for _ in range(2))
    assert first.model.estimator[0].score_func.keywords == {"n_neighbors": 5}
    assert describe_settings(first) == describe_settings(second)
    assert describe_settings(compose_yaml(tmp_path, text.replace("5", "6"))[0].build_pipeline()) != describe_settings(
        first
    )


def test_yaml_target_accepts_released_class_path(tmp_path):
    (tmp_path / "cv").mkdir()
    (tmp_path / "cv/five.yaml").write_text("_target_: sweeps.folds.KFold\nfolds: 5")
    assert compose_configurations({"cv": ["five"]}, str(tmp_path))[0].cv.folds == 5
