"""A quantised weight acts as the ordinary parameter with its rounded values does."""

import copy
import io
import pickle
import pickletools

import imbrex
import models
import peft
import pytest
import torch
import torch.nn.functional as F
from imbrex._ops.quantized_format import exact_blocks, stock_dequantize, to_blocks
from imbrex._quantize.weight import QuantizedWeight
from torch import distributed, nn, randn
from torch.nn.utils import parametrizations, prune, vector_to_parameters
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.filterwarnings("ignore:imbrex. a quantised layer that is written to")

KINDS = {"Linear": lambda: nn.Linear(40, 6), "Conv1D": lambda: Conv1D(6, 40)}


def pair(kind="Linear"):
    """Returns a quantised layer, and an ordinary one with the same values."""
    ours = imbrex.quantize(copy.deepcopy(stock := KINDS[kind]()))
    stock.weight.requires_grad_(False).copy_(ours.weight)
    return ours, stock


def is_quantised(layer):
    return "weight_blocks" in layer.state_dict()


def assert_same(ours, stock):
    x = randn(3, 40, dtype=stock.weight.dtype)
    torch.testing.assert_close(ours(x), stock(x))
    torch.testing.assert_close(ours.weight.clone(), stock.weight.clone())


def edit_and_assign(layer):
    values = layer.weight.data
    values[values < 0] = 0
    layer.weight.data = values


def add_with_history(layer):
    with torch.enable_grad():
        layer.weight.data += torch.ones(layer.weight.shape, requires_grad=True)


def swap_and_restore(layer):
    kept = layer.weight.data
    layer.weight.data = torch.zeros_like(kept)
    layer.weight.data = kept


def write_to_what_was_assigned(layer):
    layer.weight.data = values = layer.weight.clone()
    values.mul_(2)


def write_through_old_references(layer):
    weight, row, column = layer.weight, layer.weight[1], layer.weight.T[2]
    row.add_(1)
    column.mul_(2)
    weight.data = weight.data + row


def write_in_inference_mode(layer):
    with torch.inference_mode():
        layer.weight.reshape(-1).chunk(2)[1].zero_()


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "an index": lambda layer: layer.weight.__setitem__(2, 1.0),
    "a chunk": lambda layer: layer.weight.chunk(2)[0].zero_(),
    "rows": lambda layer: [row.fill_(number) for number, row in enumerate(layer.weight.data)],
    "a diagonal": lambda layer: layer.weight.detach().diagonal().fill_(1),
    "another type's view": lambda layer: layer.weight.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "a cast that changes nothing": lambda layer: layer.weight.float().cpu().contiguous().neg_(),
    "a cast's copy": lambda layer: layer.weight.double().zero_(),
    "inplace=True": lambda layer: F.relu(layer.weight, inplace=True),
    "out=": lambda layer: torch.mul(layer.weight, 3, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
    "copy_": lambda layer: layer.weight.copy_(randn(layer.weight.shape)),
    "set_": lambda layer: layer.weight.set_(randn(layer.weight.shape)),
    "new sizes": lambda layer: layer.weight.t_().mul_(2).t_(),
    "apply_": lambda layer: layer.weight.apply_(abs),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight).zero_(),
    "init": lambda layer: nn.init.orthogonal_(layer.weight),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2)),
    "a vector": lambda layer: vector_to_parameters(randn(246), layer.parameters()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "a parametrisation": lambda layer: parametrizations.spectral_norm(layer).eval(),
    **{
        write.__name__: write
        for write in (
            edit_and_assign,
            add_with_history,
            swap_and_restore,
            write_to_what_was_assigned,
            write_through_old_references,
            write_in_inference_mode,
        )
    },
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_has_stocks_effect(write, kind):
    for layer in (layers := pair(kind)):
        torch.manual_seed(1)
        WRITES[write](layer)
    assert_same(*layers)
    if not is_quantised(layers[0]):
        torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())
        assert {type(entry) for entry in layers[0].state_dict().values()} == {torch.Tensor}


def test_numpy_cannot_write_to_it():
    ours, stock = pair()
    with pytest.raises(ValueError, match="read-only"):
        ours.weight.detach().numpy().fill(0)
    assert_same(ours, stock)


def test_a_write_leaves_an_ordinary_layer_and_says_so():
    layer = pair()[0]
    with pytest.warns(UserWarning, match="full-width"):
        layer.weight.zero_()
    assert (type(layer), type(layer.weight)) == (nn.Linear, nn.Parameter)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]


