import pytest
import torch

from qlora_kit import backend

from conftest import wants_gpu


def test_without_bfloat16_a_model_that_overflows_float16_gets_float32():
    t4 = backend.Cuda(torch.device("cuda"))
    t4.capability = (7, 5)
    chosen = [t4.default_dtype(kind) for kind in ("qwen3", "gemma2", "gemma3_text")]
    assert chosen == [torch.float16, torch.float32, torch.float32]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_what_counts_as_out_of_memory(text, expected):
    assert backend.is_out_of_memory(RuntimeError(text)) == expected


def test_which_marker_expressions_show_the_gpu():
    assert all(map(wants_gpu, ["gpu", "gpu or paging", "gpu and not paging", "(paging)"]))
    assert not any(map(wants_gpu, ["", "not paging", "hub and not gpu", "not (gpu or paging)"]))
