"""Makes the new operations of a rewrite."""

from collections.abc import Sequence

from imbrex._triton.ir import Block, Operation, Place, Region, Shape, Value


class Builder:
    def __init__(self, place: Place | None) -> None:
        self.place = place
        self.operations: list[Operation] = []

    def define(
        self, result: Value, name: str, *operands: Value, text: str = "", regions: Sequence[Region] = ()
    ) -> Value:
        self.operations.append(Operation(name, list(operands), [result], self.place, text, list(regions)))
        return result

    def region(self, arguments: list[Value], result: Value) -> Region:
        """Returns the operations so far as the body of a branch or of a reduction."""
        return [Block(arguments, [*self.operations, Operation("scf.yield", [result], [], self.place)])]

    def constant(self, number: int, type: str, shape: Shape = ()) -> Value:
        return self.define(Value(type, shape), "arith.constant", text=str(number))

    def convert(self, value: Value, type: str) -> Value:
        return value if value.type == type else self.define(Value(type, value.shape), "imbrex.convert", value)
