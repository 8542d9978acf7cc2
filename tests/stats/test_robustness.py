"""Compares balanced scores, group differences and decision statistics with independent references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import TARGETS, create_dataset, create_image_source
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import precision_score, roc_auc_score

from sweeps.sets.periods import assign_periods
from sweeps.stats.covariates import Covariates
from sweeps.stats.decisions import (
    apply_threshold,
    choose_threshold,
    compute_net_benefit,
    compute_predictive_values,
    measure_calibration,
)
from sweeps.stats.description import tabulate_participants
from sweeps.stats.differences import compute_map_difference
from sweeps.stats.predictions import Predictions
from sweeps.stats.summary import summarise_predictions, summarise_subgroups


def create_predictions(scores, labels, age=None, kind="binary"):
    rows, covariates = np.arange(len(labels)), None if age is None else Covariates.create({"age": age.tolist()})
    return Predictions(scores[None], rows[None] % 5, labels, rows, None, TARGETS[kind], covariates)


def test_balanced_auc_is_the_overlap_weighted_auc_and_removes_confounding():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    age = rng.normal(size=400) + 1.2 * labels
    scores = age + 0.5 * rng.normal(size=400)
    summary = summarise_predictions(create_predictions(scores, labels, age))
    propensities = LogisticRegression(alpha=1e-4).fit(age[:, None], labels).predict_proba(age[:, None])[:, 1]
    expected = roc_auc_score(labels, scores, sample_weight=np.abs(labels - propensities))
    assert summary["covariate_balanced"]["score"] == pytest.approx(expected, abs=1e-3)
    assert summary["covariate_balanced"]["interval"][0] < 0.5 < 0.65 < summary["intervals"]["auc"][0]
    separated = summarise_predictions(create_predictions(scores, labels, age + 20 * labels))
    assert separated["covariate_balanced"]["score"] is None


def test_balanced_score_of_a_number_is_the_partial_correlation():
    age, labels, scores = np.random.default_rng(0).normal(size=(3, 100)).cumsum(axis=0)
    residuals = [y - LinearRegression().fit(age[:, None], y).predict(age[:, None]) for y in (labels, scores)]
    summary = summarise_predictions(create_predictions(scores, labels, age, "regression"))
    assert summary["covariate_balanced"]["score"] == pytest.approx(stats.pearsonr(*residuals).statistic)


def test_map_difference_is_cohens_d_and_its_threshold_is_near_bonferronis(tmp_path):
    labels, volumes = np.arange(60) % 2, 10 + np.random.default_rng(0).normal(size=(60, 6, 6, 6))
    volumes[labels == 1, 0, 0, :2] -= 2
    source = create_image_source(volumes, tmp_path)
    difference = compute_map_difference(create_dataset({"gmd": source}, labels), source, np.ones((60, 1)), 0 * labels)
    t_values = stats.ttest_ind(volumes[1::2].reshape(30, -1), volumes[::2].reshape(30, -1)).statistic
    np.testing.assert_allclose(difference.values, t_values * (2 / 30) ** 0.5, atol=1e-3)
    assert difference.threshold == pytest.approx(stats.t.isf(0.025 / 216, 58) * (2 / 30) ** 0.5, rel=0.06)
    assert np.flatnonzero(np.abs(difference.values) > difference.threshold).tolist() == [0, 1]


@given(st.integers(0, 1000), st.sampled_from(["sensitivity", "specificity"]), st.floats(0.5, 0.99))
def test_threshold_reaches_its_rate_and_no_more(seed, name, rate):
    labels = np.arange(100) % 2
    predictions = create_predictions(np.random.default_rng(seed).normal(size=100) + labels, labels)
    reached = apply_threshold(predictions, choose_threshold(predictions, name, rate)).compute_mean_metrics()[name]
    assert rate - 1e-9 <= reached <= rate + 0.02 + 1e-9


@given(st.lists(st.floats(1990, 2030), min_size=1, max_size=60), st.none() | st.integers(2, 6))
def test_periods_follow_the_order_of_dates_and_are_numbered_without_gaps(dates, count):
    periods = assign_periods(np.sort(dates), count)
    assert periods[0] == 0
    assert set(np.diff(periods)) <= {0, 1}
    assert len(set(zip(sorted(dates), periods, strict=True))) == len(set(dates))


def test_subgroup_scores_are_those_of_each_site_and_age_band():
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    sites, ages = np.repeat(["a", "b", "c"], 100), rng.uniform(20, 80, 300)
    scores = rng.normal(size=300) + 2 * labels * (sites != "c")
    subgroups = summarise_subgroups(create_predictions(scores, labels), {"site": sites.tolist(), "age": ages.tolist()})
    oldest_band = list(subgroups["age"])[-1]
    masks = {("site", site): sites == site for site in "abc"}
    masks["age", oldest_band] = ages >= float(oldest_band.removesuffix(" and over"))
    for (name, level), mask in masks.items():
        assert subgroups[name][level]["auc"] == pytest.approx(roc_auc_score(labels[mask], scores[mask]))
    assert subgroups["site"]["c"]["intervals"]["auc"][0] < 0.5 < subgroups["site"]["a"]["intervals"]["auc"][0]


def test_decision_statistics_match_counts_in_a_cohort_of_that_prevalence():
    rng, labels = np.random.default_rng(0), (np.arange(20_000) % 10 == 0).astype(int)
    log_odds = 2 * (rng.normal(size=len(labels)) + 2 * labels - 1)  # the log-likelihood ratio of these two normals
    assert measure_calibration(log_odds / 2, labels) == pytest.approx({"intercept": 0, "slope": 2}, abs=0.1)
    is_treated = log_odds + np.log(0.1 / 0.9) >= np.log(0.2 / 0.8)
    expected = np.mean(is_treated * np.where(labels, 1, -0.2 / 0.8))
    assert compute_net_benefit(log_odds, labels, 0.1, np.array([0.2])) == pytest.approx([expected])
    rates = {"sensitivity": np.mean(is_treated[labels == 1]), "specificity": np.mean(~is_treated[labels == 0])}
    values = compute_predictive_values(rates | {"intervals": dict.fromkeys(rates, (0.1, 0.99))}, 0.1)
    assert [values["npv"], values["ppv"]] == pytest.approx(precision_score(labels, is_treated, average=None))


def test_participant_table_has_welchs_and_fishers_tests_and_standardised_differences():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    ages, is_male = rng.normal(40, 8, 80) + 4 * labels, rng.random(80) < 0.4 + 0.3 * labels
    covariates = {"age": ages.tolist(), "sex": np.where(is_male, "M", "F").tolist()}
    rows = {row[0]: row[-2:] for row in tabulate_participants(labels, TARGETS["binary"], covariates)}
    age_difference = (ages[1::2].mean() - ages[::2].mean()) / np.sqrt(ages.reshape(-1, 2).var(0, ddof=1).mean())
    age_p = stats.ttest_ind(ages[1::2], ages[::2], equal_var=False).pvalue
    assert list(map(float, rows["age, mean (SD)"])) == pytest.approx([abs(age_difference), age_p], abs=0.006)
    shares = is_male.reshape(-1, 2).mean(axis=0)
    sex_difference = np.ptp(shares) / np.sqrt(np.mean(shares * (1 - shares)))
    sex_p = stats.fisher_exact(stats.contingency.crosstab(labels, is_male).count).pvalue
    assert list(map(float, rows["sex F"])) == pytest.approx([sex_difference, sex_p], abs=0.006)
