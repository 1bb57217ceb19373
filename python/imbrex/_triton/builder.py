"""Makes the new operations of a rewrite."""

from imbrex._triton.ir import Operation, Place, Shape, Value


class Builder:
    def __init__(self, place: Place | None) -> None:
        self.place = place
        self.operations: list[Operation] = []

    def define(self, result: Value, name: str, *operands: Value, text: str = "") -> Value:
        self.operations.append(Operation(name, list(operands), [result], self.place, text))
        return result

    def constant(self, number: int, type: str, shape: Shape = ()) -> Value:
        return self.define(Value(type, shape), "arith.constant", text=str(number))

    def convert(self, value: Value, type: str) -> Value:
        return value if value.type == type else self.define(Value(type, value.shape), "imbrex.convert", value)
