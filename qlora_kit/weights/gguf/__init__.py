"""llama.cpp's file format, as far as reading and writing it have in common; and reading it. It needs `gguf`."""

CONVERTER = "Export `merged`, and convert that with llama.cpp's convert_hf_to_gguf.py."
