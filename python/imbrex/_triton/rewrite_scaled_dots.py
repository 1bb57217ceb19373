"""Rewrites `tl.dot_scaled` as an ordinary dot of factors that have been multiplied by their scales.

bfloat16 has all the digits of a scaled factor in every MX format, but not its range: a scale of 2^-127 on the left may
meet one of 2^127 on the right. A scaled factor that is too large or too small is made infinite, and a product that is
not finite is taken again in float64.
"""

from imbrex._triton.builder import Builder
from imbrex._triton.ir import Operation, Value, is_float
from imbrex._triton.rewrite_dots import is_zero, multiply
from imbrex._triton.targets import Target


def _scales_of(builder: Builder, codes: Value, is_right: bool) -> Value:
    """Returns scales as floats, with the axes of their factor. Triton gives each line a row of them on both sides."""
    if is_float(codes.type):
        scales = builder.convert(codes, "f32")
    else:
        scales = builder.define(Value("f32", codes.shape), "imbrex.from_e8m0", codes)
    if not is_right:
        return scales
    *batch, lines, groups = range(len(codes.shape))
    order = *batch, groups, lines
    text = f"order = array<i32: {', '.join(map(str, order))}>"
    return builder.define(Value("f32", tuple(codes.shape[axis] for axis in order)), "tt.trans", scales, text=text)


def _decoded(builder: Builder, dot: Operation, side: str, scales: Value | None, type: str) -> Value:
    """Returns the factor on one side, "lhs" or "rhs", with an element for each of its numbers."""
    is_right, has_pairs = side == "rhs", dot.attribute(side) == "e2m1"
    codes = dot.operands[is_right]
    if scales is None and not has_pairs:
        return codes
    rank = len(codes.shape)
    k_axis, line_axis = (rank - 2, rank - 1) if is_right else (rank - 1, rank - 2)
    paired_axis = line_axis if dot.attribute(f"{side}_k_pack") == "false" else k_axis
    shape = tuple(size * (2 if has_pairs and axis == paired_axis else 1) for axis, size in enumerate(codes.shape))
    operands = [codes, scales] if scales else [codes]
    text = f"k_axis = {k_axis}, paired_axis = {paired_axis}"
    return builder.define(Value(type, shape, "decoded"), "imbrex.decode", *operands, text=text)


def _product(builder: Builder, dot: Operation, scales: list[Value | None], type: str, target: Target) -> Value:
    a, b = (_decoded(builder, dot, side, own, type) for side, own in zip(("lhs", "rhs"), scales, strict=True))
    multiply(builder, a, b, None, product := Value("f32", dot.result.shape, "product"), target)
    return product


def _is_finite(builder: Builder, block: Value) -> Value:
    """Sums the block, and subtracts the sum from itself. An infinity or a NaN anywhere makes that a NaN."""
    total = block
    while total.shape:
        adder, terms = Builder(builder.place), [Value("f32"), Value("f32")]
        body = adder.region(terms, adder.define(Value("f32"), "arith.addf", *terms))
        total = builder.define(Value("f32", total.shape[1:]), "tt.reduce", total, text="axis = 0", regions=[body])
    zero_or_nan = builder.define(Value("f32"), "arith.subf", total, total)
    return builder.define(Value("bool"), "arith.cmpf", zero_or_nan, builder.constant(0, "f32"), text="oeq")


def rewrite_scaled_dot(dot: Operation, target: Target) -> list[Operation]:
    (_, _, addend, *given), builder = dot.operands, Builder(dot.place)
    codes = [given.pop(0) if " scale " in part else None for part in dot.text.split(",")[:2]]
    formats = dot.attribute("lhs"), dot.attribute("rhs")
    needs_floats = "fp16" in formats or ("bf16" in formats and any(each and is_float(each.type) for each in codes))
    scales = [each and _scales_of(builder, each, is_right=bool(side)) for side, each in enumerate(codes)]
    product = _product(builder, dot, scales, "bf16" if target.packs_factors and not needs_floats else "f32", target)
    if any(scales):
        again = Builder(dot.place)
        branches = [
            Builder(dot.place).region([], product),
            again.region([], _product(again, dot, scales, "f64", target)),
        ]
        is_finite = _is_finite(builder, product)
        product = builder.define(Value("f32", product.shape, "product"), "scf.if", is_finite, regions=branches)
    if not is_zero(addend):
        product = builder.define(Value("f32", product.shape), "arith.addf", builder.convert(addend, "f32"), product)
    builder.define(dot.result, "imbrex.convert", product)
    return builder.operations
