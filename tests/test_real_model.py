"""SmolLM2-135M, the base model, which has no chat template; and SmolVLM, which also takes images."""

import shutil
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import qlora_kit

import tiny
from compressed import check_gradients, compress, dense_twin
from llama_cpp import TEXT, llama_answer, llama_tokens

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M"
ORDERS = Path(qlora_kit.__file__).parent / "starter/orders.jsonl"


def test_gradients_on_an_fp8_checkpoint_match_its_dense_twins(tmp_path):
    original = tmp_path / "original"
    for auto in (AutoModelForCausalLM, AutoTokenizer):
        auto.from_pretrained(MODEL).save_pretrained(original)
    checkpoint = compress(original, tmp_path / "checkpoint", {"FP8_DYNAMIC": ["Linear"]})
    # Float32 rounding through 30 layers reaches 2e-4; decoding in another precision gives 2e-2.
    examples = tiny.forest(count=2, longest=10)
    check_gradients(checkpoint, dense_twin(checkpoint, original, tmp_path / "twin"), tmp_path, examples, tolerance=1e-3)


def test_it_learns_to_stop_and_its_exports_agree(tmp_path):
    train = {"batch_size": 2, "max_steps": 24, "learning_rate": 1e-3, "samples": 0}
    config = {
        "model": MODEL,
        "output_dir": tmp_path / "run",
        "data": {"train": ORDERS},
        "train": train,
    }
    run = qlora_kit.train(config, "quantization.compute_dtype=float32")
    order = "Two large lattes to go, please."
    answer = qlora_kit.chat(run, order, max_new_tokens=60, dtype="float32")
    assert answer.count("|") == 3 and answer.endswith(("takeaway", "table"))
    assert qlora_kit.export(run, tmp_path / "merged").kl < 1e-3

    if shutil.which("llama-server"):
        path = qlora_kit.export(run, tmp_path / "model.gguf", "gguf", gguf_type="BF16", check=False).path
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
        assert llama_tokens(path, TEXT, tmp_path) == tokenizer(TEXT).input_ids
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": order}], add_generation_prompt=True, tokenize=False
        )
        assert llama_answer(path, prompt) == answer


def test_a_multimodal_model_learns_text_and_its_export_still_sees(tmp_path):
    if Version(transformers.__version__) < Version("5.27"):  # even the original's image processor may need it there
        pytest.importorskip("torchvision")
    train = {"batch_size": 2, "max_steps": 24, "learning_rate": 5e-4, "samples": 0}
    config = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "data": {"train": ORDERS}, "train": train}
    run = qlora_kit.train(config, f"output_dir={tmp_path}/run")
    assert qlora_kit.chat(run, "Two large lattes to go, please.", max_new_tokens=40).count("|") == 3
    folder = qlora_kit.export(run, tmp_path / "merged", check=False).path
    processor, model = (
        AutoProcessor.from_pretrained(folder),
        AutoModelForImageTextToText.from_pretrained(folder, dtype="float32"),
    )
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What color is this image?"}]}]
    prompt = (
        processor.apply_chat_template(question, add_generation_prompt=True) + " The color of the square is"
    )  # or it would write a ticket
    for colour in ("red", "blue"):
        inputs = processor(
            text=prompt, images=[Image.new("RGB", (64, 64), colour)], do_image_splitting=False, return_tensors="pt"
        )
        answer = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert colour in processor.decode(answer).lower()
