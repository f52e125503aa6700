"""Simulated patients: slides, expression, immune cells and clinical data."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

from pdl1lib.params.simulation import Simulation
from pdl1lib.simulate.he import ABSORBANCE, SlidePlan

# How each site's haematoxylin and eosin differ from the reference, as RGB factors.
SITES = {
    "A": [(1.0, 1.0, 1.0), (1.0, 1.0, 1.0)],
    "B": [(1.15, 1.08, 0.95), (1.1, 0.85, 0.68)],
    "C": [(0.82, 0.9, 0.98), (0.9, 1.12, 1.22)],
}
EXTERNAL_SITES = {"X": [(1.1, 0.92, 0.85), (1.25, 1.05, 0.85)]}
SECOND_SLIDE_PROBABILITY = 0.06
EXPRESSION_NOISE = 0.43  # in log2 units, beside a slope of 4 on the planted fraction


def sample_high_fractions(rng: Generator, patients: int) -> np.ndarray:
    """Each patient's planted fraction. Stratified sampling gives a small cohort the whole range."""
    rank = (rng.permutation(patients) + rng.uniform(size=patients)) / patients
    return np.interp(rank, [0, 0.15, 0.6, 0.69, 1], [0, 0, 0.1, 0.35, 0.7])


def plan_slides(
    rng: Generator, settings: Simulation, directory: Path, external: bool
) -> tuple[pd.DataFrame, list[SlidePlan]]:
    """The slide table, with paths relative to `directory`, and a `SlidePlan` per row."""
    prefix, count, sites = (
        ("EXT", settings.external_patients, EXTERNAL_SITES) if external else ("SIM", settings.patients, SITES)
    )
    rows, plans = [], []
    for number, fraction in enumerate(sample_high_fractions(rng, count), start=1):
        patient, site = f"{prefix}-{number:04d}", str(rng.choice(list(sites)))
        biopsy, lymphoid = rng.random() < 0.3, rng.uniform(0.02, 0.25)
        for section in range(1, 2 + (rng.random() < SECOND_SLIDE_PROBABILITY)):
            name = f"{patient}-S{section}"
            rows.append((name, patient, f"slides/{name}.svs", site, "FFPE", "biopsy" if biopsy else "surgical"))
            plan = SlidePlan(
                path=directory / "slides" / f"{name}.svs",
                seed=int(rng.integers(2**63)),
                tiles=settings.tiles * rng.uniform(0.8, 1.2) * (0.7 if biopsy else 1.05),
                high_fraction=fraction * rng.uniform(0.92, 1.08),
                lymphoid_fraction=lymphoid,
                mpp=0.25 if rng.random() < settings.share_40x else 0.5,
                absorbance=ABSORBANCE * sites[site],
            )
            plans.append(plan)
    columns = ["slide_id", "patient_id", "path", "site", "preparation", "specimen"]
    return pd.DataFrame(rows, columns=columns), plans


def sample_expression(rng: Generator, high: pd.Series) -> pd.DataFrame:
    """Linear, FPKM-like values from the planted fraction by patient. ACTB is independent of it."""
    genes = {
        "CD274": (0.5, 4, EXPRESSION_NOISE),
        "PDCD1LG2": (0.8, 2.5, 0.7),
        "CD8A": (2, 3, 0.8),
        "ACTB": (10, 0, 0.4),
    }
    values = {gene: 2 ** rng.normal(base + slope * high, noise) for gene, (base, slope, noise) in genes.items()}
    return pd.DataFrame(values, index=high.index).round(4).reset_index()


def sample_immune_fractions(rng: Generator, high: pd.Series, lymphoid: pd.Series) -> pd.DataFrame:
    """Fractions that sum to 1. Infiltrating lymphocytes are cytotoxic; aggregates hold B and helper cells."""
    cells = {
        "B cells naive": (0.04, 0, 0.9),
        "Plasma cells": (0.05, 0, 0.3),
        "T cells CD8": (0.07, 0.45, 0),
        "T cells CD4 memory resting": (0.16, 0, 0.5),
        "T cells regulatory (Tregs)": (0.04, 0.03, 0),
        "NK cells activated": (0.03, 0.08, 0),
        "Macrophages M0": (0.16, 0, 0),
        "Macrophages M1": (0.04, 0.2, 0),
        "Macrophages M2": (0.2, 0, 0),
        "Dendritic cells resting": (0.03, 0, 0),
        "Mast cells resting": (0.05, 0, 0),
        "Neutrophils": (0.02, 0, 0),
    }
    expected = np.column_stack([np.ones(len(high)), high, lymphoid]) @ np.array(list(cells.values())).T
    amounts = rng.gamma(60 * expected)
    fractions = amounts / amounts.sum(axis=1, keepdims=True)
    return pd.DataFrame(fractions, index=high.index, columns=list(cells)).round(5).reset_index()


def sample_clinical_features(rng: Generator, high: pd.Series) -> pd.DataFrame:
    """MSI and mutation load follow the planted fraction. Age, sex and stage do not."""
    count = len(high)
    unstable = rng.random(count) < 0.06 + 0.8 * high.to_numpy()
    columns = {
        "age": rng.normal(64, 10, count).round().astype(int),
        "sex": rng.choice(["female", "male"], count),
        "stage": rng.choice(["I", "II", "III", "IV"], count, p=[0.2, 0.35, 0.3, 0.15]),
        "msi": np.where(unstable, "MSI-H", "MSS"),
        "mutations_per_mb": np.exp(rng.normal(1.1 + 2 * unstable, 0.6)).round(2),
    }
    return pd.DataFrame(columns, index=high.index).reset_index()
