"""The checksum of files. Runs store these, so the algorithm is part of their format."""

from pathlib import Path

import xxhash

BLOCK_BYTES = 2**22


def checksum(*paths: Path) -> str:
    """Of their contents, end to end."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
