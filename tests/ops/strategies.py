"""Hypothesis strategies for the cases."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.ops.attention_cases import AttentionCase
from tests.ops.harness import FULL
from tests.ops.row_cases import RowCase

_TILE_EDGES = [edge + step for edge in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
_SEEDS = st.integers(0, 2**16)

attention_cases = st.builds(
    AttentionCase,
    batch=st.integers(1, 2),
    rows=st.integers(1, 3),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 2, 3, 7]),
    size=st.sampled_from([64, 80, 96, 128, 256]),
    length=st.sampled_from([*_TILE_EDGES, 0, 1, 400]),
    kinds=st.sampled_from(["mixed", "runs", "padded", "text", "visual"]),
    spans=st.sampled_from(["causal", "whole", "ragged", "apart", "outside"]),
    window=st.sampled_from([0, 0, 2, 65, 1000]),
    softcap=st.sampled_from([0.0, 0.0, 2.0, 50.0]),
    huge=st.sampled_from([False, False, False, True]),
    strided=st.booleans(),
    broadcast=st.booleans(),
    seed=_SEEDS,
).filter(lambda case: case.batch * case.rows * case.kv_heads * case.group >= 4)

row_cases = st.builds(
    RowCase,
    rows=st.integers(1, 9),
    groups=st.integers(1, 3),
    width=st.sampled_from([*_TILE_EDGES, 7, 40, 576, 1025]),
    strided=st.booleans(),
    seed=_SEEDS,
)


def for_all(strategy, check, target, *, compiled, interpreted):
    """Run `check` on so many examples, the same ones every time; on ten times more with CRG_TEST_FULL=1."""
    count = (interpreted if target.interpreted else compiled) * (10 if FULL else 1)
    phases = [Phase.generate] if target.interpreted else [Phase.generate, Phase.shrink]

    @settings(max_examples=count, derandomize=True, database=None, deadline=None, phases=phases)
    @given(strategy)
    def run(example):
        check(example)

    run()
