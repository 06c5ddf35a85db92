"""What depends on the machine: compiler options, the float type, process-wide settings."""

import functools
import importlib.util
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from PIL import Image

from jdet.allocator import keep_scratch_memory
from jdet.errors import require_choice
from jdet.hosts import join_hosts
from jdet.options import MAX_PIXELS, PRECISIONS
from jdet.storage import cache_folder, cache_limit, trim

Arrays = TypeVar("Arrays")

_COMPILED_BYTES = 2e9
_CUDA_GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION",
    "xla_gpu_graph_min_graph_size": 1,
}
_YNNPACK_WITHOUT_CONVOLUTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
_compiling_for_onednn = jax.make_user_context(False)


def configure() -> None:
    """Tune the whole process for jdet. The commands and recipes call this; `import jdet` does not.

    It turns on JAX's persistent compilation cache, unless one is set already, and, where JAX
    has only the CPU, stops glibc from returning the step's scratch memory to the system after
    every step. It raises Pillow's limit on pixels to jdet's, and joins the other hosts of a run,
    if there are any. Call it before the first JAX computation.
    """
    if not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu"))):
        keep_scratch_memory()
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    join_hosts()
    if jax.distributed.is_initialized():
        return  # Only the first process would fill the cache, and the others would wait for it.
    nearest = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(nearest, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        trim(min(cache_limit(), _COMPILED_BYTES), ["compiled"])


def compile_tuned(
    function: Callable[..., Any], is_brief: bool = False, has_int8: bool = False, **jit_options: Any
) -> Callable[..., Any]:
    """`jax.jit` with the compiler options that suit this machine. It cannot be nested in a jit.

    Args:
        is_brief: On a GPU, launching the kernels may take longer than running them.
        has_int8: It holds int8 convolutions, which oneDNN does not take.
    """
    options: dict[str, Any] = {}
    if _has_onednn():
        options = {
            "xla_cpu_use_onednn": True,
            "xla_cpu_experimental_onednn_custom_call": True,
            "xla_cpu_prefer_vector_width": 512,
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            # This puts the cores in the cache's key: oneDNN aborts on more than it compiled for.
            "xla_cpu_parallel_codegen_split_count": 16 * len(os.sched_getaffinity(0)),
        }
        if not has_int8:  # By default YNNPACK takes most float32 convolutions, and is slower.
            options["xla_cpu_experimental_ynn_fusion_type"] = _YNNPACK_WITHOUT_CONVOLUTIONS
    elif is_brief and jax.default_backend() == "gpu":
        options = _CUDA_GRAPH_OPTIONS

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        with _compiling_for_onednn(_has_onednn()):
            return function(*arguments, **keywords)

    return jax.jit(traced, compiler_options=options, **jit_options)


def compiles_for_onednn() -> bool:
    """Whether the function that is being traced will hand its convolutions to oneDNN."""
    return _compiling_for_onednn.value


def unfused_on_cpu(arrays: Arrays, if_free: bool = False) -> Arrays:
    """Have XLA's CPU compiler finish these arrays first; it cannot vectorise some fused loops.

    Args:
        if_free: Do nothing with older compilers, for which this costs a branch.
    """
    if jax.default_backend() != "cpu":
        return arrays
    if jax.__version_info__ >= (0, 12):
        return jax.lax.optimization_barrier(arrays)
    if if_free:
        return arrays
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
        fast = _has_onednn() and _cpu_has_bfloat16()
    else:
        capability = str(getattr(device, "compute_capability", ""))
        fast = not capability.startswith(("5.", "6.", "7."))  # NVIDIA before Ampere has none.
    return "bfloat16" if fast else "float32"


@functools.cache
def _cpu_has_bfloat16() -> bool:
    """Whether the CPU has the instructions, and oneDNN has not been told to do without them."""
    allowed, cpu_info = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper(), Path("/proc/cpuinfo")
    is_allowed = any(word in allowed for word in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    return is_allowed and cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def _has_onednn() -> bool:
    """Whether XLA can hand this machine's convolutions to oneDNN, and gains by it."""
    is_x86_cpu = jax.default_backend() == "cpu" and platform.machine() == "x86_64"
    return is_x86_cpu and platform.system() == "Linux" and jax.__version_info__ >= (0, 12)
