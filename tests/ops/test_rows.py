"""Linear layers, RMS norm, RoPE and the elementwise kernels of every backend against the reference."""

from dataclasses import replace

import pytest
from hypothesis import strategies as st

from tests.ops.harness import DTYPES
from tests.ops.row_cases import ROW_CHECKS, RowCase
from tests.ops.strategies import for_all, row_cases

pytestmark = pytest.mark.parametrize(
    "check", ROW_CHECKS, ids=lambda check: check.__name__.removeprefix("check_")
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strided_rows(target, check, dtype):
    check(target, dtype, RowCase(rows=2, width=530, strided=True))


def test_any_case(target, check):
    examples = st.tuples(st.sampled_from(DTYPES), row_cases)
    for_all(examples, lambda x: check(target, *x), target, compiled=25, interpreted=4)


def test_fp32_activations_with_16_bit_weights(cpu, check):
    examples = st.tuples(
        st.sampled_from(DTYPES[1:]), row_cases.map(lambda x: replace(x, fp32_activations=True))
    )
    for_all(examples, lambda x: check(cpu, *x), cpu, compiled=10, interpreted=0)
