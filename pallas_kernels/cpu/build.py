"""The setuptools command that compiles src/. It runs at install; the engine never imports it."""

from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext

SOURCE = Path("pallas_kernels/cpu/src")


class BuildKernels(build_ext):
    """Compiles the C++ kernels against jaxlib's FFI headers."""

    def build_extension(self, ext: Extension) -> None:
        jaxlib = find_spec("jaxlib")
        if jaxlib is not None and jaxlib.origin is not None:
            ext.extra_compile_args += ["-isystem", str(Path(jaxlib.origin).parent / "include")]
        ext.sources = sorted(str(path) for path in SOURCE.glob("*.cc"))
        ext.depends = sorted(str(path) for path in SOURCE.iterdir())
        super().build_extension(ext)
