"""The Triton language, feature by feature. slow/test_triton_generated.py mixes them at random."""

import math
import re

import imbrex
import pytest
import torch
import triton
import triton.language as tl
from marks import slow
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("triton_on_imbrex")
close = torch.testing.assert_close


@triton.jit
def mapped(inputs, outputs, n, FUNCTION: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    results = FUNCTION(*[tl.load(x + at, at < n) for x in inputs])
    for number in tl.static_range(len(outputs)):
        tl.store(outputs[number] + at, results[number], at < n)


def assert_maps(function, inputs, expected, **tolerances):
    outputs = tuple(torch.empty_like(y) for y in expected)
    mapped[(triton.cdiv(len(inputs[0]), 256),)](tuple(inputs), outputs, len(inputs[0]), function)
    for number, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if found.element_size() == 1 and found.is_floating_point():
            found, wanted = found.float(), wanted.float()
        options = {"rtol": 0, "atol": 0, "equal_nan": True} | tolerances
        close(found, wanted, msg=lambda text, number=number: f"result {number}: {text}", **options)


@triton.jit
def integer_operations(a, b):
    return a + b, a * b, a // b, a % b, -a, tl.abs(a), tl.maximum(a, b), a >> (b & 7), a << (b & 7), a < b


@pytest.mark.parametrize("dtype", [slow(torch.int8), slow(torch.uint8), torch.int32, slow(torch.int64)])
def test_integers_wrap_and_divide_toward_zero(dtype):
    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max, (2, 300), dtype=dtype)  # and the masked lanes divide by zero
    b = (b >> torch.randint(limits.bits - 1, (300,)).to(dtype)) | 1
    quotient = a.div(b, rounding_mode="trunc")
    expected = a + b, a * b, quotient, a.fmod(b), -a, a.abs(), a.maximum(b), a >> (b & 7), a << (b & 7), a < b
    assert_maps(integer_operations, (a, b), expected)


@triton.jit
def float_operations(a, b):
    return -a, a * b + a, tl.maximum(a, b), tl.minimum(a, b, tl.PropagateNan.ALL), a != b, a <= b, ~(a > b)


@pytest.mark.parametrize("dtype", [slow(torch.float16), torch.bfloat16, slow(torch.float32), slow(torch.float64)])
def test_floats_round_after_each_operation(dtype):
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.0])
    a, b = torch.cat([torch.cartesian_prod(special, special), torch.randn(200, 2)]).T.contiguous().to(dtype)
    assert_maps(float_operations, (a, b), (-a, a * b + a, a.fmax(b), a.minimum(b), a != b, a <= b, ~(a > b)))


@triton.jit
def narrowed(x):
    eights = x.to(tl.float8e4nv), x.to(tl.float8e5), x.to(tl.float8e4b8), x.to(tl.float8e5b16)
    return eights + (x.to(tl.float16), x.to(tl.bfloat16), x.to(tl.bfloat16, fp_downcast_rounding="rtz"), x.to(tl.int8))  # noqa: RUF005


EIGHTS = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


def test_narrowing_rounds_to_even_and_saturates():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    x = torch.cat([halves, torch.randn(999)]).nan_to_num(math.nan)
    expected = [x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype) for dtype in EIGHTS]
    expected += [x.half(), x.bfloat16(), (x.view(torch.int32) >> 16).short().view(torch.bfloat16)]
    assert_maps(narrowed, [x], [*expected, x.nan_to_num().clamp(-128, 127).to(torch.int8)])


@triton.jit
def widened(a, b, c, d):
    return a.to(tl.float32), b.to(tl.float32), c.to(tl.float32), d.to(tl.float32)


def test_every_8_bit_float_widens():
    codes = [torch.arange(256, dtype=torch.uint8).view(dtype) for dtype in EIGHTS]
    assert_maps(widened, codes, [x.float() for x in codes])


