import pytest

import qlora_kit
from qlora_kit import UserError

CALLS = {
    "Did you mean 'quantization'": lambda: qlora_kit.load("m", quantisation="nf4"),
    "no argument 'epochs'": lambda: qlora_kit.train({}, epochs=2),
    "missing a required argument: 'tasks'": lambda: qlora_kit.eval("m"),
    "limit must be a whole number": lambda: qlora_kit.eval("m", "t.csv", limit="5"),
    "model must be": lambda: qlora_kit.chat(None, "a"),
    "prompt must be": lambda: qlora_kit.chat("m", 5),
    "config must be": lambda: qlora_kit.plan(5),
    "overrides must be": lambda: qlora_kit.inspect({}, {"train.epochs": 2}),
    "format must be one of merged": lambda: qlora_kit.export("m", "d", "onnx"),
    "columns must be": lambda: qlora_kit.compare("a", "b", "d", columns={"answer": "x"}),
    "hf upload": lambda: qlora_kit.train({"hub_model_id": "me/model"}),
    "lists every key": lambda: qlora_kit.train({"neftune_noise": 5}),
}


@pytest.mark.parametrize("message", CALLS)
def test_a_wrong_argument_is_the_users_error(message):
    with pytest.raises(UserError, match=message):
        CALLS[message]()
