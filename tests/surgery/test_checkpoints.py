"""A state_dict records its conversion: `restore` rebuilds it, and no other model takes it."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from cases import SKEWED_4, assert_close
from resnets import RECIPES, by_recipe, small_resnet, without_records
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import aa_kernels as aa

pytestmark = pytest.mark.filterwarnings("error::aa_kernels.surgery.ConversionWarning")

X = torch.randn(2, 3, 20, 23, generator=torch.Generator().manual_seed(0))
OPTIONS = {
    **RECIPES,
    "by-function": {"include": lambda name, _: "downsample" in name, "min_channels": 0},
    "odd-taps": {"taps": (-1e-05, 1e16, *SKEWED_4), "min_channels": 8, "placement": "erf"},
    "one-tap": {"taps": [2], "min_channels": 8, "blur_padding_mode": "circular"},
    "few-shot": {
        "method": "aa_resnet",
        "locations": ["skip", "max_pool"],
        "placement": {"max_pool": "both"},
        "activation": "gelu",
        "stem_stride": 1,
    },
    "no-blur": {"method": "aa_resnet", "locations": (), "activation": "swish"},
    "annealed": {"method": "lps", "temperature": 0.5},
}


def assert_restores(model, state):
    restored = aa.restore(small_resnet(), state)
    assert repr(restored) == repr(model)
    assert list(restored.state_dict()) == list(model.state_dict())
    assert torch.equal(restored(X), model(X))


@pytest.mark.parametrize("name", OPTIONS)
def test_restore_through_safetensors(name):
    model = aa.antialias(small_resnet(), **OPTIONS[name])
    assert_restores(model, safetensors.torch.load(safetensors.torch.save(model.state_dict())))


@pytest.mark.parametrize("saved", OPTIONS)
def test_no_other_model_takes_the_checkpoint(saved):
    state = aa.antialias(small_resnet(), **OPTIONS[saved]).state_dict()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*aa_kernels_restore"):
        small_resnet().load_state_dict(state)
    for other in OPTIONS.keys() - {saved}:
        model = aa.antialias(small_resnet(), **OPTIONS[other])
        before = model.fc.weight.clone(), model.conv1[0].weight.clone()
        with pytest.raises(RuntimeError, match=r"converted differently.*aa\.restore"):
            model.load_state_dict(state, strict=False)
        assert all(map(torch.equal, before, (model.fc.weight, model.conv1[0].weight)))


def test_spellings_of_one_conversion_load_into_each_other():
    spellings = [
        {"locations": ["skip", "block_conv", "max_pool"], "taps": [0.25, 0.5, 0.25]},
        {"placement": {"skip": "after"}},
    ]
    for options in spellings:
        model = aa.antialias(small_resnet(), "aa_resnet", **options)
        model.load_state_dict(by_recipe("aa_resnet").state_dict())
    model = aa.antialias(small_resnet(), include="layer2.0.conv1", min_channels=0)
    aa.antialias(model, include="layer2", min_channels=0)
    model.load_state_dict(by_recipe("gfc").state_dict())
    assert "layer2.0.conv1.aa_kernels_restore(gfc)" in model.state_dict()


@pytest.mark.parametrize("recipe", ["gfc-after", "blurpool", "aps"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_with_no_record_loads_strictly(recipe, assign):
    plain = small_resnet()
    with torch.device("meta" if assign else "cpu"):
        model = by_recipe(recipe)
    state = plain.state_dict()
    model.load_state_dict(state, assign=assign)
    assert list(state) == list(plain.state_dict())
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert torch.equal(model(X), aa.antialias(plain, **RECIPES[recipe])(X))


def test_restore_says_when_there_is_no_record():
    plain = small_resnet()
    with pytest.warns(UserWarning, match="records no conversion"):
        assert_restores(plain, plain.state_dict())


def test_several_conversions_of_one_model():
    model = aa.antialias(small_resnet(), "aa_resnet", locations="skip", stem_stride=3)
    aa.antialias(model, include="conv1", min_channels=0, taps=aa.box(3))
    aa.antialias(model, include="layer2.0.conv1", min_channels=0)
    assert_restores(model, model.state_dict())


def test_only_the_converted_one_of_two_resnets():
    def pair():
        return nn.ModuleDict({"student": small_resnet(), "teacher": small_resnet()})

    model = pair()
    aa.antialias(model.student, "aps")
    assert repr(aa.restore(pair(), model.state_dict())) == repr(model)


def test_parts_of_a_model_keep_their_records():
    backbone, plain = (nn.Sequential(*m.children()) for m in (by_recipe("aps"), small_resnet()))
    with pytest.raises(RuntimeError, match="aa_kernels_restore"):
        plain.load_state_dict(backbone.state_dict())
    with pytest.raises(ValueError, match="needs a whole ResNet"):
        aa.restore(plain, backbone.state_dict())
    model, saved = by_recipe("gfc"), by_recipe("gfc").state_dict()
    part = {key: value for key, value in saved.items() if key.startswith("layer2.0.conv1")}
    assert not model.load_state_dict(part, strict=False).unexpected_keys


@pytest.mark.parametrize("recipe", ["gfc-after", "tips"])
def test_the_record_survives_casts_averages_and_wrappers(recipe):
    model = by_recipe(recipe).half().float()
    assert_restores(model, copy.deepcopy(model).half().state_dict())
    state = model.state_dict()
    assert_restores(model, {k: ((v + v) / 2).to(v.dtype) for k, v in state.items()})
    average = AveragedModel(model, use_buffers=True)
    for _ in range(2):
        average.update_parameters(model)
    wrappers = average, nn.DataParallel(torch.compile(model, backend="eager"))
    for wrapper in wrappers:
        assert_restores(model, wrapper.state_dict())
        wrapper.load_state_dict(wrapper.state_dict())
    wrapped = copy.deepcopy(model)
    wrapped.layer2 = checkpoint_wrapper(wrapped.layer2)
    assert_restores(model, wrapped.state_dict())
    wrapped.load_state_dict(state)


def test_pickled_models_still_check():
    file = io.BytesIO()
    torch.save(by_recipe("blurpool"), file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(small_resnet().state_dict())
    with pytest.raises(RuntimeError, match="converted differently"):
        model.load_state_dict(by_recipe("avgpool").state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoints_with_and_without_a_record(tmp_path):
    saved = by_recipe("gfc")
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path / "new")
    dcp.save(without_records(saved.state_dict()), checkpoint_id=tmp_path / "old")
    for name in ("new", "old"):
        model, planner = by_recipe("gfc"), dcp.DefaultLoadPlanner(allow_partial_load=name == "old")
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / name, planner=planner)
        assert torch.equal(model(X), saved(X))


def test_from_pretrained_reports_it_and_restore_repairs_it(tmp_path):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32, 32], depths=[1] * 3)
    kind = transformers.ResNetForImageClassification
    model = aa.antialias(kind(config)).eval()
    model.save_pretrained(tmp_path)
    plain, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert len(report["unexpected_keys"]) == len(aa.surgery.changes(model)) == 2
    assert all("aa_kernels_restore(gfc)" in key for key in report["unexpected_keys"])
    restored = aa.restore(plain, safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_close(restored(X).logits, model(X).logits, 0)


@pytest.mark.parametrize(
    "key, message",
    [
        ("layer9.aa_kernels_restore(gfc)", "'layer9', which the model lacks"),
        ("fc.aa_kernels_restore(magic)", "'magic', which needs a newer"),
        ("fc.aa_kernels_restore(gfc,taps=(", "damaged record"),
        ("fc.aa_kernels_restore(gfc,taps=print(1))", "damaged record"),
    ],
)
def test_bad_records_change_nothing(key, message):
    model = small_resnet()
    with pytest.raises(ValueError, match=message):
        aa.restore(model, by_recipe("gfc").state_dict() | {key: torch.empty(0)})
    assert not aa.surgery.changes(model)