@triton.jit
def mathematics(x):
    own = tl.exp(x), tl.exp2(x), tl.log(x), tl.log2(x), tl.sin(x * 1024), tl.cos(x), tl.erf(x), tl.rsqrt(x), tl.ceil(x)
    usual = libdevice.tanh(x), libdevice.log1p(x), libdevice.expm1(x), libdevice.pow(x, x), libdevice.atan2(x, x + 1)
    return own + usual + (libdevice.erfinv(x), libdevice.erfcx(x), libdevice.cyl_bessel_i1(x), libdevice.normcdfinv(x))


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.float64)])
def test_mathematics(dtype):
    x = torch.cat([torch.randn(500) * 3, torch.rand(500) ** 4, torch.tensor([0.0, 1.0, 8.0, math.nan])]).double()
    expected = [x.exp(), x.exp2(), x.log(), x.log2(), (x * 1024).sin(), x.cos(), x.erf(), x.rsqrt(), x.ceil()]
    expected += [x.tanh(), x.log1p(), x.expm1(), x.pow(x), x.atan2(x + 1)]
    expected += [x.erfinv(), torch.special.erfcx(x), torch.special.i1(x), torch.special.ndtri(x)]
    rtol = 1e-6 if dtype == torch.float32 else 1e-12
    assert_maps(mathematics, [x.to(dtype)], [y.to(dtype) for y in expected], rtol=rtol, atol=0)


@triton.jit
def bit_functions(i, x):
    whole = libdevice.float2int_rd(x), libdevice.isnan(x), libdevice.popc(i), libdevice.clz(i), libdevice.brev(i)
    return whole + (libdevice.add_ru(x, 1e-20), libdevice.fast_dividef(x, 2.0))  # noqa: RUF005


def test_libdevices_bits_and_rounding_modes():
    i, x = torch.tensor([0, 1, -1, 12], dtype=torch.int32), torch.tensor([1.5, -1.5, 3.0, 0.25])
    counts = [[1, -2, 3, 0], [0] * 4, [0, 1, 32, 2], [32, 31, 0, 28], [0, -(2**31), -1, 3 << 28]]
    expected = *torch.tensor(counts, dtype=torch.int32), x.nextafter(x + 1), x / 2
    assert_maps(bit_functions, (i, x), expected)


def philox(seed, counter):
    words, keys = [counter, 0, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        (high_a, low_a), (high_b, low_b) = divmod(0xD2511F53 * words[0], 2**32), divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high_b ^ words[1] ^ keys[0], low_b, high_a ^ words[3] ^ keys[1], low_a]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words[0]


@triton.jit
def drawn(i):
    return (tl.randint(12345678901, i).to(tl.uint32),)


def test_random_numbers_are_philoxs():
    expected = torch.tensor([philox(12345678901, i) for i in range(300)])
    assert_maps(drawn, [torch.arange(300, dtype=torch.int32)], [expected])


@triton.jit
def fill_unless_large(out, x):
    if tl.max(x) > 20:
        return x
    tl.store(out, tl.load(out) + 1)
    return x * 2


@triton.jit
def returns_early(calls, out, n):
    if tl.program_id(0) >= n:
        return
    x = tl.arange(0, 4) + tl.program_id(0)
    for _ in range(5):
        x = fill_unless_large(calls + tl.program_id(0), x)
    tl.store(out + 4 * tl.program_id(0) + tl.arange(0, 4), x)


def test_early_returns_from_a_kernel_and_from_a_call_in_a_loop():
    calls, out = torch.zeros(4, dtype=torch.int32), torch.zeros(4, 4, dtype=torch.int32)
    returns_early[(4,)](calls, out, 3)
    assert calls.tolist() == [3, 3, 3, 0]
    assert out.tolist() == [[0, 8, 16, 24], [8, 16, 24, 32], [16, 24, 32, 40], [0] * 4]


