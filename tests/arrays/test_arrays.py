"""What is particular to each array library."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.cases import random_values
from support.kinds import OnlyDLPack, Target
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.arrays import capsule
from patchfold.core.view import host_view

X = random_values((2, 3, 20, 21), "float32")
COLS = pf.im2col(X, 3, backend="reference")
BACK = pf.col2im(COLS, X.shape, 3, backend="reference")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def unaligned(values):
    record = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    record["value"] = values
    return record["value"]


def shifted(values):
    return np.frombuffer(bytearray(b"\0" + values.tobytes()), values.dtype, offset=1).reshape(values.shape)


@pytest.mark.parametrize("arrange", [unaligned, shifted, np.asfortranarray, lambda x: x.astype(">f4")])
def test_odd_numpy_arrays(backend, arrange):
    assert_same_bits(pf.im2col(arrange(X), 3, out=arrange(COLS * 0), backend=backend), COLS)
    assert_same_bits(pf.col2im(arrange(COLS), X.shape, 3, out=arrange(X * 0), backend=backend), BACK)


def test_results_are_in_native_byte_order():
    assert pf.im2col(X.astype(X.dtype.newbyteorder()), 3).dtype.isnative


def test_broadcast_inputs(backend):
    x, cols = np.broadcast_to(X[:1, :, :1], X.shape), np.broadcast_to(np.float32(1), COLS.shape)
    assert_same_bits(pf.im2col(x, 3, backend=backend), pf.im2col(x.copy(), 3, backend="reference"))
    assert_same_bits(
        pf.col2im(cols, X.shape, 3, backend=backend), pf.col2im(cols.copy(), X.shape, 3, backend="reference")
    )


def test_memory_mapped_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    out = np.lib.format.open_memmap(tmp_path / "cols.npy", "w+", COLS.dtype, COLS.shape)
    assert pf.im2col(np.load(tmp_path / "x.npy", mmap_mode="r"), 3, out=out) is out
    out.flush()
    assert_same_bits(np.load(tmp_path / "cols.npy"), COLS)


def test_lists_and_the_array_protocol():
    class Picture:
        def __array__(self, dtype=None, copy=None):
            return X

    assert_same_bits(pf.im2col(Picture(), 3), COLS)
    assert pf.im2col([1, 2, 3], 2).tolist() == [[1, 2], [2, 3]]


def test_a_call_keeps_no_array_alive(backend):
    x = X.copy()
    references = [weakref.ref(x), weakref.ref(pf.im2col(x, 3, backend=backend))]
    del x
    assert [reference() for reference in references] == [None, None]


def test_torch_sizes_and_types_are_understood(torch):
    image = pf.col2im(torch.from_numpy(COLS), torch.Size(X.shape), torch.Size([3, 3]), dtype=torch.bfloat16)
    assert torch.equal(image, torch.from_numpy(BACK).bfloat16())


@pytest.mark.parametrize("size", [64, 2048])
def test_a_tensor_result_owns_only_its_own_bytes(torch, size):
    cols = pf.im2col(torch.ones(size, size, dtype=torch.bfloat16), 1)
    assert cols.dtype == torch.bfloat16
    assert cols.untyped_storage().nbytes() == 2 * size * size
    assert cols.sum(dtype=torch.float64) == size * size


def test_a_gradient_cannot_pass_through_another_librarys_array(torch):
    with pytest.raises(pf.BackendError, match="bias needs a gradient"):
        pf.col2im(COLS, X.shape, 3, bias=torch.ones(3, requires_grad=True))


def test_autograd_notices_a_write_to_out(torch):
    saved = torch.from_numpy(COLS.copy())
    loss = (saved * torch.ones(1, requires_grad=True)).sum()
    pf.im2col(torch.from_numpy(X), 3, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(torch):
    with torch.inference_mode():
        assert_same_bits(pf.im2col(torch.tensor(X), 3, out=torch.empty(COLS.shape)).numpy(), COLS)


def test_lazily_conjugated_tensors(torch):
    assert pf.im2col(torch.tensor([1 + 2j]).conj(), 1).tolist() == [[1 - 2j]]
    assert pf.im2col(torch.tensor([1 + 2j]).conj().imag, 1).tolist() == [[-2]]


def test_tensors_without_plain_memory_are_refused(torch):
    with pytest.raises(pf.DTypeError, match="not a dense tensor"):
        pf.im2col(torch.eye(3).to_sparse(), 2)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_jax_arrays_come_back_as_jax_arrays(dtype):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X.astype(dtype))
    cols = pf.im2col(x, 3)
    gc.collect()
    assert isinstance(cols, jax.Array)
    assert cols.devices() == x.devices()
    assert_same_bits(np.asarray(cols), COLS.astype(dtype))
    with pytest.raises(pf.GeometryError, match="immutable"):
        pf.im2col(x, 3, out=cols)
    with pytest.raises(pf.BackendError, match="bias is being traced"):
        jax.jit(lambda bias: pf.col2im(COLS, X.shape, 3, bias=bias))(np.ones(3))


def test_a_read_only_dlpack_array_is_read_but_not_written():
    assert_same_bits(pf.im2col(OnlyDLPack(np.broadcast_to(X, X.shape)), 3), COLS)
    with pytest.raises(pf.GeometryError, match="read-only"):
        pf.im2col(X, 3, out=OnlyDLPack(np.broadcast_to(COLS, COLS.shape)))


def test_a_producer_from_before_dlpack_1():
    class Old(OnlyDLPack):
        def __init__(self):
            super().__init__(X)
            self.__dlpack__ = lambda stream=None: X.__dlpack__()

    assert_same_bits(pf.im2col(Old(), 3), COLS)


@pytest.mark.parametrize("copy", [None, False, True])
def test_an_exported_result_is_copied_only_on_request(copy):
    result = capsule.Exported(host_view(COLS))
    taken = np.from_dlpack(result, device="cpu", copy=copy)
    assert_same_bits(taken, COLS)
    assert np.shares_memory(taken, COLS) == (not copy)
    assert capsule._contents(result.__dlpack__(max_version=(1, 0), copy=copy)).flags == (2 if copy else 0)
    with pytest.raises(BufferError, match="not on"):
        result.__dlpack__(dl_device=(capsule.CUDA, 0), copy=copy)


def test_device_arrays_are_not_moved_behind_the_callers_back():
    x = Target("opencl", "pyopencl").required().kind.place(X).array
    with pytest.raises(pf.BackendError, match="copy it to the host first"):
        pf.im2col(x, 3, backend="cpu")
    with pytest.raises(pf.GeometryError, match="out is on host but x is on opencl"):
        pf.im2col(x, 3, out=COLS.copy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_tensor_starts_on_a_huge_page_and_stores_only_itself(torch, dtype):
    x = torch.randn(1, 8, 501, 503).to(getattr(torch, dtype))
    first, again = (pf.im2col(x, 3, padding=1) for _ in range(2))
    for cols in (first, again):
        assert cols.data_ptr() % 2**21 == 0
        assert (cols.untyped_storage().nbytes(), cols.storage_offset()) == (cols.nbytes, 0)
        assert torch.equal(cols, torch.nn.functional.unfold(x, 3, padding=1))
