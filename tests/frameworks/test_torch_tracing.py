"""The registered operators under PyTorch's compilers, exporters and tracers."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import kinds, layers
from support.cases import PAD_MODES
from support.processes import run_alone

import patchfold as pf

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import patchfold.torch as pft  # noqa: E402
from patchfold.arrays import torch_private  # noqa: E402

F = torch.nn.functional


@pytest.fixture(autouse=True)
def forget_compiled():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    """Notes the calls of patchfold's operators, by name."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "patchfold":
            self.seen[op.name().removeprefix("patchfold::")] = op, args
        return op(*args, **kwargs or {})

    def opcheck(self, names, gradients=True):
        assert set(self.seen) == names
        for op, args in self.seen.values():
            fresh = [a.detach().clone().requires_grad_(gradients) if torch.is_tensor(a) else a for a in args]
            assert set(torch.library.opcheck(op, fresh).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["columns", "rows", "patches"])
@pytest.mark.parametrize("pad_mode", PAD_MODES)
@pytest.mark.sampled(each="device")
def test_opcheck_of_the_two_operations(device, pad_mode, layout):
    padding = {"columns": ((1, 2), 1), "rows": "same", "patches": "cover"}[layout]
    plan = pf.plan((2, 3, 7, 6), 3, stride=2, padding=padding, pad_mode=pad_mode, layout=layout)
    with Calls() as calls:
        cols = plan.im2col(torch.randn(plan.shape, device=device))
        plan.col2im(
            cols, reduce="sum" if pad_mode != "constant" else "mean", bias=torch.ones(3, device=device)
        )
    calls.opcheck({"im2col", "col2im"})


@pytest.mark.parametrize(("value", "dtype"), [(-(10**30), torch.float32), (2**64 - 1, torch.uint64)])
def test_the_operator_takes_any_pad_value_that_a_plain_call_does(value, dtype):
    x = torch.zeros(1, dtype=dtype)
    with Calls():
        cols = pf.im2col(x, 1, padding=1, pad_value=value)
    assert cols.tolist() == pf.im2col(x, 1, padding=1, pad_value=value).tolist()


def test_opcheck_of_writing_to_out(device):
    x, cols = torch.randn(2, 3, 5, 5, device=device), torch.zeros(2, 12, 16, device=device)
    with Calls() as calls:
        pf.col2im(pf.im2col(x, 2, out=cols), x.shape, 2, out=x, accumulate=True, weights="hann")
    calls.opcheck({"im2col_into", "col2im_into"}, gradients=False)


@pytest.mark.parametrize(
    "case",
    [case for case in layers.ALL if case[1] in ("strided", "last_reflect", "surplus")],
    ids=layers.name_of,
)
def test_opcheck_of_convolutions(device, case):
    name, _, x, weight, options = case
    inputs = [
        torch.randn(shape, device=device, requires_grad=True) for shape in (x, weight, layers.filters(case))
    ]
    with Calls() as calls:
        getattr(pf, name)(*inputs, **options).sum().backward()
    calls.opcheck({name, "conv_weight", "conv_image" if name == "conv" else "conv"})


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.bias = (
            torch.nn.Parameter(torch.randn(shape) / 4) for shape in ((3, 3, 3, 3), (3,))
        )
        self.unfold = pft.Unfold(2, padding=1)

    def forward(self, x):
        y = pf.conv(x, self.weight, self.bias, padding=1, pad_mode="reflect")
        options = {"stride": 2, "padding": "same", "layout": "rows"}
        rows = pf.im2col(y, 3, **options).tanh()
        y = pf.col2im(rows, y.shape, 3, **options, reduce="mean", weights="hann", bias=self.bias)
        y = pft.fold(self.unfold(y), y.shape[-2:], 2, padding=1)
        return pf.conv_transpose(y, self.weight, stride=2)


def with_gradients(function, module, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), (x, *module.parameters()))


