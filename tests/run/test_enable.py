"""Under `imbrex.enable`, each model is optimised at its first call, and stock's AdamW steps on our kernel."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref

import imbrex
import models
import peft
import pytest
import torch
from imbrex._eager.options import KEY, options_of
from reference import native
from torch import nn
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    imbrex.disable()


def gradients(model, batch):
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return loss, [parameter.grad for parameter in model.parameters()]


def kernels_of(function, *args):
    with imbrex.profile() as profile:
        function(*args)
    return profile.native


def precisions(model):
    return {options and options.precision for options in map(options_of, model.modules())}


def test_a_model_is_optimised_until_disable():
    model, batch = models.llama()
    expected, chosen, x = gradients(model, batch), imbrex.optimize(models.mlp()), torch.randn(4, 12)
    imbrex.enable()
    with native("linear", "scaled_dot_product_attention"):
        torch.testing.assert_close(gradients(model, batch), expected)
    imbrex.disable()
    assert not any(KEY in vars(module) for module in model.modules())
    assert not kernels_of(gradients, model, batch)
    assert kernels_of(chosen, x)["linear"] == 2


def test_a_second_call_replaces_the_options():
    model, x = models.mlp(), torch.randn(4, 12)
    for options, expected in ({"precision": "int8"}, "int8"), ({}, ""):
        imbrex.enable(**options)
        model(x)
        assert precisions(model) == {expected}


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"compile": 1}, {"fuse_loss": nn.Linear(1, 1)}])
def test_a_bad_option_enables_nothing(options):
    with pytest.raises((TypeError, ValueError), match=f"enable: {next(iter(options))}"):
        imbrex.enable(**options)
    assert not kernels_of(models.mlp(), torch.randn(4, 12))


@pytest.mark.parametrize("is_called_before", [False, True])
def test_optimize_and_restore_win(is_called_before):
    imbrex.enable(precision="int8")
    parts, x = [nn.Linear(8, 8) for _ in range(3)], torch.randn(4, 8)
    model = nn.Sequential(*parts)
    if is_called_before:
        model(x)
    imbrex.optimize(parts[0])
    imbrex.restore(parts[1])
    assert kernels_of(model, x)["linear"] == 2
    assert [*map(precisions, parts)] == [{""}, {None}, {"int8"}]


def test_adapters_follow_the_choice_for_their_model():
    imbrex.enable(precision="int8")
    for choose, expected in (imbrex.optimize, {""}), (imbrex.restore, {None}):
        model, batch = models.llama()
        gradients(peft.get_peft_model(choose(model), peft.LoraConfig(task_type="CAUSAL_LM")), batch)
        assert precisions(model) == expected


CALLS = {
    "call": lambda model, batch: model(**batch),
    "forward": lambda model, batch: model.forward(**batch),
    "generate": lambda model, batch: model.generate(batch["input_ids"], max_new_tokens=2),
    "a part first": lambda model, batch: (model.model.embed_tokens(batch["input_ids"]), model(**batch)),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_whole_model_is_found(call):
    imbrex.enable()
    model, batch = models.llama()
    assert kernels_of(CALLS[call], model, batch)["linear"]
    assert [module for module in model.modules() if options_of(module).is_root] == [model]
    assert all(options_of(block).is_traced for block in model.model.layers)


def test_a_part_that_the_program_calls_becomes_a_model():
    imbrex.enable()
    model, batch = models.llama()
    model(**batch)
    model.model(batch["input_ids"])
    assert options_of(model.model).is_root


def test_a_wrapper_for_each_step_keeps_what_the_model_has_learned():
    imbrex.enable()
    model, x = models.mlp(), torch.randn(4, 12)
    model(x)
    state = options_of(model).model
    nn.Sequential(nn.Linear(12, 12), model)(x)
    assert options_of(model).model is state


def test_a_submodule_that_is_added_later_goes_back_to_stock_too():
    imbrex.enable()
    model, x = models.mlp(), torch.randn(4, 12)
    model(x)
    model.append(nn.Linear(5, 5))
    model.insert(0, nn.Linear(12, 12))
    assert kernels_of(model, x)["linear"] == 4
    imbrex.disable()
    assert precisions(model) == {None}


@dataclasses.dataclass
class Unhashable(nn.Module):
    def __post_init__(self):
        super().__init__()
        self.layer, self.parameters = nn.Linear(4, 4), {"rate": 0.1}

    def forward(self, x):
        return self.layer(x)


def test_a_module_that_cannot_be_walked_still_runs_and_has_its_parts_optimised():
    imbrex.enable()
    assert kernels_of(nn.Sequential(Unhashable()), torch.randn(4, 4))["linear"] == 1


@pytest.mark.parametrize("name", ["children", "modules", "parameters", "named_children"])
def test_a_part_may_use_the_name_of_a_method_for_its_own_data(name):
    imbrex.enable()
    blocks = [models.mlp(), models.Formula(lambda layer, x: layer(x), nn.Linear(5, 5))]
    setattr(blocks[1], name, [])
    assert kernels_of(nn.Sequential(*blocks), torch.randn(4, 12))["linear"] == 3


def test_a_method_that_calls_a_model_can_still_delete_it():
    class Job:
        def frees_its_model(self):
            model = models.mlp()
            model(torch.randn(4, 12))
            reference = weakref.ref(model)
            del model
            gc.collect()
            return reference() is None

        def keeps_its_locals(self, rate):
            settings = locals()
            models.mlp()(torch.randn(4, 12))
            return settings["rate"] == rate

    imbrex.enable()
    assert Job().frees_its_model()
    assert Job().keeps_its_locals(0.1)


def test_a_module_without_parameters_stays_on_stock():
    imbrex.enable()
    assert not kernels_of(nn.GELU(), torch.randn(4, 12))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_again_what_it_drew_before_the_model_was_found(is_reentrant):
    imbrex.enable()
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8)), torch.ones(16, 8, requires_grad=True)
    result = checkpoint(lambda x: model[0](x) * x, x, use_reentrant=is_reentrant)
    model(x)
    result.sum().backward()
    assert torch.equal(x.grad, 2 * result)


@pytest.mark.slow
def test_a_compiled_model_is_optimised_inside_its_wrapper():
    imbrex.enable()
    model, x = models.Formula(lambda inner, x: inner(x), models.mlp()), torch.randn(4, 12)
    expected = model.double()(x.double()).float()
    compiled = torch.compile(model := copy.deepcopy(model).float(), backend="eager")
    with native("linear"):
        torch.testing.assert_close(compiled(x), expected)
    assert options_of(model).is_root


def test_copies_and_pickles_hold_nothing_of_imbrex():
    imbrex.enable(precision="int8")
    model, x = models.mlp(), torch.randn(4, 12)
    model(x)
    assert b"imbrex" not in pickle.dumps(model)
    twin = copy.deepcopy(model)
    assert precisions(twin) == precisions(copy.copy(model[0])) == {None}
    assert kernels_of(twin, x)["linear"] == 2


class OwnState(nn.Linear):
    def __getstate__(self):
        return dict(vars(self))


def test_a_module_that_pickles_itself_still_loads_safely_and_without_options():
    imbrex.enable(precision="int8")
    (model := OwnState(4, 4))(torch.randn(4))
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([OwnState]):
        assert precisions(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == {None}


def test_a_model_is_not_kept_alive():
    imbrex.enable()
    (model := models.mlp())(torch.randn(4, 12))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_each_option_acts_where_it_can():
    model, batch = models.llama()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    expected = gradients(model, batch)
    imbrex.enable(fuse_loss=True, skip_padding=True)
    with native("linear_cross_entropy", "skip_padding"):
        torch.testing.assert_close(gradients(model, batch), expected)
    with native("linear") as profile:
        models.mlp()(torch.randn(4, 12))
    assert "Sequential is not traced" in str(profile)


class LastPosition(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask):
        return self.inner(ids, mask).last_hidden_state[:, -1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:imbrex. skip_padding=True has no effect")
def test_a_wrapper_that_reads_the_padding_gets_stocks_values():
    model, batch = models.bert()
    inner, ids, mask = model.bert, batch["input_ids"], batch["attention_mask"]
    outer = LastPosition(inner)
    expected = outer(ids, mask)
    imbrex.enable(skip_padding=True)
    for _ in range(2):
        with native("skip_padding"):
            inner(ids, mask)
        torch.testing.assert_close(outer(ids, mask), expected)


def train(kind=torch.optim.AdamW, dtype=torch.float32, before_steps=lambda: None, **options):
    """Returns the parameters, the state and the number of calls of a hook, after three steps with a scheduler."""
    torch.manual_seed(0)
    parameters, calls = [nn.Parameter(torch.randn(size).to(dtype)) for size in ((5, 7), (3,), (2,))], []
    optimizer = kind([{"params": parameters[:2]}, {"params": parameters[2:]}], **{"weight_decay": 0.1, **options})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    before_steps()
    for _ in range(3):
        for parameter in parameters[:2]:
            parameter.grad = torch.randn(parameter.shape).to(dtype)
        optimizer.step()
        scheduler.step()
    return parameters, optimizer.state_dict()["state"], len(calls)


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"foreach": True}, {"amsgrad": True, "maximize": True}], ids=str
)
def test_stocks_adamw_steps_on_our_kernel(options):
    exact = train(dtype=torch.float64, **options)
    with native("adamw"):
        torch.testing.assert_close(
            train(before_steps=imbrex.enable, **options), exact, check_dtype=False, rtol=1e-5, atol=1e-6
        )
    imbrex.disable()
    assert not kernels_of(train)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": torch.float64}, {"kind": torch.optim.Adam}])
def test_other_steps_stay_stocks(options):
    expected = train(**options)
    imbrex.enable()
    with imbrex.profile() as profile:
        torch.testing.assert_close(train(**options), expected, rtol=0, atol=0)
    assert (profile.native["adamw"], profile.fallback["adamw"]) == (0, 3 * ("dtype" in options))


def test_squares_that_are_kept_in_float64_stay_with_stock():
    def two_steps():
        optimizer = torch.optim.AdamW([parameter := nn.Parameter(torch.ones(4))])
        for _ in range(2):
            parameter.grad = torch.arange(4.0)
            optimizer.step()
            optimizer.state[parameter]["exp_avg_sq"] = optimizer.state[parameter]["exp_avg_sq"].double()
        return parameter

    expected = two_steps()
    imbrex.enable()
    torch.testing.assert_close(two_steps(), expected)


def test_a_scaler_still_skips_a_fused_step():
    imbrex.enable()
    parameter, scaler = nn.Parameter(torch.ones(4)), torch.amp.GradScaler("cpu")
    scaler.scale((parameter * torch.inf).sum()).backward()
    scaler.step(torch.optim.AdamW([parameter], fused=True))
    assert parameter.tolist() == [1] * 4
