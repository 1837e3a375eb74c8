"""Random collectives, each checked against what single-process torch computes.

Every rank draws the same numbers, so each knows all ranks' inputs without communication.
"""

import functools
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, *FLOAT8]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *UNSIGNED, *COMPLEX, torch.bool]

DENSE = ["dense", "dense", "offset"]
LAYOUTS = [*DENSE, "gaps", "reversed"]

COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}

# PyTorch 2.13 renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


# Set it where one rank's PyTorch saturates float8_e4m3fn, and another's does not.
float8_overflows_to_nan = False


def operations_for(dtype):
    if dtype in COMPLEX:
        return ["SUM", "AVG"]
    if dtype in FLOATS:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    return [name for name in COMBINE if (dtype, name) != (torch.bool, "AVG")]


def reduced(tensors, operation):
    """Combine in rank order, in the type that torch.sum accumulates in, and round once."""
    dtype = tensors[0].dtype
    if dtype in COMPLEX:
        return torch.view_as_complex(reduced([*map(torch.view_as_real, tensors)], operation))
    wide = dtype
    if dtype not in (torch.float64, torch.bool):
        wide = torch.float32 if dtype in FLOATS else torch.int64
    result = functools.reduce(COMBINE[operation], [tensor.to(wide) for tensor in tensors])
    if operation == "AVG":
        result = result.div(len(tensors), rounding_mode=None if dtype in FLOATS else "trunc")
    if dtype == torch.float8_e4m3fn and float8_overflows_to_nan:
        result = result.masked_fill(result.abs() > 464, torch.nan)
    return result.to(dtype)


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """Equal values, where any NaN equals any other."""
    actual = actual.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not torch.equal(raw(actual), raw(expected)):
        wide = torch.float32 if actual.dtype in FLOAT8 else actual.dtype
        torch.testing.assert_close(
            actual.to(wide), expected.to(wide), rtol=0, atol=0, equal_nan=True
        )


