"""A shared library that takes the place of NVIDIA's, and hands each call to a Python method of the same name.

It is loaded before torch, so the linker binds torch, bitsandbytes and Triton to it. A call that has no method succeeds
and does nothing. Every argument arrives as an integer, which serves for pointers, handles and sizes alike.
"""

import ctypes
import inspect
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

HEADERS = {
    "nvidia-cuda-runtime": ("cuda.h", "cuda_runtime_api.h"),
    "nvidia-cublas": ("cublas_api.h", "cublasLt.h"),
    "nvidia-cusolver": ("cusolverDn.h",),
}
# What nvcc's generated code calls, and what torch asks of the management library. Those headers don't have them.
OTHERS = (
    "__cudaRegisterFatBinary __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterFunction "
    "__cudaRegisterVar __cudaInitModule __cudaGetKernel __cudaLaunchKernel __cudaPushCallConfiguration "
    "__cudaPopCallConfiguration nvmlInit nvmlInit_v2 nvmlDeviceGetCount_v2 nvmlDeviceGetHandleByPciBusId_v2 "
    "nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetComputeRunningProcesses "
    "nvmlSystemGetCudaDriverVersion_v2 nvmlDeviceGetGpuFabricInfoV"
).split()
WORDS = [f"word{number}" for number in range(16)]  # more arguments than any method reads

# A tensor can be freed while an exception is on its way, and no Python code may run until that is set aside.
CALLING = """
int PyGILState_Ensure(void); void PyGILState_Release(int);
void *PyErr_GetRaisedException(void); void PyErr_SetRaisedException(void *);
static long call(long (*method)(), PARAMETERS) {
    int state = PyGILState_Ensure();
    void *exception = PyErr_GetRaisedException();
    long result = method(WORDS);
    PyErr_SetRaisedException(exception);
    PyGILState_Release(state);
    return result;
}
#define FUNCTION(name) long (*to_##name)(); long name(PARAMETERS) { return to_##name ? call(to_##name, WORDS) : 0; }
"""

Method = Callable[..., int | None]  # returns an error code, or nothing for success

_callbacks = []  # the library holds only their addresses


def install(methods: Callable[[str], Method | None], folder: Path) -> ctypes.CDLL:
    """`methods` gives the method for a function's name, if there is one."""
    names = _function_names()
    parameters = ", ".join(f"long {word}" for word in WORDS)
    source = CALLING.replace("PARAMETERS", parameters).replace("WORDS", ", ".join(WORDS))
    source += "".join(f"FUNCTION({name})\n" for name in names)
    library = _build(folder / "libcuda.so.1", source)
    _build(folder / "libnvidia-ml.so.1", "", "-Wl,--no-as-needed", str(folder / "libcuda.so.1"))  # a second name for it
    (folder / "libcuda.so").symlink_to(folder / "libcuda.so.1")
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    for name in names:
        if method := methods(name):
            _callbacks.append(_callback(method))
            ctypes.c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value
    return library


def _build(path: Path, source: str, *linked: str) -> ctypes.CDLL:
    options = ["-std=gnu11", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", str(path)]
    subprocess.run(["gcc", *options, *linked, "-x", "c", "-"], input=source, text=True, check=True)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def _callback(method: Method) -> object:
    def call(*words: int) -> int:
        try:
            return int(method(*words) or 0)
        except Exception:  # ctypes would go on with an undefined result
            traceback.print_exc(file=sys.__stderr__)  # the rehearsal holds back the other
            os.abort()

    arguments = [ctypes.c_ulong] * len(inspect.signature(method).parameters)
    return ctypes.CFUNCTYPE(ctypes.c_ulong, *arguments)(call)


def _function_names() -> list[str]:
    names = set(OTHERS)
    for package, headers in HEADERS.items():
        for file in distribution(package).files or ():
            if file.name in headers:
                names.update(re.findall(r"\bcu(?:da|blas|solver)?[A-Z]\w+(?=\s*\(|(?<=_v\d))", file.read_text()))
    return sorted(names)


def write(pointer: int, value: int, kind: type = ctypes.c_int) -> None:
    """Fill an output argument, unless the caller has passed none."""
    if pointer:
        kind.from_address(pointer).value = value


def write_word(pointer: int, value: int) -> None:
    write(pointer, value, ctypes.c_ulong)


def as_int(word: int) -> int:
    """A 32-bit argument leaves the rest of its word undefined."""
    return word & 0xFFFFFFFF
