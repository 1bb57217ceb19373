"""The mistakes that Triton's users make, and some more."""

import imbrex
import pytest
import torch

pytestmark = pytest.mark.skipif(imbrex.target() != "checked", reason="elsewhere these would corrupt memory")

COPY = imbrex.jit("""
struct Copy : Grid<In<float>, Out<float>, Tile<4, 8>> {
  int mistake;

  Tiles tiles(auto x, auto y) const { return {ceil_div(x.columns(), 8), ceil_div(x.rows(), 4)}; }

  void operator()(Tiles at, auto x, auto y, auto tile) const {
    const Index row = at.y * 4, column = at.x * 8;
    if (mistake == 1) {
      load(tile, x.at(row, column));
    } else if (mistake == 2) {
      load(tile, x.strided(row * x.stride(0), x.stride(0) * 2, 1).masked(x.rows() - row, x.columns() - column));
    } else if (mistake != 4 || at.x == 0) {
      load(tile, x.at(row, column).masked());
    }
    if (mistake == 5) load(tile, y.at(row, column).masked());
    store(y.at(row, mistake == 3 ? at.x * 7 : column).masked(), tile);
  }
};""")

ROWS = imbrex.jit("""
struct Careless : Rows<In<float>, PerRow<Index>, Table<float>, Scratch, Out<float>> {
  int mistake;

  void operator()(auto x, Index index, auto table, auto spare, auto y) const {
    if (mistake == 1) store(y = x - x[index]);
    if (mistake == 2) store(y = table[index]);
    if (mistake == 3) store(y = x - row_sum(spare));
    if (mistake == 4) store(y = gather(x, columns_of(x) + 1U));
    if (mistake == 5) store(x = 0.F);
  }
};""")


def test_without_a_mistake():
    x = torch.randn(6, 10)
    assert torch.equal(COPY(x, out=x.shape, mistake=0), x)


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        (1, "tile (1, 0, 0) reads [0, 10] of operand 0, which is 6 by 10. Is a mask missing?"),
        (2, "tile (0, 0, 0) reads element 60 of operand 0, which has only 60"),
        (3, "tile (1, 0, 0) writes element 7 of operand 1, which tile (0, 0, 0) also writes"),
        (4, "tile (1, 0, 0) reads element 0 of operand 2 (scratch), which it has not written"),
        (5, "tile (0, 0, 0) reads element 0 of operand 1, which it has not written"),
    ],
    ids=["missing mask", "wrong stride", "overlapping stores", "unwritten scratch", "unwritten output"],
)
def test_a_mistake_in_a_program(mistake, report):
    with pytest.raises(RuntimeError) as error:
        COPY(torch.randn(6, 10), out=(6, 10), mistake=mistake)
    assert str(error.value) == f"in the kernel Copy, {report}"


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        (1, "row 1 touches column 5 of operand 0, whose rows have 5"),
        (2, "row 1 reads element 25 of operand 2, which has only 15"),
        (3, "row 0 reads element 0 of operand 3 (scratch), which it has not written"),
        (4, "row 0 touches column 5 of operand 0, whose rows have 5"),
        (5, "row 0 writes operand 0, which is an input"),
    ],
)
def test_a_mistake_in_rows(mistake, report):
    with pytest.raises(RuntimeError) as error:
        ROWS(torch.randn(2, 5), torch.tensor([2, 5]), torch.randn(3, 5), mistake=mistake)
    assert str(error.value) == f"in the kernel Careless, {report}"
