"""A model's tokenizer and template, set up once and used alike in training, evaluation and chat."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from transformers import AddedToken, AutoTokenizer

from qlora_kit.data import preamble
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.template import Template
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "special_tokens_map.json")
# For models that have no template. The tokenizer's own end token closes each answer, since the model knows that one.
PLAIN = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# For `chat_template: none`: a prompt runs straight on into its answer.
BARE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ {'assistant': eos_token, 'system': '\\n\\n'}.get(message.role, '') }}{% endfor %}"
)


class ChatFormat:
    def __init__(
        self,
        repo: Repo,
        template: str = "auto",
        arguments: Mapping[str, Any] | None = None,
        added_tokens: Sequence[str] = (),
        today: datetime | None = None,
    ):
        for file in TOKENIZER_FILES:  # transformers would take a failure to fetch one for its absence
            repo.file(file)
        self.tokenizer = tokenizer = repo.load(AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise UserError(f"'{repo.name}' has no tokenizer files.")
        self.has_grown = tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added_tokens]) > 0
        self.bos = [tokenizer.bos_token_id] if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else []
        name, text = self._choose(template, repo)
        self.text, self.arguments = preamble.without_additions(text), dict(arguments or {})
        self.saved_system = preamble.system_in(text)

        declared = [tokenizer.eos_token_id]
        for file in ("generation_config.json", "config.json"):
            ids = repo.json(file).get("eos_token_id")
            declared += ids if isinstance(ids, list) else [ids]
        declared = [id_ for id_ in dict.fromkeys(declared) if id_ in tokenizer.added_tokens_decoder]
        stop_tokens = tokenizer.convert_ids_to_tokens(declared)
        self.template = Template(tokenizer, name, self.text, self.arguments, stop_tokens, today or datetime.now())
        self.encoder = self.template.encoder
        tokenizer.chat_template = self.portable_template(None, False)
        ends = tokenizer.convert_tokens_to_ids([self.template.end, self.template.call_end])
        self.stop_ids: list[int] = list(dict.fromkeys(ends + declared))
        # A model that doesn't stop at the template's end token has not been taught this template's tokens.
        unfamiliar = [] if ends[0] in declared else [self.template.end, *self.template.frame_tokens]
        self.new_ids: list[int] = sorted(set(tokenizer.convert_tokens_to_ids([*added_tokens, *unfamiliar])))

    def _choose(self, template: str, repo: Repo) -> tuple[str, str]:
        own = self.tokenizer.chat_template or repo.json("chat_template.json").get("chat_template")  # a processor's
        if template == "auto" and own:
            return f"The chat template of {repo.name}", own["default"] if isinstance(own, dict) else own
        if template in ("auto", "none"):
            return "The built-in template", "{{ bos_token }}" * len(self.bos) + (PLAIN if template == "auto" else BARE)
        if "{{" in template:
            return "data.chat_template", template
        try:
            return f"The chat template {template}", Path(template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"data.chat_template is auto, none, Jinja text or a file of it: {error}") from None

    def portable_template(self, system: str | None, with_repairs: bool) -> str:
        """What makes another program write the text that training saw."""
        repairs = self.template.repairs.jinja if with_repairs else ""
        additions = preamble.additions(self.encoder.escape(system), repairs)
        return preamble.defaults(self.template.arguments) + additions + self.text

    @cached_property
    def fingerprint(self) -> str:
        template = self.tokenizer.chat_template
        day = self.template.today.date() if "strftime_now" in template else None
        settings = (template, day, self.stop_ids, self.bos, self.tokenizer.special_tokens_map)
        return xxhash.xxh3_128_hexdigest((self.encoder.backend.to_str() + repr(settings)).encode())

    def prompt(self, conversation: Conversation) -> list[int]:
        """The context in which the next answer is generated."""
        script = self.template.script(conversation)
        return self.encoder.encode([self.template.render(script, script.messages, prompt=True)])[0]