class Case:
    """One seeded draw of type, shape, root, operation and layouts."""

    def __init__(self, seed, group, device, most_elements, layouts=LAYOUTS):
        self.group, self.device, self.layouts = group, device, layouts
        self.rank, self.size = group.rank(), group.size()
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed} on {self.rank}")
        self.generator = torch.Generator().manual_seed(self.shared.getrandbits(32))
        self.dtype = self.shared.choice(DTYPES)
        self.operation = self.shared.choice(operations_for(self.dtype))
        self.op = getattr(ReduceOp, self.operation)
        self.root = self.shared.randrange(self.size)
        self.global_root = dist.get_global_rank(group, self.root)
        self.most_elements = most_elements
        self.shape = self.draw_shape()

    def __str__(self):
        return f"{self.dtype} {self.shape} {self.operation}, root {self.root} of {self.size}"

    def draw_shape(self):
        length = int(self.most_elements ** self.shared.random())
        small = self.shared.randint(1, 4)
        shapes = [(), (0,), (small, 0), (length // small + 1, small), (2, small, length // 8 + 1)]
        return self.shared.choice([*shapes, *3 * [(length,)]])

    def values(self, shape):
        if self.dtype == torch.bool:
            return torch.rand(shape, generator=self.generator) < 0.5
        if self.dtype in INTEGERS + UNSIGNED:
            # The model adds in int64, so an average's terms have to leave it some room.
            limits = torch.iinfo(self.dtype)
            low, high = max(limits.min, -(2**59)), min(limits.max, 2**59)
            return torch.randint(low, high + 1, shape, generator=self.generator).to(self.dtype)
        if self.dtype in COMPLEX:
            return torch.randn(shape, dtype=self.dtype, generator=self.generator)
        numbers = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        dice = torch.randint(100, shape, generator=self.generator)
        for face, special in enumerate((torch.nan, torch.inf, -torch.inf)):
            numbers[dice == face] = special
        if self.dtype == torch.float8_e4m3fn:  # Versions of PyTorch convert infinity differently.
            numbers.clamp_(-448, 448)
        return numbers.to(self.dtype)

    def for_each_rank(self, shape):
        return [self.values(shape) for _ in range(self.size)]

    def uneven(self):
        """Return a tensor for each rank; in half of all cases their shapes differ."""
        differ = self.shared.random() < 0.5
        return [self.values(self.draw_shape() if differ else self.shape) for _ in range(self.size)]

    def place(self, values):
        """Return the values on the device, in a layout that only this rank knows."""
        layout = self.own.choice(self.layouts)
        strides, step = [0] * values.dim(), 2 if layout == "gaps" else 1
        for dim in range(values.dim()) if layout == "reversed" else reversed(range(values.dim())):
            strides[dim], step = step, step * max(values.size(dim), 1)
        geometry = (values.shape, strides, 3 if layout == "offset" else 0)
        memory = torch.zeros((step + 3) * values.itemsize, dtype=torch.uint8).view(values.dtype)
        memory.as_strided(*geometry).copy_(values)
        return memory.to(self.device).as_strided(*geometry)

    def room_for(self, values):
        return self.place(torch.zeros(values.shape).to(values.dtype))

    def call(self, collective, *arguments, **options):
        """Block, wait for the handle or wait for the future, as only this rank chooses."""
        style = self.own.choice(["blocking", "handle", "future"])
        work = collective(*arguments, **options, group=self.group, async_op=style != "blocking")
        if style != "blocking":
            (work if style == "handle" else work.get_future()).wait()


def all_reduce(case):
    inputs = case.for_each_rank(case.shape)
    tensor = case.place(inputs[case.rank])
    case.call(dist.all_reduce, tensor, op=case.op)
    assert_same(tensor, reduced(inputs, case.operation))
    bits = [None] * case.size
    dist.all_gather_object(bits, raw(tensor.cpu()).numpy().tobytes(), group=case.group)
    assert len(set(bits)) == 1


def reduce(case):
    inputs = case.for_each_rank(case.shape)
    tensor = case.place(inputs[case.rank])
    case.call(dist.reduce, tensor, case.global_root, op=case.op)
    is_root = case.rank == case.root
    assert_same(tensor, reduced(inputs, case.operation) if is_root else inputs[case.rank])


def broadcast(case):
    inputs = case.for_each_rank(case.shape)
    tensor = case.place(inputs[case.rank])
    case.call(dist.broadcast, tensor, case.global_root)
    assert_same(tensor, inputs[case.root])


def assert_all_same(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def all_gather(case):
    inputs = case.uneven()
    outputs = [*map(case.room_for, inputs)]
    case.call(dist.all_gather, outputs, case.place(inputs[case.rank]))
    assert_all_same(outputs, inputs)


def all_gather_flat(case):
    inputs = case.values((case.size, *case.shape))
    output = case.room_for(inputs)
    own = inputs[case.rank : case.rank + 1]
    case.call(all_gather_single, output, case.place(own))
    assert_same(output, inputs)


def gather(case):
    inputs = case.uneven()
    outputs = [*map(case.room_for, inputs)] if case.rank == case.root else None
    case.call(dist.gather, case.place(inputs[case.rank]), outputs, case.global_root)
    if outputs:
        assert_all_same(outputs, inputs)


def scatter(case):
    parts = case.uneven()
    output = case.room_for(parts[case.rank])
    inputs = [*map(case.place, parts)] if case.rank == case.root else None
    case.call(dist.scatter, output, inputs, case.global_root)
    assert_same(output, parts[case.rank])


def reduce_scatter(case):
    shares = [case.for_each_rank(model.shape) for model in case.uneven()]
    inputs = [case.place(share[case.rank]) for share in shares]
    output = case.room_for(shares[case.rank][0])
    case.call(dist.reduce_scatter, output, inputs, op=case.op)
    assert_same(output, reduced(shares[case.rank], case.operation))
    assert_all_same(inputs, [share[case.rank] for share in shares])


def reduce_scatter_flat(case):
    inputs = case.for_each_rank((case.size, *case.shape))
    output = case.room_for(inputs[0][case.rank])
    case.call(reduce_scatter_single, output, case.place(inputs[case.rank]), op=case.op)
    assert_same(output, reduced(inputs, case.operation)[case.rank])


def all_to_all(case):
    sent_by = [case.uneven() for _ in range(case.size)]
    expected = [parts[case.rank] for parts in sent_by]
    outputs = [*map(case.room_for, expected)]
    case.call(dist.all_to_all, outputs, [*map(case.place, sent_by[case.rank])])
    assert_all_same(outputs, expected)


def all_to_all_flat(case):
    equal = case.shared.random() < 0.5
    ranks = range(case.size)
    rows = [[1 if equal else case.shared.randrange(3) for _ in ranks] for _ in ranks]
    inputs = [case.values((sum(counts), *case.shape)) for counts in rows]
    expected = torch.cat([inputs[rank].split(rows[rank])[case.rank] for rank in ranks])
    output = case.room_for(expected)
    splits = [] if equal else [[counts[case.rank] for counts in rows], rows[case.rank]]
    case.call(dist.all_to_all_single, output, case.place(inputs[case.rank]), *splits)
    assert_same(output, expected)


def send_and_receive(case):
    """Pass a tensor around a ring. With a step of 0, each rank sends to itself."""
    inputs = case.uneven()
    step, tag = case.shared.randrange(case.size), case.shared.getrandbits(31)
    source, destination = (case.rank - step) % case.size, (case.rank + step) % case.size
    output = case.room_for(inputs[source])
    calls = [
        lambda: case.group.send([case.place(inputs[case.rank])], destination, tag),
        lambda: case.group.recv([output], source, tag),
    ]
    case.own.shuffle(calls)
    for work in [call() for call in calls]:
        work.wait()
    assert_same(output, inputs[source])


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_flat]
MOVING = [broadcast, all_gather, all_gather_flat, gather, scatter, all_to_all, all_to_all_flat]
MOVING.append(send_and_receive)
EVERY = REDUCING + MOVING


def check(collective, group, count, most_elements, device="cpu", layouts=LAYOUTS):
    for index in range(count):
        seed = f"{collective.__name__} {group.size()} {index}"
        case = Case(seed, group, device, most_elements, layouts)
        try:
            collective(case)
        except Exception as error:
            raise AssertionError(f"case {seed!r}: {case}") from error


def check_every(seed, group, most_elements, length, dtype, operation="SUM"):
    """Check every collective at a length that random shapes seldom reach."""
    case = Case(seed, group, "cpu", most_elements)
    case.shape, case.dtype = (length,), dtype
    case.operation, case.op = operation, getattr(dist.ReduceOp, operation)
    for collective in EVERY:
        collective(case)
