"""Headless OpenGL ES contexts through EGL."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from patchfold.core.errors import BackendError

_PACKAGES = "on Debian: libegl1 libegl-mesa0 libgl1-mesa-dri libgles2"
_PLATFORM_DEVICE, _PLATFORM_SURFACELESS = 0x313F, 0x31DD
_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader")
_MOST_DEVICES = 64


@functools.cache
def api(name: str) -> Any:
    """A module of PyOpenGL, which picks its window system once, when it is first imported."""
    choose = "OpenGL.platform" not in sys.modules and "PYOPENGL_PLATFORM" not in os.environ
    try:
        if choose:
            os.environ["PYOPENGL_PLATFORM"] = "egl"
        return importlib.import_module(f"OpenGL.{name}")
    except ModuleNotFoundError as error:
        raise BackendError(
            f"PyOpenGL cannot be imported ({error}); install patchfold with its [gles] extra"
        ) from error
    except (ImportError, AttributeError, OSError) as error:
        raise BackendError(
            f"the EGL and GLES libraries cannot be loaded; install them ({_PACKAGES})"
        ) from error
    finally:
        if choose:
            del os.environ["PYOPENGL_PLATFORM"]


class Context:
    """A context belongs to one thread at a time, so it is bound for each call and then released."""

    def __init__(self, display: Any) -> None:
        egl, gl = api("EGL"), api("GLES3")
        self.display, self._lock, self._process = display, threading.RLock(), os.getpid()
        egl.eglInitialize(display, None, None)
        config, found = egl.EGLConfig(), egl.EGLint()
        wishes = _attributes(egl.EGL_RENDERABLE_TYPE, egl.EGL_OPENGL_ES3_BIT, egl.EGL_SURFACE_TYPE, 0)
        egl.eglChooseConfig(display, wishes, ctypes.pointer(config), 1, ctypes.pointer(found))
        version = _attributes(egl.EGL_CONTEXT_MAJOR_VERSION, 3, egl.EGL_CONTEXT_MINOR_VERSION, 1)
        with _bound_api():
            self.handle = egl.eglCreateContext(display, config, egl.EGL_NO_CONTEXT, version)
        _check(self.handle, "eglCreateContext")
        with self.current():
            renderer, release = (
                ctypes.string_at(gl.glGetString(key)).decode() for key in (gl.GL_RENDERER, gl.GL_VERSION)
            )
        self.name = f"{renderer}, {release}"
        self.is_software = any(word in renderer.lower() for word in _SOFTWARE)

    @contextlib.contextmanager
    def current(self) -> Iterator[Any]:
        """The GLES functions, with this context bound; the caller's own is bound again afterwards."""
        if os.getpid() != self._process:
            raise BackendError("a GLES context does not survive fork; start worker processes with 'spawn'")
        egl = api("EGL")
        with self._lock, _bound_api():
            surfaces = [egl.eglGetCurrentSurface(use) for use in (egl.EGL_DRAW, egl.EGL_READ)]
            previous = egl.eglGetCurrentDisplay() or self.display, *surfaces, egl.eglGetCurrentContext()
            bound = egl.eglMakeCurrent(self.display, egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, self.handle)
            _check(bound, "eglMakeCurrent")
            try:
                yield api("GLES3")
            finally:
                egl.eglMakeCurrent(*previous)


def _check(returned: Any, function: str) -> None:
    """Programs often turn PyOpenGL's own checks off, for speed."""
    if not returned:
        raise api("error").Error(f"{function} failed with {api('EGL').eglGetError():#x}")


@contextlib.contextmanager
def _bound_api() -> Iterator[None]:
    egl = api("EGL")
    previous = egl.eglQueryAPI()
    egl.eglBindAPI(egl.EGL_OPENGL_ES_API)
    try:
        yield
    finally:
        if previous != egl.EGL_NONE:
            egl.eglBindAPI(previous)


def _attributes(*pairs: int) -> Any:
    return (ctypes.c_int32 * (len(pairs) + 1))(*pairs, api("EGL").EGL_NONE)


@functools.cache
def contexts() -> list[Context]:
    """One for each device that offers GLES 3.1, GPUs first."""
    egl, failures = api("EGL"), (api("error").Error, AttributeError)
    display_of = api("EGL.EXT.platform_base").eglGetPlatformDisplayEXT
    handles, count = (egl.EGLDeviceEXT * _MOST_DEVICES)(), egl.EGLint()
    with contextlib.suppress(*failures):
        api("EGL.EXT.device_base").eglQueryDevicesEXT(_MOST_DEVICES, handles, ctypes.pointer(count))
    found = []
    for handle in handles[: count.value]:
        with contextlib.suppress(*failures):
            found.append(Context(display_of(_PLATFORM_DEVICE, handle, None)))
    # Drivers that list no devices still have a display without a window system, or a default one.
    for platform in (_PLATFORM_SURFACELESS, None) if not found else ():
        with contextlib.suppress(*failures):
            one = display_of(platform, None, None) if platform else egl.eglGetDisplay(egl.EGL_DEFAULT_DISPLAY)
            return [Context(one)]
    if not found:
        raise BackendError(
            f"no EGL device offers OpenGL ES 3.1; install your GPU's driver, or Mesa ({_PACKAGES})"
        )
    return sorted(found, key=lambda context: context.is_software)
