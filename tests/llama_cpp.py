"""llama.cpp's programs, which must be on the PATH."""

import json
import shutil
import subprocess

import pytest

TEXT = "It's the river, I'LL say:  12345 + 6.7\n\n\tnaïve 東京 🙂 a/b\r\n  end of the week   "


def llama(program, *words):
    return subprocess.run(
        [program, *map(str, words)], check=True, capture_output=True, stdin=subprocess.DEVNULL
    ).stdout.decode(errors="replace")


def llama_tokens(path, text, folder):
    (folder / "text").write_bytes(text.encode())
    return json.loads(
        llama("llama-tokenize", "-m", path, "-f", folder / "text", "--ids", "--no-escape", "--log-disable")
    )


def llama_answer(path, prompt, most=40):
    options = ["-no-cnv", "--no-display-prompt", "--no-escape", "--temp", 0, "-c", 1024, "-t", 2, "--no-warmup"]
    return llama("llama-completion", "-m", path, "-p", prompt, "-n", most, *options).strip()


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