def test_compile_serves_all_sizes_with_one_graph(device):
    kinds.require_cpp_compiler()
    block = Block().to(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for shape, stance in [((2, 3, 9, 11), "default"), ((5, 3, 14, 12), "fail_on_recompile")]:
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance(stance):
            ours = with_gradients(compiled, block, x)
        torch.testing.assert_close(ours, with_gradients(block, block, x), rtol=1e-4, atol=1e-2)


def test_the_first_call_of_a_process_may_be_compiled():
    program = """
import torch, patchfold as pf
cols = torch.arange(16.).reshape(1, 4, 4)
fold = torch.compile(lambda c: pf.col2im(c, (1, 1, 4, 4), 2, stride=2), fullgraph=True, backend="aot_eager")
print(torch.equal(fold(cols), torch.nn.functional.fold(cols, 4, 2, stride=2)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


PLAN = pf.plan([2, 3, 6, 6], 3, padding=1, pad_value=-0.5)


def into_slices(x):
    cols, total = x.new_zeros(2, 28, 16), x.clone()
    pf.im2col(x, 3, out=cols[:, 1:])
    pf.col2im(cols[:, 1:], x.shape, 3, out=total, accumulate=True)
    return cols, total


@pytest.mark.parametrize(
    "function",
    [
        lambda x: PLAN.col2im(PLAN.im2col(x), reduce="max"),
        into_slices,
        lambda x: pf.im2col(x, [2, 3], padding=[(1, 0), 2], pad_value=float("-inf"), append_ones=True),
        lambda x: pf.col2im(pf.im2col(x.to(torch.int8), 2), x.shape, 2, bias=[1, 2, 3]),
        lambda x: pf.col2im(pf.im2col(x, 2), x.shape, 2, weights=x[0, 0, :2, :2], dtype=torch.float16),
        lambda x: pf.pack_weights(x, x[:, 0, 0, 0]),
        lambda x: pf.im2col(x, x.shape[-2:]),
        torch.func.grad(lambda x: pf.im2col(x, 2).sin().sum()),
        lambda x: torch.func.jvp(lambda y: pf.im2col(y, 2), (x,), (x.cos(),)),
        torch.vmap(lambda x: pf.im2col(x, (2, 2))),
    ],
    ids=["plan", "out", "lists", "integers", "weights", "pack", "whole", "grad", "jvp", "vmap"],
)
def test_compiled_calls_are_as_eager(function):
    x = 9 * torch.randn(2, 3, 6, 6)
    compiled = torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)


def test_a_pad_value_that_varies_is_compiled_in():
    x = torch.ones(3)
    compiled = torch.compile(
        lambda x, value: pf.im2col(x, 1, padding=1, pad_value=value), backend="aot_eager"
    )
    assert [compiled(x, value)[0, 0] for value in (1.5, 2.5, 3.5, 4, 5)] == [1.5, 2.5, 3.5, 4, 5]
    assert compiled(x, x.sum())[0, 0] == 3


def test_map_patches_breaks_the_graph_and_leaves_its_function_compiled():
    x, graphs = torch.rand(20, 24), []
    fn = torch.compile(lambda tiles: tiles.abs(), backend=lambda graph, _: graphs.append(graph) or graph)
    outer = torch.compile(lambda x: pf.map_patches(fn, x, 8) + 1, backend="eager")
    torch.testing.assert_close(outer(x), x + 1)
    assert len(graphs) == 1


def operators_compiled_under_patch(function, x):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    with pft.patch():
        torch.testing.assert_close(torch.compile(function, fullgraph=True, backend=backend)(x), function(x))
    return {str(node.target).rpartition(".")[0] for graph in graphs for node in graph.graph.nodes}


def check_patch_leaves_pytorchs_operators_to_the_compiler():
    x, module = torch.randn(1, 2, 4, 4), torch.nn.Sequential(torch.nn.Unfold(2), torch.nn.Fold(4, 2))
    for function in (module, lambda x: F.fold(F.unfold(x, 3, padding=1), (4, 4), 3, padding=1)):
        assert {"aten.im2col", "aten.col2im"} <= operators_compiled_under_patch(function, x)
    # PyTorch has no operator for these.
    assert "patchfold.im2col" in operators_compiled_under_patch(lambda x: F.unfold(x, (2, 2, 2)), x)
    assert "patchfold.im2col" in operators_compiled_under_patch(lambda x: F.unfold(x.int(), 2), x)
    with pft.patch():
        assert "patchfold" not in torch.export.export(module, (x,)).graph_module.code


def test_patch_leaves_pytorchs_operators_to_the_compiler():
    """Dynamo treats `F.unfold` differently if it first looks at it while it is patched."""
    torch.compile(lambda x: F.unfold(x, 2), backend="eager")(torch.ones(1, 2, 2))
    check_patch_leaves_pytorchs_operators_to_the_compiler()
    run_alone(check_patch_leaves_pytorchs_operators_to_the_compiler)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(strict):
    block, file, free = Block(), io.BytesIO(), torch.export.Dim.AUTO
    sizes = [{0: torch.export.Dim("batch"), 2: free, 3: free}]
    torch.export.save(
        torch.export.export(block, (torch.randn(2, 3, 9, 11),), dynamic_shapes=sizes, strict=strict), file
    )
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.randn(3, 3, 12, 8)
    torch.testing.assert_close(with_gradients(loaded, loaded, x), with_gradients(block, block, x))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.cos())
        torch.testing.assert_close(
            *(torch.autograd.forward_ad.unpack_dual(m(dual)).tangent for m in (loaded, block))
        )
    with torch.autocast("cpu"):
        assert loaded(x).dtype == torch.bfloat16


def test_a_program_saved_by_the_first_release_gives_the_same_values():
    """It takes a mean over a border that no window reaches, which that release made 0."""
    folder = Path(__file__).parents[1] / "data/release-0.1"
    module, saved = torch.export.load(folder / "program.pt2").module(), np.load(folder / "program.npz")
    x = torch.from_numpy(saved["x"]).requires_grad_()
    mean, *_, last = results = module(x)
    results = (*results, *torch.autograd.grad(mean.sum() + last.sum(), x))
    assert not mean[..., -1].any()
    assert len(results) == len(saved) - 1
    for at, result in enumerate(results):
        np.testing.assert_allclose(result.detach(), saved[f"arr_{at}"], rtol=1e-5, strict=True)


def test_the_schemas_that_exported_programs_store_do_not_change():
    stored = (Path(__file__).parents[1] / "data/operators.txt").read_text().splitlines()
    names = [line.partition("(")[0].removeprefix("patchfold::") for line in stored]
    assert [str(getattr(torch.ops.patchfold, name).default._schema) for name in names] == stored


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["make_fx", "jit"])
def test_tracers_of_real_tensors_see_the_calls(trace):
    def function(x):
        return pf.col2im(pf.im2col(x, 2), x.shape, 2) + pft.fold(pft.unfold(x, 3), 5, 3)

    traced, x = trace(function, torch.zeros(1, 2, 5, 5)), torch.randn(1, 2, 5, 5)
    torch.testing.assert_close(traced(x), function(x))


def test_fx_traces_the_drop_ins_as_pytorchs_own():
    module, x = torch.nn.Sequential(pft.Unfold(2), pft.Fold(4, 2)), torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(torch.fx.symbolic_trace(module)(x), module(x))


class Native(Block):
    def forward(self, x):
        y = pf.conv(x, self.weight, self.bias, stride=2, padding=2, dilation=(1, 2), pad_mode="wrap")
        options = {"stride": 3, "padding": 1, "layout": "rows", "flip": True}
        rows = pf.im2col(y, 2, **options, pad_value=5)
        y = pf.col2im(rows, y.shape, 2, **options, reduce="mean", weights="hann", bias=self.bias, fill=7)
        y = pf.conv_transpose(y, self.weight, stride=2, output_padding=1)
        return y, pf.pack_weights(self.weight, self.bias, channels_last=True)


def test_fx_records_each_function_as_one_node():
    traced, x = torch.fx.symbolic_trace(Native()), torch.randn(2, 3, 9, 11)
    assert {pf.im2col, pf.col2im, pf.conv, pf.conv_transpose} <= {node.target for node in traced.graph.nodes}
    torch.testing.assert_close(traced(x), Native()(x), rtol=0, atol=0)


@pytest.mark.parametrize("function", [lambda x: PLAN.im2col(x), lambda x: pf.map_patches(abs, x, (2, 2))])
def test_fx_names_the_way_round_a_call_that_needs_a_shape(function):
    with pytest.raises(pf.DTypeError, match=r"marked with torch\.fx\.wrap"):
        torch.fx.symbolic_trace(function)


@pytest.mark.parametrize("training", [False, True])
def test_the_profiler_sees_warm_calls(training):
    block, x = Block().requires_grad_(training), torch.randn(2, 3, 8, 8)
    expected = block(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = block(x)
        if training:
            y.sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    wanted = {"im2col": 2, "col2im": 2, "conv": 1, "conv_transpose": 1}
    if training:
        wanted = {"im2col": 4, "col2im": 6, "conv": 2, "conv_transpose": 1, "conv_weight": 2}
    assert {name: counts.get(f"patchfold::{name}") for name in wanted} == wanted
    assert torch.equal(y, expected)


def test_a_call_that_no_operator_takes_still_runs_under_the_profiler():
    x, out = torch.ones(1), np.zeros((1, 3), np.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        pf.im2col(x, 1, padding=1, pad_value=torch.tensor(2.0), out=out)
    assert out.tolist() == [[2, 1, 2]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("ours", "theirs"), [(pf.conv, F.conv2d), (pf.conv_transpose, F.conv_transpose2d)])
def test_convolutions_count_the_operations_of_pytorchs_own(ours, theirs, mode):
    from torch.utils.flop_counter import FlopCounterMode

    x, counts = torch.randn(2, 4, 9, 8, requires_grad=True), []
    weight = torch.randn((6, 4, 3, 2) if ours is pf.conv else (4, 6, 3, 2), requires_grad=True)
    for function in (ours, theirs):
        with mode(), FlopCounterMode(display=False) as counter:
            y = function(x, weight, stride=2, padding=1)
            if y.requires_grad:
                y.sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_meta_tensors_get_shapes_types_and_errors():
    x = torch.empty(2, 3, 8, 8, device="meta", dtype=torch.uint8)
    cols = pf.im2col(x, 3)
    image = pf.col2im(cols, x.shape, 3)
    assert (cols.shape, image.shape, image.dtype, image.is_meta) == ((2, 27, 36), x.shape, torch.uint64, True)
    assert Block().to("meta")(x.float()).shape == (2, 3, 17, 17)
    with pytest.raises(pf.GeometryError, match=r"needs \(2, 12, 49\)"):
        pf.col2im(cols, x.shape, 2)
    with pytest.raises(pf.GeometryError, match="one value per channel"):
        pf.col2im(cols, x.shape, 3, bias=[1, 2])
    with pytest.raises(pf.GeometryError, match="takes 4"):
        pf.conv(x, x.new_empty(2, 4, 3, 3))


def test_an_old_pytorch_is_told_the_version_needed():
    version = "2.4.1+cu121"
    program = f"import torch, patchfold; torch.__version__ = {version!r}; patchfold.im2col(torch.ones(3), 2)"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"BackendError: patchfold needs torch 2.6 or later, but {version} is installed" in error


def test_a_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 4)
    cols = pf.im2col(x.as_subclass(Tagged), 2)
    assert type(cols) is Tagged
    assert torch.equal(cols, pf.im2col(x, 2))


def test_public_interfaces_alone_are_enough(monkeypatch):
    block, x = Block(), torch.randn(2, 3, 8, 8)
    expected = with_gradients(block, block, x)
    monkeypatch.setattr(torch_private, "is_transformed", lambda: True)
    monkeypatch.setattr(torch_private, "dispatch_modes", lambda: 1)
    torch.testing.assert_close(with_gradients(block, block, x), expected, rtol=0, atol=0)


def test_a_training_step_is_captured_in_a_cuda_graph(device):
    if device != "cuda":
        pytest.skip("graphs are CUDA's")
    block, x, graph = Block().cuda(), torch.zeros(2, 3, 9, 11, device="cuda"), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradients(block, block, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = with_gradients(block, block, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, with_gradients(block, block, x))


def test_all_private_functions_that_save_time_are_there():
    only_with_cuda = {name for name in torch_private.MISSING if "_cuda_" in name and not torch.version.cuda}
    assert set(torch_private.MISSING) == only_with_cuda
