"""What depends on the machine: compiler options, the float type, the cache and the allocator."""

import ctypes
import functools
import importlib.util
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jdet.errors import require_choice
from jdet.options import PRECISIONS

Arrays = TypeVar("Arrays")

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def configure() -> None:
    """Tune the whole process for jdet. The commands and recipes call this; `import jdet` does not.

    It turns on JAX's persistent compilation cache, unless one is set already, and, where JAX
    has only the CPU, stops glibc from returning the step's scratch memory to the system after
    every step. Call it before the first JAX computation.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not has_accelerator:
        libc = ctypes.CDLL(None)
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            libc.mallopt(parameter, value)
    nearest = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(nearest, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def cache_folder() -> Path:
    """Where decoded images and compiled programs are kept: $JDET_CACHE, or the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("JDET_CACHE") or user_cache / "jdet").absolute()


def compile_tuned(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` with the compiler options that suit this machine. It cannot be nested in a jit."""
    options: dict[str, Any] = {}
    if _has_onednn():
        options = {
            "xla_cpu_use_onednn": True,
            "xla_cpu_experimental_onednn_custom_call": True,
            "xla_cpu_prefer_vector_width": 512,
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        }
    return jax.jit(function, compiler_options=options, **jit_options)


def unfused_on_cpu(arrays: Arrays) -> Arrays:
    """Have XLA's CPU compiler finish these arrays first; it cannot vectorise some fused loops."""
    if jax.default_backend() != "cpu":
        return arrays
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(arrays)
    # Older compilers drop barriers before they fuse, but keep a branch that one has hidden.
    zeros = functools.partial(jax.tree.map, jax.numpy.zeros_like)
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda same: same, zeros, arrays)


def resolve_precision(precision: str) -> str:
    """The float type of feature maps; "auto" is bfloat16 where that is the faster one."""
    require_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        fast = _has_onednn() and cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    else:
        capability = str(getattr(device, "compute_capability", ""))
        fast = not capability.startswith(("5.", "6.", "7."))  # NVIDIA before Ampere has none.
    return "bfloat16" if fast else "float32"


def _has_onednn() -> bool:
    """Whether XLA can hand this machine's convolutions to oneDNN, and gains by it."""
    is_x86_cpu = jax.default_backend() == "cpu" and platform.machine() == "x86_64"
    return is_x86_cpu and platform.system() == "Linux" and jax.__version_info__ >= (0, 12)
