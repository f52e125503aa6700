"""Slides and cohorts with known ground truth, for the demo, the tests and the benchmarks."""

from pdl1lib.simulate.he import planted_share
from pdl1lib.simulate.pairs import SimulatedPair, simulate_pair
from pdl1lib.simulate.pyramid import write_pyramid
from pdl1lib.simulate.study import simulate_study

__all__ = ["SimulatedPair", "planted_share", "simulate_pair", "simulate_study", "write_pyramid"]
