import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from earmark.io.disk_array import write_disk_array

ENDS = st.none() | st.integers(-12, 12)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.builds(slice, ENDS, ENDS), st.builds(slice, ENDS, ENDS))
def test_slices_are_numpys(sizes, outer, inner):
    chunks = [np.random.default_rng(size).random((3, size)).T.astype(np.complex64) for size in sizes]
    disk_array = write_disk_array(chunks)
    write_disk_array([np.ones(5)])
    np.testing.assert_array_equal(
        disk_array.slice_rows(outer)[inner], np.concatenate(chunks)[outer][inner], strict=True
    )


def test_pieces_may_be_made_from_disk_arrays():
    first = write_disk_array([np.arange(6)])
    second = write_disk_array(write_disk_array([first[k : k + 2]])[:] * 10 for k in (4, 0))
    assert second[:].tolist() == [40, 50, 0, 10] and first[:].tolist() == [0, 1, 2, 3, 4, 5]
