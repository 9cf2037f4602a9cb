import weakref

import numpy as np
from runtime.models import python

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


def test_a_large_output_of_fixed_size_is_used_again():
    x = np.ones((ROWS, 1024), np.float32)
    model = strop.load(strop.trace(lambda x: x + 1, x))
    (first,) = model.run(x)
    block, address = weakref.ref(first.base.base.obj), first.ctypes.data
    assert model.run(x * 2)[0].ctypes.data != address and (first == 2).all()
    del first
    assert block() is not None
    (again,) = model.run(x * 4)
    assert again.ctypes.data == address and (again == 5).all()


def test_an_output_that_is_held_at_exit_stays_as_it_is():
    script = """
    import atexit

    def last_call():
        model.run(np.full((2100, 1024), 9, "f4"))
        print(held.max())

    atexit.register(last_call)
    model = strop.load(strop.trace(lambda x: -x, (("n", 1024), "f4")))
    (held,) = model.run(np.ones((2100, 1024), "f4"))
    """
    assert python(script) == "-1.0"
