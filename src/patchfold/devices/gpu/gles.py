"""The OpenGL ES runtime: compute shaders over copies of host arrays."""

import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from patchfold.codegen.gpu import dialects
from patchfold.codegen.gpu.job import Abilities, GpuJob
from patchfold.codegen.gpu.shader import ShaderBuilder
from patchfold.codegen.values import Kind
from patchfold.core.dtypes import Array
from patchfold.core.errors import AllocationError, BackendError, DTypeError
from patchfold.core.protocols import Arguments, Launch, Status
from patchfold.core.view import MAX_ALIGNMENT, Device
from patchfold.devices.gpu import egl, selection
from patchfold.devices.gpu.launch import Binding, Pointer, Queue, Runtime

_CHOICE = "PATCHFOLD_GLES_DEVICE"
# Shaders address bytes with 32-bit ints, and a piece's padding needs room too.
_MOST_BYTES = 2**29
# Mesa's software renderer ends all of an invocation's loops, silently, after this many rounds in total.
_LLVMPIPE_ROUNDS = 65535


def status() -> Status:
    try:
        return Status(True, selection.described(_CHOICE, [context.name for context in egl.contexts()]))
    except BackendError as error:
        return Status(False, str(error))


def runtime_for(device: Device) -> Runtime:
    return _runtime(egl.contexts()[selection.chosen(_CHOICE, [context.name for context in egl.contexts()])])


@contextlib.contextmanager
def _bound(context: egl.Context) -> Iterator[Any]:
    try:
        with context.current() as gl:
            yield gl
    except egl.api("error").Error as error:
        if getattr(error, "err", None) == egl.api("GLES3").GL_OUT_OF_MEMORY:
            raise AllocationError(
                f"{context.name} is out of memory; work on a part of the input at a time"
            ) from error
        raise BackendError(f"OpenGL ES failed: {error}") from error


def _integer(query: Callable[..., None], *arguments: int, kind: type = np.int32) -> int:
    answer: Array = np.zeros(1, kind)
    query(*arguments, answer)
    return int(answer[0])


class _Program:
    def __init__(self, runtime: "_Runtime", gl: Any, source: str) -> None:
        text = (ctypes.c_char_p * 1)(source.encode())
        self.handle = gl.glCreateShaderProgramv(
            gl.GL_COMPUTE_SHADER, 1, ctypes.cast(text, ctypes.POINTER(ctypes.POINTER(ctypes.c_char)))
        )
        # A finaliser may run in the middle of another call, so the next compile does the deleting.
        weakref.finalize(self, runtime.unused.append, self.handle)
        if not _integer(gl.glGetProgramiv, self.handle, gl.GL_LINK_STATUS):
            raise BackendError(
                f"the shader did not compile on {runtime.name}:\n{gl.glGetProgramInfoLog(self.handle)!r}"
            )
        self.location = functools.cache(functools.partial(gl.glGetUniformLocation, self.handle))