READS = [
    lambda weight: weight[1:4, 3:].sum(),
    lambda weight: weight.T.reshape(-1)[5::7] + 0,
    lambda weight: weight[2].expand(3, -1) * 2,
    lambda weight: torch.cat([weight, weight]).norm(dim=1),
    lambda weight: torch.ones(2, len(weight)) @ weight,
    lambda weight: weight.double().sum(),
    lambda weight: weight.tolist(),
    lambda weight: weight.detach().float().numpy(),
    lambda weight: float(weight[2, 3]),
    lambda weight: (weight.stride(), weight.nbytes, weight.is_contiguous(), isinstance(weight, nn.Parameter)),
    lambda weight: pickle.loads(pickle.dumps(weight[1])),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_leaves_it_quantised(mode, kind):
    ours, stock = pair(kind)
    with mode():
        for read in READS:
            torch.testing.assert_close(read(ours.weight), read(stock.weight))
        assert repr(ours.weight).startswith("tensor(")
    assert is_quantised(ours)


def test_parameters_are_counted_and_named_as_before():
    model = models.llama()[0]
    count, names = model.num_parameters(), [name for name, _ in model.named_parameters()]
    assert imbrex.quantize(model).num_parameters() == count
    assert [name for name, _ in model.named_parameters()] == names


def cast_by_hand(layer):
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(torch.float64)


@pytest.mark.parametrize(
    "cast", [nn.Module.double, nn.Module.share_memory, lambda layer: layer.half().float(), cast_by_hand]
)
def test_a_cast_keeps_the_blocks_and_the_parameter(cast):
    ours, stock = pair()
    weight = ours.weight
    cast(ours), cast(stock)
    assert ours.weight is weight
    assert is_quantised(ours)
    assert (weight.dtype, weight.is_shared()) == (stock.weight.dtype, stock.weight.is_shared())
    x = randn(3, 40, dtype=weight.dtype)
    torch.testing.assert_close(ours(x), stock(x), atol=2e-3, rtol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_the_meta_device_takes_a_state(assign):
    (source, stock), layer = pair(), pair()[0].to("meta")
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert_same(layer, stock)


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_quantised_and_has_its_own_weight(duplicate):
    ours, stock = pair()
    other = duplicate(ours)
    assert is_quantised(other)
    assert_same(other, stock)
    other.weight.zero_()
    assert type(other) is nn.Linear
    assert_same(ours, stock)


def test_a_pickle_holds_plain_data_and_two_functions():
    named = [name for _, name, _ in pickletools.genops(pickle.dumps(pair()[0], 2)) if str(name).startswith("imbrex")]
    assert named == ["imbrex._quantize.layer _unpickled", "imbrex._quantize.weight quantized_parameter"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source_of", [lambda weight: weight, lambda weight: weight.data, torch.clone])
def test_a_copy_by_parameters_stays_quantised(source_of, kind):
    (source, stock), target = pair(kind), pair(kind)[0]
    for theirs, ours in zip(source.parameters(), target.parameters(), strict=True):
        ours.data.copy_(source_of(theirs))
    assert is_quantised(target)
    assert_same(target, stock)


@torch.no_grad()
def test_a_moving_average():
    (source, stock_source), (ours, stock) = pair(), pair()
    torch._foreach_lerp_(list(ours.parameters()), list(source.parameters()), 0.1)
    torch._foreach_lerp_(list(stock.parameters()), list(stock_source.parameters()), 0.1)
    assert is_quantised(source)
    assert_same(ours, stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_are_found_again_from_their_values(bits, dtype):
    weight = randn(300, 1000) * randn(300, 1).exp() / 50
    weight[0], weight[1, 1:], weight[2], weight[3] = 0, 0, 1, weight[3].sign()
    values = stock_dequantize(to_blocks(weight, bits), 1000).to(dtype)
    assert torch.equal(stock_dequantize(exact_blocks(values, bits), 1000).to(dtype), values)
    assert exact_blocks(weight.to(dtype), bits) is None


def test_functional_call_uses_the_weight_that_it_is_given():
    (ours, stock), x, weight = pair(), randn(3, 40), randn(6, 40)

    def gradient(layer, weight):
        return torch.func.grad(lambda w: torch.func.functional_call(layer, {"weight": w}, x).square().sum())(weight)

    torch.testing.assert_close(gradient(ours, weight), gradient(stock, weight))
    torch.testing.assert_close(torch.func.functional_call(ours, dict(ours.named_parameters()), x), stock(x))
    assert isinstance(ours.weight, QuantizedWeight)


def test_it_can_be_unfrozen_but_not_trained():
    ours, stock = pair()
    with pytest.raises(RuntimeError, match="quantise afterwards"):
        ours.requires_grad_()(randn(3, 40))
    assert_same(ours.requires_grad_(False), stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "olora"}, {"init_lora_weights": "pissa"}, {"use_dora": True}]
)
def test_adapters_that_start_from_the_weight(options, dtype):
    model, batch = models.llama()
    expected = imbrex.quantize(model.to(dtype))(**batch).logits
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], **options))
    model(**batch).loss.backward()
    torch.testing.assert_close(model(**batch).logits, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.02)


def test_pefts_preparation_keeps_the_blocks():
    model = peft.prepare_model_for_kbit_training(imbrex.quantize(models.llama()[0].bfloat16()))
    layer = model.model.layers[0].mlp.up_proj
    assert layer.weight.dtype == torch.float32
    assert is_quantised(layer)


def compare_ranks(rank, meeting_place):
    distributed.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    for dtype in torch.float32, torch.bfloat16:
        layers = []
        for seed in rank, 0:
            torch.manual_seed(seed)
            layers.append(imbrex.quantize(nn.Linear(70, 9, dtype=dtype)))
        nn.parallel.DistributedDataParallel(layers[0])
        assert is_quantised(layers[0])
        assert torch.equal(layers[0].weight, layers[1].weight)
    experts = []
    for seed in rank, 0:
        torch.manual_seed(seed)
        experts.append(imbrex.quantize(models.gpt_oss()[0], embeddings=True))
    nn.parallel.DistributedDataParallel(experts[0])
    assert "model.layers.1.mlp.experts.down_proj_blocks" in experts[0].state_dict()
    assert all(map(torch.equal, experts[0].parameters(), experts[1].parameters()))
    torch.manual_seed(rank)
    layer = pair()[0]
    distributed.broadcast(layer.weight.data, src=0)
    torch.manual_seed(0)
    assert torch.equal(layer.weight, pair()[1].weight)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_each_rank_gets_the_first_ones_weights(tmp_path):
    torch.multiprocessing.spawn(compare_ranks, (tmp_path / "meeting",), 2)
