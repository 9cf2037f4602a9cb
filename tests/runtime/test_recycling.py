import numpy as np

import strop

ROWS = 2100


def test_a_large_output_is_used_again_only_when_no_view_of_it_is_left():
    model = strop.load(strop.trace(lambda x: x + 1, (("n", 1024), np.float32)))

    def run(step):
        (result,) = model.run(np.full((ROWS + step, 1024), step, np.float32))
        assert result.shape == (ROWS + step, 1024) and result.flags.writeable and (result == step + 1).all()
        return result

    first = run(0)
    address, row = first.ctypes.data, first[5].view(np.uint8)[4:].view(np.float32)
    del first
    assert all(run(step).ctypes.data != address for step in (1, 2, 3)) and (row == 1).all()
    del row
    assert run(4).ctypes.data == address
    assert run(1000).ctypes.data != address