class _Runtime(Runtime):
    dialect, abilities = dialects.GLSL, Abilities(shader=True)

    def __init__(self, context: egl.Context) -> None:
        self.context, self.name = context, context.name
        self.unused: list[int] = []
        self.most_rounds = _LLVMPIPE_ROUNDS if "llvmpipe" in self.name else None
        with _bound(context) as gl:
            block_size = _integer(gl.glGetInteger64v, gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE, kind=np.int64)
            self.most_bytes = min(block_size, _MOST_BYTES) // MAX_ALIGNMENT * MAX_ALIGNMENT
            self.most_groups = _integer(gl.glGetIntegeri_v, gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT, 0)
            self.most_threads = min(
                _integer(gl.glGetIntegeri_v, gl.GL_MAX_COMPUTE_WORK_GROUP_SIZE, 0),
                _integer(gl.glGetIntegerv, gl.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS),
            )

    def launch(self, job: GpuJob, bindings: Sequence[Binding]) -> Launch:
        if job.index_kind.bits > 32:
            raise BackendError(
                "this geometry has positions beyond the 32-bit integers of GLSL ES; use smaller strides, "
                "dilations and paddings, or another backend"
            )
        return super().launch(job._replace(block=min(job.block, self.most_threads)), bindings)

    def builder(self, job: GpuJob) -> ShaderBuilder:
        return ShaderBuilder(job.block, job.loop_bodies)

    def check(self, kinds: set[Kind]) -> None:
        if any(kind.bits > 32 for kind in kinds):
            raise DTypeError(
                "this call needs 64-bit numbers, which GLSL ES lacks: 'gles' sums only float32, float16 "
                "and bfloat16; convert the input, or use another backend"
            )

    def compile(self, source: str) -> _Program:
        with _bound(self.context) as gl:  # The driver keeps its own cache on disk.
            while self.unused:
                gl.glDeleteProgram(self.unused.pop())
            return _Program(self, gl, source)

    @contextlib.contextmanager
    def queue(self, stream: Any, arguments: Arguments) -> Iterator[Queue]:
        with _bound(self.context) as gl:
            queue = _Queue(gl, self.most_groups)
            try:
                yield queue
            finally:
                gl.glDeleteBuffers(len(queue.buffers), np.array(queue.buffers, np.uint32))


_runtime = functools.cache(_Runtime)


class _Queue(Queue):
    def __init__(self, gl: Any, most_groups: int) -> None:
        self.gl, self.most_groups, self.target = gl, most_groups, gl.GL_SHADER_STORAGE_BUFFER
        self.buffers: list[int] = []

    def allocate(self, size: int, content: Array | None) -> Pointer:
        gl = self.gl
        self.buffers.append(_integer(gl.glGenBuffers, 1, kind=np.uint32))
        gl.glBindBuffer(self.target, self.buffers[-1])
        # Whole units of the widest access, and at least one.
        gl.glBufferData(
            self.target, max(1, -(-size // MAX_ALIGNMENT)) * MAX_ALIGNMENT, None, gl.GL_STATIC_DRAW
        )
        if content is not None and size:
            gl.glBufferSubData(self.target, 0, size, content)
        return Pointer(self.buffers[-1], 0)

    def download(self, pointer: Pointer, target: Array) -> None:
        gl = self.gl
        gl.glMemoryBarrier(gl.GL_BUFFER_UPDATE_BARRIER_BIT)
        gl.glBindBuffer(self.target, pointer.buffer)
        mapped = gl.glMapBufferRange(self.target, pointer.offset, target.size, gl.GL_MAP_READ_BIT)
        # Of any step so far, if the program has turned PyOpenGL's checks off.
        if code := gl.glGetError():
            raise egl.api("error").GLError(code)
        ctypes.memmove(target.ctypes.data, mapped, target.size)
        if not gl.glUnmapBuffer(self.target):
            raise BackendError("the driver lost the result while it was being read; call again")

    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer], numbers: Array) -> None:
        gl = self.gl
        gl.glUseProgram(kernel.handle)
        gl.glUniform1iv(kernel.location("late.at[0]"), numbers.size, numbers)
        for binding, (buffer, pointer) in enumerate(zip(job.schedule.buffers, pointers, strict=True)):
            gl.glBindBufferBase(self.target, binding, pointer.buffer)
            gl.glUniform1i(kernel.location(f"{buffer.name}_origin"), pointer.offset)
        groups = -(-job.threads // job.block)
        for first in range(0, groups, self.most_groups):
            gl.glUniform1i(kernel.location("first_thread"), first * job.block)
            gl.glDispatchCompute(min(self.most_groups, groups - first), 1, 1)

    def seconds(self, launches: Callable[[], None]) -> float:
        """By the clock between two waits: GLES 3.1 has no timer of its own."""
        self.gl.glFinish()
        start = time.perf_counter()
        launches()
        self.gl.glFinish()
        return time.perf_counter() - start
