"""Seeded ONNX graphs of open sizes, with branches and loops, each called at several sizes beside NumPy.

Every tensor between layers is [rows, columns, 4] and holds small whole numbers, so results must be equal.
`random_graphs.py` runs more of them than the tests do.
"""

import itertools
import random
from contextlib import contextmanager, suppress

import numpy as np
import numpy_onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import strop

DEPTH = 4
END = 2**62
CALLS = 5
ROWS, COLUMNS = (1, 2, 2, 3, 4, 6), (1, 2, 3, 5, 8, 9, 16, 21)


class Builder:
    """Methods from a tensor's name to another's are layers. A size is the name of an int64 vector of one element."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count()
        self.nodes, self.constants, self.layers, self.nesting = [], [], [], 0

    def op(self, name, *inputs, outputs=1, **attrs):
        """Python integers are int64 vectors of one element, and lists longer ones."""
        names = [x if isinstance(x, str) else self.constant([x] if isinstance(x, int) else x) for x in inputs]
        results = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(name, names, results, f"{name}_{results[0]}", **attrs))
        return results if outputs > 1 else results[0]

    def name(self):
        return f"t{next(self.numbers)}"

    def constant(self, numbers):
        self.constants.append(numpy_helper.from_array(np.asarray(numbers), self.name()))
        return self.constants[-1].name

    def weights(self, *shape):
        return np.random.default_rng(self.rng.getrandbits(32)).integers(-2, 3, shape).astype(np.float32)

    def small(self, x):
        return self.op("Mod", x, np.float32(7), fmod=1)

    @contextmanager
    def body(self, inputs=()):
        """Records a subgraph, whose outputs the block adds. `inputs` are (name, type) pairs."""
        graph = helper.make_graph([], self.name(), [helper.make_tensor_value_info(*each, None) for each in inputs], [])
        outer, self.nodes, results = self.nodes, [], []
        self.nesting += 1
        yield graph, results
        graph.output.extend([ValueInfoProto(name=self.op("Identity", x)) for x in results])
        graph.node.extend(self.nodes)
        self.nodes, self.nesting = outer, self.nesting - 1

    # Sizes

    def size(self, x, axis):
        return self.op("Shape", x, start=axis, end=axis + 1)

    def shape(self, *sizes):
        return self.op("Concat", *sizes, axis=0)

    def some_size(self, x):
        """A size that may be 0 or negative."""
        pick, size = self.rng.choice, self.size(self.rng.choice([x, x, "x", "z"]), self.rng.randrange(2))
        for _ in range(self.rng.randrange(3)):
            size = self.op(pick(["Div", "Div", "Mod", "Sub", "Add", "Min"]), size, pick([1, 2, 2, 3, 4]))
        return size

    def condition(self, x):
        if self.rng.random() < 0.25:
            return self.op("Greater", self.op("ReduceSum", x, keepdims=0), np.float32(0))
        size = self.some_size(x)
        if self.rng.random() < 0.6:
            size = self.op("Mod", size, self.rng.choice([2, 3, 4]))
        return self.op(self.rng.choice(["Greater", "Equal"]), size, self.rng.choice([0, 0, 1, 2]))

    def axis(self):
        return self.rng.choice([0, 1, 1])

    # Layers

    def layer(self, x):
        names = PLAIN if self.nesting > 1 or self.rng.random() < (0.85 if self.nesting else 0.65) else CONTROL
        self.layers.append(name := self.rng.choice(names))
        return getattr(self, name)(x)

    def chain(self, x, most):
        for _ in range(self.rng.randint(1, most)):
            x = self.layer(x)
        return x

    def crop(self, x):
        start = self.rng.choice([0, 0, 1, -3, self.some_size(x)])
        return self.op("Slice", x, start, self.rng.choice([END, END, -1, self.some_size(x)]), self.axis(), 1)

    def stride(self, x):
        start, stop, step = self.rng.choice([(0, END, 2), (1, END, 3), (-1, -END, -1), (-1, -END, -2)])
        return self.op("Slice", x, start, stop, self.axis(), step)

    def last(self, x, axis):
        start = self.rng.choice([-1, self.op("Sub", self.size(x, axis), 1)])
        return self.op("Slice", x, start, END, axis)

    def less_the_last(self, x):
        return self.op("Sub", *self.rng.sample([x, self.last(x, self.axis())], 2))

    def downsample(self, x):
        """Pad the columns to a multiple, with zeros or by repeating the last one, and sum each group."""
        step, rows, columns = self.rng.choice([2, 3, 4]), self.size(x, 0), self.size(x, 1)
        groups = self.op("Div", self.op("Add", columns, step - 1), step)
        missing = self.op("Sub", self.op("Mul", groups, step), columns)
        if self.rng.random() < 0.4:
            x = self.op("Pad", x, self.shape(0, missing), "", 1)
        else:
            with self.body() as (padded, results):
                extra = self.op("Expand", self.last(x, 1), self.shape(rows, missing, DEPTH))
                results.append(self.op("Concat", x, extra, axis=1))
            with self.body() as (same, results):
                results.append(x)
            x = self.op("If", self.op("Greater", missing, 0), then_branch=padded, else_branch=same)
        grouped = self.op("Reshape", x, self.shape(rows, groups, step, DEPTH), allowzero=1)
        return self.small(self.op("ReduceSum", grouped, 2, keepdims=0))

    def pair_rows(self, x):
        """[2n, m] as [n, 2m], with a -1 that divides by a quotient."""
        pairs = self.op("Div", self.size(x, 0), 2)
        even = self.op("Slice", x, 0, self.op("Mul", pairs, 2), 0)
        return self.op("Reshape", even, self.shape(pairs, -1, DEPTH))

    def positions(self, x):
        """Rows from the middle of a table, under a -1 that is 1 and broadcasts."""
        columns = self.size(x, 1)
        start = self.op("Sub", 300, self.op("Div", columns, 2))
        rows = self.op("Slice", self.weights(600, DEPTH), start, self.op("Add", start, columns), 0)
        return self.op("Add", x, self.op("Reshape", rows, self.shape(-1, columns, DEPTH)))

    def other_input(self, x):
        """`z` has as many rows as the input `x`, or one that broadcasts."""
        scale = self.op("ReduceSum", self.op("Add", "x", self.op("ReduceSum", "z", 1)), [0, 1])
        return self.small(self.op("Add", x, scale))

    def join(self, x):
        axis = self.axis()
        parts = [self.op("Slice", x, 0, self.some_size(x), axis) for _ in range(self.rng.choice([1, 1, 2]))]
        return self.op("Concat", *self.rng.sample([x, *parts], len(parts) + 1), axis=axis)

    def tile(self, x):
        return self.op("Tile", x, self.shape(1, self.op("Mod", self.op("Abs", self.some_size(x)), 3), 1))

    def transpose(self, x):
        return self.op("Transpose", x, perm=[1, 0, 2])

    def dense(self, x):
        return self.small(self.op("MatMul", x, self.weights(DEPTH, DEPTH)))

    def mix(self, x):
        """Products whose three sizes are open, under a causal mask."""
        scores = self.op("Trilu", self.small(self.op("MatMul", x, self.op("Transpose", x, perm=[0, 2, 1]))), upper=0)
        return self.small(self.op("MatMul", scores, x))

    def convolve(self, x):
        first = self.op("Pad", self.op("Transpose", x, perm=[0, 2, 1]), [0, 0, 2, 0, 0, 1])
        y = self.op("Conv", first, self.weights(DEPTH, DEPTH, 3), strides=[self.rng.choice([1, 2])])
        return self.small(self.op("Transpose", y, perm=[0, 2, 1]))

    def rotate(self, x):
        axis = self.axis()
        size = self.size(x, axis)
        places = self.op("Range", np.int64(0), self.op("Squeeze", size), np.int64(1))
        return self.op("Gather", x, self.op("Sub", places, self.op("Div", size, 2)), axis=axis)

    def accumulate(self, x):
        return self.small(self.op("CumSum", x, np.int64(self.axis())))

    def select(self, x):
        """Keep as many columns as the data decide."""
        kept = self.op("Greater", self.op("ReduceSum", x, [0, 2], keepdims=0), np.float32(-1))
        return self.op("Gather", x, self.op("Squeeze", self.op("NonZero", kept), 0), axis=1)

    def branch(self, x):
        condition, branches = self.condition(x), {}
        for name in ("then_branch", "else_branch"):
            with self.body() as (branches[name], results):
                results.append(self.chain(x, 2) if self.rng.random() < 0.7 else x)
        return self.op("If", condition, **branches)

    def loop(self, x):
        """Up to three trips over any layers, which may resize the carried tensor and may stop early."""
        trips = self.op("Squeeze", self.op("Mod", self.op("Abs", self.some_size(x)), 4))
        turn, running, carried = self.name(), self.name(), self.name()
        inputs = [(turn, TensorProto.INT64), (running, TensorProto.BOOL), (carried, TensorProto.FLOAT)]
        with self.body(inputs) as (body, results):
            y = self.op("Add", self.chain(carried, 2), self.op("Cast", turn, to=TensorProto.FLOAT))
            results += [running if self.rng.random() < 0.7 else self.op("Squeeze", self.condition(y)), y]
        return self.op("Loop", trips, np.True_, x, body=body)

    def scan(self, x):
        """The state may start under the other input's name for the rows, and the body may capture a shape."""
        source = self.rng.choice([x, "x"])
        x = x if source == x else self.op("Add", source, self.op("ReduceSum", self.small(x), [0, 1]))
        first = self.op("ReduceSum", x if source != "x" else self.rng.choice(["x", "z"]), 1, keepdims=0)
        shape = self.rng.choice([None, self.op("Shape", first), self.op("Add", self.op("Shape", first), "zeros")])
        state, row = self.name(), self.name()
        with self.body([(state, TensorProto.FLOAT), (row, TensorProto.FLOAT)]) as (body, results):
            total = self.small(self.op("Sub", row, state))
            results += [self.rng.choice([total, row]), self.op("Reshape", total, shape) if shape else total]
        layout = {"scan_input_axes": [1], "scan_output_axes": [1], "scan_input_directions": [self.rng.randrange(2)]}
        return self.op("Scan", first, x, body=body, num_scan_inputs=1, outputs=2, **layout)[1]


