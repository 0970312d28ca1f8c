"""What the kit asks of its libraries beyond their public interface, and the order of its own imports."""

import ast
import pkgutil
from pathlib import Path

import pytest

import qlora_kit

PRIVATE = [
    "torch:_dynamo.mark_dynamic",
    "torch:_dynamo.config.recompile_limit",
    "torch:_foreach_copy_",
    "torch:_softmax_backward_data",
    "torch:ops.aten._efficient_attention_backward",
    "torch:ops.aten._efficient_attention_forward",
    "torch:ops.aten._flash_attention_backward",
    "torch:ops.aten._flash_attention_forward",
    "torch.cuda.memory:_cuda_endAllocateToPool",
    "torch.cuda.memory:_cuda_releasePool",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers.utils.chat_template_utils:_compile_jinja_template",
]
# A module imports only from those before it.
ORDER = (
    "console errors atomic checksums config arguments hub packing process backend ranks data kernels weights adapters "
    "engine calibration runs models evaluation exporting training api cli"
).split()


@pytest.mark.parametrize("name", PRIVATE)
def test_it_is_still_there(name):
    assert pkgutil.resolve_name(name)


def test_imports_run_one_way():
    package = Path(qlora_kit.__file__).parent
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own in ORDER else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("qlora_kit"):
                other = [*node.module.split("."), node.names[0].name][1]
                assert ORDER.index(other) <= ORDER.index(own), f"{path.name} imports {other}"
