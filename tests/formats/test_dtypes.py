"""Float casts, against NumPy and ml_dtypes."""

import numpy as np
import pytest
from support import BFLOAT16

from gptqkit.formats import dtypes


@pytest.mark.filterwarnings("ignore:.*encountered in cast")
@pytest.mark.parametrize("step", [1, 17], ids=["compiled", "plain"])
@pytest.mark.parametrize(("ours", "theirs"), [(dtypes.FLOAT16, np.float16), (dtypes.BFLOAT16, BFLOAT16)])
def test_rounding_agrees_with_numpy_and_ml_dtypes(ours, theirs, step):
    # Every leading pattern, with endings at and beside each kind of tie.
    endings = np.array([0, 1, 0xFFF], np.uint32)
    values = ((np.arange(1 << 20, dtype=np.uint32) << 12)[:, None] | endings).ravel()[::step].view(np.float32)
    found = dtypes.widened(dtypes.rounded(values, ours))
    np.testing.assert_array_equal(found, values.astype(theirs).astype(np.float32))
    assert (np.signbit(found) == np.signbit(values))[~np.isnan(values)].all()
