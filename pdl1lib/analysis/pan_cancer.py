"""Summaries over many studies, and their comparison with the published results."""

import numpy as np
import pandas as pd

from pdl1lib.files import get_bundled_directory, read_csv

SHOWN_METRICS = ("auc", "accuracy", "sensitivity", "specificity")
VARIANT = ["preparation", "threshold_rule"]
_PAPER_VARIANT = {"preparation": "frozen", "threshold_rule": "tertile", "method": "milts"}


def read_reference_table(name: str) -> pd.DataFrame:
    return read_csv(get_bundled_directory("data_manifests") / name)


def assign_groups(runs: pd.DataFrame) -> pd.DataFrame:
    """`runs` in the paper's order, with a unique `cohort` in each variant and a `group`.

    `cohort` names a row of the figures. `group` is "established" or "other" for one real run of each of
    the paper's cancer types in each variant, so that no mean counts a cohort twice; else it is "".
    """
    types = read_reference_table("cancer_types.csv").set_index("cancer_type")
    cohort = runs.cohort.where(runs.method == get_most_common_method(runs), runs.cohort + ", " + runs.method)
    cohort = cohort.mask(runs.simulated.astype(bool), cohort + " (simulated)")
    whole_runs_first = runs.assign(cohort=cohort).sort_values("whole_run", ascending=False, kind="stable")
    repeat = whole_runs_first.groupby(["cohort", *VARIANT]).cumcount().sort_index()
    cohort = cohort.mask(repeat > 0, cohort + " #" + (repeat + 1).astype(str))
    group = cohort.map(types.pdl1_established).map({"yes": "established", "no": "other"}).fillna("")
    order = cohort.map({name: index for index, name in enumerate(types.index)})
    runs = runs.assign(cohort=cohort, group=group, order=order).astype(
        dict.fromkeys(["slides", "patients", "tested"], int) | {"whole_run": bool}
    )
    return runs.sort_values(["order", "cohort", *VARIANT], ignore_index=True).drop(columns="order")


def get_most_common_method(runs: pd.DataFrame) -> str:
    """The method of the rows that do not name one."""
    return _find_most_common(runs, "method")


def select_main_variant(runs: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """One run for each cohort and each value of the other variant key: the paper's, else the most common."""
    for key in keys:
        preferred = runs[key] == _find_most_common(runs, key)
        others = [runs[name] for name in ["cohort", *VARIANT] if name not in keys[: keys.index(key) + 1]]
        runs = runs[preferred | ~preferred.groupby(others).transform("any")]
    return runs.drop_duplicates(["cohort", *(name for name in VARIANT if name not in keys)])


def compute_group_means(runs: pd.DataFrame) -> pd.DataFrame:
    """Each group's metrics in each variant, weighted by test patients, with the published AUC if any.

    The AUC's interval takes the cohorts as independent and each one's error as normal.
    """
    rows = []
    keys = ["group", *VARIANT, "method"]
    for key, members in runs[runs.group != ""].groupby(keys):
        weights = members.tested / members.tested.sum()
        means = _compute_weighted_means(members)
        margin = float(np.linalg.norm(weights * (members.high - members.low) / 2))
        interval = {"low": max(means["auc"] - margin, 0), "high": min(means["auc"] + margin, 1)}
        counts = {"cancer_types": len(members), "tested": members.tested.sum()}
        rows.append(dict(zip(keys, key, strict=True)) | counts | means | interval)
    columns = [*keys, "cancer_types", "tested", "auc", "low", "high", *SHOWN_METRICS[1:]]
    published = read_reference_table("published_milts.csv").rename(columns={"cohort": "group", "auc": "published_auc"})
    return pd.DataFrame(rows, columns=columns).merge(published[[*keys, "published_auc"]], on=keys, how="left")


def append_group_means(runs: pd.DataFrame) -> pd.DataFrame:
    """cohort, group and metrics of one run a cohort, with its weighted mean after each group of several."""
    parts = []
    for group, members in runs.groupby("group", sort=False):
        parts.append(members[["cohort", "group", *SHOWN_METRICS]])
        if group and len(members) > 1:
            name = {"cohort": f"Weighted mean of {len(members)} {group}", "group": group}
            parts.append(pd.DataFrame([name | _compute_weighted_means(members)]))
    return pd.concat(parts, ignore_index=True)


def select_published_results(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's rows for the cancer types among `runs`."""
    published = read_reference_table("published_milts.csv")
    return published.loc[published.cohort.isin(runs.cohort), ["cohort", *VARIANT, "method", "auc", "low", "high"]]


def _compute_weighted_means(runs: pd.DataFrame) -> dict[str, float]:
    return {name: float(np.average(runs[name], weights=runs.tested)) for name in SHOWN_METRICS}


def _find_most_common(runs: pd.DataFrame, key: str) -> str:
    counts = runs[key].value_counts()
    return (
        _PAPER_VARIANT[key] if counts.get(_PAPER_VARIANT[key], 0) == counts.max() else str(counts.sort_index().idxmax())
    )