PLAIN = [
    *["crop", "stride", "less_the_last", "downsample", "pair_rows", "positions", "other_input", "join", "tile"],
    *["transpose", "dense", "mix", "convolve", "rotate", "accumulate", "select"],
]
CONTROL = ["branch", "branch", "loop", "loop", "scan"]


def draw(seed):
    """The model, its layers' names, and the inputs of each call."""
    builder = Builder(seed)
    y, rng = builder.chain("x", 7 if seed % 16 == 14 else 3), builder.rng  # long ones cost several times as much
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", "columns", DEPTH]),
        helper.make_tensor_value_info("z", TensorProto.FLOAT, [rng.choice(["rows", "others"]), "more", DEPTH]),
        helper.make_tensor_value_info("zeros", TensorProto.INT64, [2]),
    ]
    graph = helper.make_graph(builder.nodes, "random", inputs, [ValueInfoProto(name=y)], builder.constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    calls = []
    for _ in range(CALLS - 1):
        sizes = [rng.choice(ROWS), rng.choice(COLUMNS), rng.choice(COLUMNS)]
        if rng.random() < 0.1:
            sizes[rng.randrange(3)] = 0
        rows, columns, more = sizes
        x, z = builder.weights(rows, columns, DEPTH), builder.weights(rows if rng.random() < 0.85 else 1, more, DEPTH)
        calls.append({"x": x, "z": z, "zeros": np.zeros(2, np.int64)})
    # The first sizes come again, with other data.
    calls.append(calls[0] | {"x": builder.weights(*calls[0]["x"].shape)})
    return model, builder.layers, calls


def check(seed):
    """A call that is not valid may run or be an `InputError`, but must not disturb the next."""
    proto, layers, calls = draw(seed)
    model = strop.load(proto.SerializeToString(), threads=1)
    for feed in calls:
        try:
            (expected,) = numpy_onnx.run(proto.graph, feed.values())
        except (IndexError, ValueError):
            with suppress(strop.InputError):
                model.run(*feed.values())
            continue
        described = f"seed {seed}, {layers}, with {feed['x'].shape} and {feed['z'].shape}"
        try:
            (got,) = model.run(*feed.values())
        except strop.InputError as error:
            raise AssertionError(f"{described}: {error}") from error
        np.testing.assert_array_equal(got, expected, described, strict=True)
