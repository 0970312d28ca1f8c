from qlora_kit.cli import run

run()
