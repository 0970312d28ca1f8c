"""llama.cpp's programs, which must be on the PATH."""

import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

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


def llama_answer(path, prompt):
    with llama_server(path) as post:
        reply = post("completion", prompt=prompt, n_predict=40, temperature=0)
    assert reply["stop_type"] == "eos"
    return reply["content"].strip()


def llama_perplexity(path, text_file):
    """Of the second half of the first 128 tokens. On a busy machine, it may exit before its log is written."""
    for _ in range(10):
        words = ["llama-perplexity", "-m", path, "-f", text_file, "-c", "128", "--chunks", "1", "-t", "1"]
        done = subprocess.run(words, check=True, capture_output=True, errors="replace")
        if found := re.search(r"(?:\[1\]|PPL = )([\d.]+)", done.stdout + done.stderr):
            return float(found[1])
    raise AssertionError(done.stderr)


@contextmanager
def llama_server(path):
    """Gives a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/json"})
        return json.load(build_opener(ProxyHandler({})).open(request, timeout=120))

    words = [
        "llama-server",
        "-m",
        path,
        "--jinja",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-c",
        2048,
        "-t",
        1,
        "-np",
        1,
    ]
    process = subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with suppress(OSError):
                if post("health"):
                    break
            time.sleep(0.05)
        yield post
    finally:
        process.kill()
        process.wait()


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
