"""What the ResNet recipes keep, what works afterwards, and what they refuse."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torch.distributed as dist
import torchvision
from cases import assert_close
from networks import assert_all_close, training_step
from resnets import small_resnet, without_records
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import aa_kernels as aa
from aa_kernels.surgery import ConversionWarning, changes

pytestmark = pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")

METHODS = ["aa_resnet", "blurpool", "avgpool", "aps", "lps", "tips"]
RECIPES = {method: {"method": method} for method in METHODS}
RECIPES["aps-conv"] = {"method": "aps", "polyphase_conv": True}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture
def model(recipe):
    return aa.antialias(small_resnet(), **recipe)


def images(count=2):
    """The stride divides the rows at first, and never the columns."""
    return torch.randn(count, 3, 12, 17)


def seeded_step(*arguments):
    torch.manual_seed(1)  # for the Gumbel noise of "lps"
    return training_step(*arguments)


def test_parameters_and_keys_stay(recipe):
    model = small_resnet("timm-rs").double()
    parameters, state = dict(model.named_parameters()), model.state_dict()
    random_state = torch.get_rng_state()
    assert aa.antialias(model, **recipe) is model
    now = dict(model.named_parameters())
    assert all(now[name] is parameter for name, parameter in parameters.items())
    assert [key for key in without_records(model.state_dict()) if ".sampler." not in key] == list(
        state
    )
    adds = recipe["method"] in ("lps", "tips")
    assert (len(now) > len(parameters)) == adds
    assert torch.equal(torch.get_rng_state(), random_state) != adds
    assert {parameter.dtype for parameter in now.values()} == {torch.float64}
    assert not any(layer.training for layer in model.modules())


def test_second_call_changes_nothing(model, recipe):
    x, text = images(), repr(model)
    expected = model(x)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(aa.antialias(twin, **recipe)(x), expected)
        assert repr(twin) == text
    with pytest.raises(ValueError, match=f"already anti-aliased by '{recipe['method']}'"):
        aa.antialias(model, "blurpool", taps=aa.box(3))
    with pytest.warns(ConversionWarning):
        aa.antialias(model, "gfc", min_channels=4)
    assert repr(model) == text


@pytest.mark.parametrize("name", ["resnet10t", "seresnext26d_32x4d"])
def test_meta_device(name, recipe):
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=7)
    aa.antialias(model, **recipe).init_weights()
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.forward_features(torch.empty(2, 3, 70, 64, device="meta")).shape[2:] == (3, 2)


def test_channels_last_is_kept(model):
    x = images()
    expected = model.forward_features(x)
    model.to(memory_format=torch.channels_last)
    features = model.forward_features(x.contiguous(memory_format=torch.channels_last))
    assert features.is_contiguous(memory_format=torch.channels_last)
    assert_close(features, expected, 1e-5)


def test_training_under_autocast(model):
    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    logits, *gradients = training_step(model.train(), images(), call)
    assert logits.dtype == torch.bfloat16
    assert all(g.dtype == torch.float32 and g.isfinite().all() and g.any() for g in gradients)


def test_activation_checkpointing(model):
    x = images()
    expected = seeded_step(model.train(), x)
    model.set_grad_checkpointing()
    assert_all_close(seeded_step(model, x), expected, 1e-6)


def test_tips_losses_under_checkpointing_and_compilation():
    model, x = aa.antialias(small_resnet(), "tips"), images()

    def total(call):
        return lambda v: sum(aa.nn.tips_losses(call, v))

    expected = seeded_step(model, x, total(model))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for _ in range(2):
        compiled(x)
        assert_all_close(seeded_step(model, x, total(compiled)), expected, 1e-6)
    model.set_grad_checkpointing()
    assert_all_close(seeded_step(model, x, total(model)), expected, 1e-6)


def test_calls_from_several_threads(model):
    batches = [images(count) for count in (1, 2, 3, 4)] * 4
    call = torch.no_grad()(model)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(call, batches), [call(x) for x in batches]))


# "avgpool" has the layers of "blurpool", and "tips" is compiled above.
@pytest.mark.parametrize(
    "recipe", ["aa_resnet", "blurpool", "aps", "aps-conv", "lps"], indirect=True
)
def test_compiles_to_one_graph(model):
    torch.compiler.reset()
    x, compiled = images(), torch.compile(model.train(), fullgraph=True, backend="eager")
    assert_all_close(seeded_step(model, x, compiled), seeded_step(model, x), 1e-5)


def test_symbolic_trace(model):
    x = images()
    assert_close(torch.fx.symbolic_trace(model)(x), model(x), 1e-6)


def test_ddp_finds_every_parameter_used(model, recipe, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model.train())
        for _ in range(2):  # The second step would fail on a parameter that the first left out.
            if recipe["method"] == "tips":
                sum(aa.nn.tips_losses(parallel, images())).square().sum().backward()
            else:
                parallel(images()).square().sum().backward()
    finally:
        dist.destroy_process_group()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_parametrized_convolutions_are_converted(recipe):
    original = small_resnet()
    twin = copy.deepcopy(original)
    for conv in [layer for layer in twin.modules() if isinstance(layer, nn.Conv2d)]:
        weight_norm(conv)
    x, logits = images(), []
    for each in (original, twin):
        torch.manual_seed(1)
        logits.append(aa.antialias(each, **recipe)(x))
    assert_close(*logits, 1e-5)


def test_resnets_inside_other_models_are_found():
    with torch.device("meta"):
        body = timm.create_model("resnet18", features_only=True)
        model = nn.ModuleDict({"body": body, "extra": nn.Conv2d(8, 8, 3, 2)})
    with pytest.warns(ConversionWarning, match="extra: it is not in the stem or the stages"):
        aa.antialias(model, "aps")
    features = body(torch.empty(1, 3, 64, 64, device="meta"))
    assert [feature.shape[2] for feature in features] == [32, 16, 8, 4, 2]
    assert "body.layer4.0" in [change.name for change in changes(model)]


def test_timms_feature_info_follows_the_stride_of_the_stem():
    with torch.device("meta"):
        model = timm.create_model("resnet18", features_only=True)
    aa.antialias(model, "aa_resnet", stem_stride=1)
    features = model(torch.empty(1, 3, 64, 64, device="meta"))
    assert [64 // feature.shape[2] for feature in features] == model.feature_info.reduction()


def test_call_that_changes_nothing_leaves_the_way_open():
    model = small_resnet("small-image")
    with pytest.warns(ConversionWarning, match="changed nothing"):
        aa.antialias(model, "aa_resnet", locations="max_pool")
    assert changes(aa.antialias(model, "blurpool"))


class OwnBlock(torchvision.models.resnet.BasicBlock):
    def forward(self, x):
        return 2 * super().forward(x)


def edited(name, layer):
    model = torchvision.models.resnet18()
    model.set_submodule(name, layer)
    return model


def assert_refused(model, error, message, *arguments, **options):
    text, attributes = repr(model), set(vars(model))
    with pytest.raises(error, match=message):
        aa.antialias(model, *arguments, **options)
    assert (repr(model), set(vars(model))) == (text, attributes)


@pytest.mark.parametrize(
    "build, message",
    [
        (torchvision.models.squeezenet1_1, "needs a ResNet .* SqueezeNet holds none"),
        (lambda: timm.create_model("resnetblur18"), "maxpool.1: it is already anti-aliased"),
        (lambda: timm.create_model("resnetaa34d"), "layer2.0: it is already anti-aliased"),
        (lambda: timm.create_model("resnest14d"), "layer1.0: .*ResNestBottleneck is not the"),
        (lambda: aa.antialias(torchvision.models.resnet18()), "conv1: it is already anti-aliased"),
        (lambda: edited("layer4.1", OwnBlock(512, 512)), "layer4.1: OwnBlock has its own forward"),
        (lambda: edited("layer4.0.conv1", Conv2dSame(256, 512, 3, 2)), "layer4.0: .* padded by"),
        (lambda: edited("layer4.0.downsample", nn.MaxPool2d(2)), "layer4.0: its downsample must"),
        (lambda: edited("maxpool", nn.MaxPool2d(3, 2, ceil_mode=True)), "maxpool: .* ceil_mode"),
        (lambda: edited("maxpool", nn.AvgPool2d(2)), "maxpool: .* no strided layer of this kind"),
    ],
)
def test_models_that_are_not_understood(build, message):
    with torch.device("meta"):
        model = build()
    for method in METHODS:
        assert_refused(model, ValueError, message, method)


@pytest.mark.parametrize(
    "name, layer, message",
    [
        ("conv1", nn.Conv2d(3, 64, 4, 4), "conv1: it needs a kernel of odd size"),
        ("layer4.1.bn2", nn.AvgPool2d(3, 1, 1), "layer4.1.bn2: its padding cannot be made"),
    ],
)
def test_layers_that_would_break_invariance(name, layer, message):
    with torch.device("meta"):
        model = edited(name, layer)
    assert_refused(model, ValueError, message, "aps")


@pytest.mark.parametrize(
    "method, options, error, message",
    [
        ("blurpool", {"taps": 3}, TypeError, "taps must be a sequence"),
        ("blurpool", {"blur_padding_mode": "wrap"}, ValueError, "blur_padding_mode.*wrap"),
        ("avgpool", {"taps": (1.0,)}, TypeError, "no option 'taps'"),
        ("aa_resnet", {"locations": ["stem"]}, ValueError, "locations must be.*stem"),
        ("aa_resnet", {"placement": "inside"}, ValueError, "placement.*inside"),
        ("aa_resnet", {"placement": {"conv1": "erf"}}, ValueError, "'conv1', which is not in"),
        ("aa_resnet", {"activation": "tanh"}, ValueError, "activation.*tanh"),
        ("aa_resnet", {"stem_stride": 0}, ValueError, "stem_stride.*0"),
        ("aps", {"polyphase_conv": "yes"}, TypeError, "polyphase_conv.*yes"),
        ("lps", {"hidden_channels": 0}, ValueError, "hidden_channels.*0"),
        ("lps", {"temperature": -1}, ValueError, "temperature.*-1"),
    ],
)
def test_bad_options(method, options, error, message):
    assert_refused(small_resnet(), error, message, method, **options)
