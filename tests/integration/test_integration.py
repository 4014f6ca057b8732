"""What users did with a model before converting it still works in eager mode."""

import copy
import io

import pytest
import timm
import torch
from cases import TOLERANCE, assert_close
from networks import EveryLayer, assert_all_close, loss_of, training_step
from processes import run_python
from resnets import converted_resnet, gfc_resnet, pretrained_resnet
from torch import func, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import aa_kernels as aa

EXACT = 1e-10  # for whole networks in float64
each_resnet = pytest.mark.parametrize("build", [gfc_resnet, converted_resnet])


def by_reference(model, x):
    with aa.use_backend("reference"):
        return training_step(model, x)


@pytest.fixture
def small():
    return EveryLayer().double(), torch.randn(2, 3, 18, 21, dtype=torch.float64)


def test_in_place_relu_after_each_layer(small):
    model, x = small
    in_place = training_step(model, x)
    model.relu = nn.ReLU()
    assert all(tensor.any() for tensor in in_place)
    assert_all_close(in_place, by_reference(model, x), EXACT)


@each_resnet
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_channels_last(build, dtype):
    model = build().to(memory_format=torch.channels_last).requires_grad_(False)
    x = torch.randn(1, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    ours = [change.layer for change in aa.surgery.changes(model)]
    weights = [layer.weight.requires_grad_() for layer in ours if hasattr(layer, "weight")]

    def step(half):
        with torch.autocast("cpu", dtype, enabled=half):
            y = model(x)
        return y, *torch.autograd.grad(loss_of(y), weights)

    expected, outputs = step(False), []
    for layer in ours:
        layer.register_forward_hook(lambda _, args, y: outputs.append(y))
    logits, *grads = step(True)
    assert all(y.dtype == dtype for y in outputs)
    assert all(y.is_contiguous(memory_format=torch.channels_last) for y in outputs)
    assert_close(logits, expected[0], 2 * TOLERANCE[dtype])
    for grad, wanted in zip(grads, expected[1:], strict=True):
        assert grad.dtype == torch.float32
        # Rounding flips some ReLUs, so the gradients agree in direction, not entry by entry.
        assert torch.cosine_similarity(grad.flatten(), wanted.flatten(), 0) > 0.95


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_layer_trains_under_autocast(dtype):
    model = EveryLayer().to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 18, 21).contiguous(memory_format=torch.channels_last)
    y, *grads = training_step(model, x, torch.autocast("cpu", dtype)(model.forward))
    assert y.dtype == dtype
    assert all(g.dtype == torch.float32 and g.isfinite().all() and g.any() for g in grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(small, reentrant):
    model, x = small
    _, *expected = training_step(model, x)
    loss_of(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant)).backward()
    assert_all_close([tensor.grad for tensor in (x, *model.parameters())], expected, 0)


def test_timms_own_checkpointing():
    model, x = converted_resnet(), torch.randn(1, 3, 40, 40)
    expected = training_step(model, x)
    model.set_grad_checkpointing()
    assert_all_close(training_step(model, x), expected, TOLERANCE[torch.float32])


def test_func_grad_and_per_sample_gradients(small):
    model, x = small
    parameters = dict(model.named_parameters())

    def loss(parameters, sample):
        return loss_of(func.functional_call(model, parameters, sample[None]))

    batched = func.vmap(func.grad(loss), (None, 0))(parameters, x)
    for index, sample in enumerate(x):
        expected = training_step(model, sample[None])[2:]
        assert_all_close(func.grad(loss)(parameters, sample).values(), expected, EXACT)
        assert_all_close([grad[index] for grad in batched.values()], expected, EXACT)


def test_func_jvp_and_jacrev(small):
    model, x = small[0], small[1][:1, :, :6, :5].clone()
    jacobian = torch.autograd.functional.jacobian(model, x)  # by the kernels, row by row
    assert jacobian.any()
    assert_close(func.jacrev(model)(x), jacobian, EXACT)
    tangent = torch.randn_like(x)
    assert_close(
        func.jvp(model, (x,), (tangent,))[1], jacobian.flatten(2) @ tangent.flatten(), EXACT
    )


def test_func_vmap_over_an_ensemble(small):
    models, x = [small[0], EveryLayer().double()], small[1]
    parameters, _ = func.stack_module_state(models)
    outputs = func.vmap(lambda each: func.functional_call(models[0], each, x))(parameters)
    assert_all_close(outputs, [model(x) for model in models], EXACT)


@pytest.mark.parametrize("build", [EveryLayer, converted_resnet])
def test_fx_deepcopy_and_pickle(build):
    model, x, file = build(), torch.randn(2, 3, 36, 41), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for twin in (torch.fx.symbolic_trace(model), copy.deepcopy(model), loaded):
        assert torch.equal(twin(x), model(x))


def test_building_and_converting_on_the_meta_device():
    x = torch.randn(1, 3, 40, 40)
    with torch.device("meta"):
        model = aa.antialias(aa.fuse(timm.create_model("resnetblur18"))).eval()
        assert model(torch.empty(5, 3, 224, 224)).shape == (5, 1000)
    model.to_empty(device="cpu").load_state_dict(pretrained_resnet().state_dict())
    assert torch.equal(model(x), converted_resnet()(x))


@pytest.mark.parametrize("inference", [False, True])
def test_flop_counter_gives_the_count_of_the_plain_model(inference):
    def count(model):
        x = torch.randn(2, 3, 32, 32)
        with torch.inference_mode(inference), FlopCounterMode(display=False) as counter:
            y = model(x)
            if not inference:
                y.sum().backward()
        return counter.get_total_flops(), counter.get_flop_counts()["Global"]

    total, by_op = count(gfc_resnet())
    assert total == count(pretrained_resnet())[0]
    assert by_op[torch.ops.aa_kernels.blur_conv] > 0


def test_flop_counter_counts_grouped_and_polyphase_convolutions():
    with FlopCounterMode(display=False) as counter:
        aa.nn.PolyphaseConv2d(8, 4, 3, groups=2)(torch.randn(1, 8, 10, 10))
    assert counter.get_total_flops() == 2 * (4 * 5 * 5) * (4 * 3 * 3)


def test_a_device_without_our_kernels_runs_plain_pytorch():
    # The lazy device computes on the CPU, and can be started only once in a process.
    script = """
import warnings, torch, torch._lazy.ts_backend
import aa_kernels as aa
torch._lazy.ts_backend.init()
warnings.simplefilter("error", RuntimeWarning)
model = torch.nn.Sequential(
    aa.nn.BlurConv2d(3, 4, 3, 2, 1), aa.nn.MaxBlurPool2d(), aa.nn.BlurPool2d(stride=1),
    aa.nn.PolyphasePool2d(), aa.nn.LearnablePow((4, 1, 1)),
)
results = []
x = torch.randn(2, 3, 16, 16)
for device in ("cpu", "lazy"):
    y = model.to(device)(x.to(device))
    grads = torch.autograd.grad(y.sum(), list(model.parameters()))
    results.append([tensor.cpu() for tensor in (y, *grads)])
torch.testing.assert_close(*results)
print(y.device.type)
"""
    assert run_python("-c", script).strip() == "lazy"
