"""`python train.py CONFIG [key=value ...]`, the same as `qlora-kit train`."""

from qlora_kit.cli import run

if __name__ == "__main__":
    run("train")
