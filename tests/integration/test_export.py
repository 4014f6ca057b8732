"""Converted models compile, export and run in onnxruntime, at sizes other than the traced one."""

import io

import onnx
import onnxruntime
import pytest
import torch
from cases import TOLERANCE, assert_close
from networks import EveryLayer, assert_all_close, training_step
from resnets import converted_resnet, pretrained_resnet
from torch import nn
from torch.export import Dim

import aa_kernels as aa

WHOLE_MODEL = 10 * TOLERANCE[torch.float32]
DYNAMIC = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
TRACED, OTHERS = (2, 3, 96, 104), [(3, 3, 75, 110), (5, 3, 121, 83)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def our_operators(graph):
    return {
        str(n.target) for n in graph.nodes if getattr(n.target, "namespace", "") == "aa_kernels"
    }


def assert_trains_without_recompiling(model, **options):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, **options)
    for shape in (TRACED, *OTHERS):
        x = torch.randn(shape)
        with torch.compiler.set_stance("default" if shape == TRACED else "fail_on_recompile"):
            results = training_step(model, x, compiled)
        assert_all_close(results, training_step(model, x), WHOLE_MODEL)


def test_inductor_trains_a_converted_model_at_any_size():
    # No plain nn.Conv2d is left here: Inductor fixes the sizes in that layer's backward pass.
    resnet = aa.antialias(pretrained_resnet(), min_channels=0)
    block = resnet.layer2[0]
    layers = (resnet.conv1, aa.nn.MaxBlurPool2d(), block.conv1, block.bn1, block.act1)
    assert_trains_without_recompiling(nn.Sequential(*layers).train())


def test_every_layer_compiles_once_for_all_sizes():
    assert_trains_without_recompiling(EveryLayer(), backend="aot_eager")


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_our_operators_and_dynamic_sizes(strict):
    model, file = EveryLayer(), io.BytesIO()
    program = torch.export.export(
        model, (torch.randn(TRACED),), dynamic_shapes=DYNAMIC, strict=strict
    )
    assert "aa_kernels.blur_conv.default" in our_operators(program.graph)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for shape in OTHERS:
        x = torch.randn(shape)
        assert torch.equal(loaded(x), model(x))


def test_export_of_a_pretrained_model():
    model, x = converted_resnet(), torch.randn(OTHERS[0])
    program = torch.export.export(model, (torch.randn(TRACED),), dynamic_shapes=DYNAMIC)
    assert_close(program.module()(x), model(x), WHOLE_MODEL)


def test_export_under_the_reference_backend_has_only_pytorch_operators():
    model, x = (
        nn.Sequential(aa.nn.BlurConv2d(3, 4, 3, 2), aa.nn.MaxBlurPool2d()),
        torch.randn(TRACED),
    )
    with aa.use_backend("reference"):
        program = torch.export.export(model, (x,))
    assert not our_operators(program.graph)
    assert_close(program.module()(x), model(x), WHOLE_MODEL)


@pytest.mark.parametrize("build", [EveryLayer, converted_resnet])
def test_onnx_has_standard_ops_and_matches_at_other_sizes(build, tmp_path):
    model, path = build().eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.randn(TRACED),), path, dynamic_shapes=DYNAMIC, verbose=False)
    saved = onnx.load(path)
    assert {node.domain for node in saved.graph.node} == {""}
    assert not saved.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for shape in (*OTHERS, (1, 3, 33, 40)):
        x = torch.randn(shape)
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert_close(torch.from_numpy(y), model(x), WHOLE_MODEL)