@triton.jit
def shifts_in_place(x, before, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    old = tl.load(x + at)
    tl.store(x + at + 1, old * 2)
    tl.store(before + at, old)


def test_a_load_is_whole_before_a_store_overwrites_it_even_in_a_block_larger_than_a_stack():
    x, before = torch.randn(2**20 + 1, dtype=torch.float64), torch.empty(2**20, dtype=torch.float64)
    old = x.clone()
    shifts_in_place[(1,)](x, before, 2**20)
    assert torch.equal(before, old[:-1])
    assert torch.equal(x[1:], old[:-1] * 2)


@triton.jit
def windowed(out, query, window):
    keys = tl.arange(0, 16).to(tl.int64)
    tl.store(out + keys, 1, query - (keys + 8) < window)


@pytest.mark.parametrize(("window", "count"), [(2**63 - 1, 16), (-(2**63), 0), (-10, 11)])
def test_a_mask_with_an_extreme_bound(window, count):
    windowed[(1,)](out := torch.zeros(16), 2, window)
    assert out.sum() == count


@triton.jit
def waits_for_the_first(flags, work):
    at = tl.arange(0, 4)
    if tl.program_id(0) == 0:
        for _ in range(200):
            tl.store(work + tl.arange(0, 1 << 16), tl.load(work + tl.arange(0, 1 << 16)) + 1)
        tl.atomic_xchg(flags + at, 1)
    while tl.min(tl.load(flags + at, volatile=True)) == 0:
        pass


def test_waiting_on_a_volatile_block():
    waits_for_the_first[(2,)](torch.zeros(4, dtype=torch.int32), work := torch.zeros(1 << 16))
    assert work.unique().tolist() == [200]


@triton.jit
def adds_under_a_lock(lock, guarded, atomic, FAILS: tl.constexpr):
    at = tl.arange(0, 4096)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.device_assert(tl.program_id(0) != FAILS, 'the "lock" is held')
    tl.store(guarded + at, tl.load(guarded + at) + 1)
    tl.atomic_xchg(lock, 0)
    tl.atomic_add(atomic + at % 2, 0.5)


def test_locks_and_atomics_between_threads():
    lock, guarded, atomic = torch.zeros(1, dtype=torch.int32), torch.zeros(4096), torch.zeros(2)
    adds_under_a_lock[(20, 10)](lock, guarded, atomic, -1)
    assert guarded.unique().tolist() == [200]
    assert atomic.tolist() == [200 * 1024] * 2


def test_a_failed_assertion_names_its_line_and_frees_those_who_wait():
    tensors = torch.zeros(1, dtype=torch.int32), torch.zeros(4096), torch.zeros(2)
    with pytest.raises(
        RuntimeError, match=r'test_triton.py:\d+: assertion failed: the "lock" is held, in program \(7,'
    ):
        adds_under_a_lock[(200,)](*tensors, 7, debug=True)


@triton.jit
def prints(x):
    tl.device_print("100%s \\", tl.load(x + tl.arange(0, 2)))  # a backslash ends this comment \
    tl.device_print("id", tl.program_id(0), hex=True)


def test_printing(capfd):
    prints[(1,)](torch.tensor([1.5, -2], dtype=torch.bfloat16))
    values = "idx (0) 100%s \\: 1.500000", "idx (1) 100%s \\: -2.000000", "idx () id: 0x00000000"
    assert capfd.readouterr().out.splitlines() == [f"pid (0, 0, 0) {value}" for value in values]


@triton.jit
def copies_a_tile(source, out, rows, columns):
    to = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [8, 16])
    to.store([0, 0], source.load([4, 8]) + 1)


def test_descriptors_pad_and_clip():
    x, out = torch.randn(10, 20), torch.zeros(7, 16)
    copies_a_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), out, 7, 16)
    close(out, torch.nn.functional.pad(x[4:, 8:], (0, 4, 0, 1)) + 1)


@triton.jit
def adds_to_a_window(x, rows, columns):
    window = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 8), (8, 16), (1, 0))
    for _ in range(2):
        tl.store(window, tl.load(window, boundary_check=(0, 1), padding_option="zero") + 1, boundary_check=(0, 1))
        window = tl.advance(window, (8, 0))


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="Triton 3.9 has no block pointers")
def test_block_pointers():
    adds_to_a_window[(1,)](x := torch.zeros(10, 20), 10, 20)
    assert torch.equal(x, torch.nn.functional.pad(torch.ones(10, 12), (8, 0)))


@triton.jit
def softmax(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights))


def test_a_softmax_has_no_loop_but_its_reductions_and_its_store():
    x, y = torch.randn(2, 300, 1024)
    source = softmax[(len(x),)](x, y, 1024).asm["cpp"]
    assert (source.count("for ("), source.count("tl::exp("), source.count("tl::reduce<")) == (0, 1, 2)
    close(y, x.softmax(-1))


@triton.jit
def uses_ptx(x):
    tl.store(x, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


def test_what_cannot_run_is_named_with_its_line():
    place = re.escape(f"{__file__}:{uses_ptx.fn.__code__.co_firstlineno + 2}")
    with pytest.raises(imbrex.CompileError, match=place + r": imbrex cannot run inline assembly.*\n +tl.store\(x"):
        uses_ptx[(1,)](torch.zeros(1, dtype=torch.int32))
