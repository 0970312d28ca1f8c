"""The Modelfile that gives a GGUF file to Ollama."""

from typing import Any

from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.preamble import WORD_JOINER
from qlora_kit.data.tokens import ANCHOR, ESCAPE


def modelfile(chat: ChatFormat, system: str | None, file: str) -> str:
    """Ollama's templates are Go's. This one is pieced together from what the Jinja one writes around each message."""

    def around(*turns: tuple[str, str]) -> list[str]:
        messages: list[Any] = [{"role": role, "content": text} for role, text in turns]
        script = chat.template.script(Conversation(messages, [False] * len(turns)))
        text = chat.template.render(script, script.messages, prompt=True)
        return [_as_go_text(piece) for piece in text.removeprefix(chat.tokenizer.decode(chat.bos)).split(ANCHOR)]

    question, answer = ("user", ANCHOR), ("assistant", ANCHOR)
    before_system, after_system, _ = around(("system", ANCHOR), question)
    opening, after_user, after_answer, prompt = around(
        *[("system", system)] if system else [], question, answer, question
    )
    template = (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{prompt}{{{{ else }}}}{after_user}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
    )
    lines = [f'FROM "./{file}"' if " " in file else f"FROM ./{file}", f'TEMPLATE """{template}"""']
    # SYSTEM has no escapes. A prompt that needs some is left to the template, which has it too.
    if system and _as_go_text(chat.encoder.escape(system)) == system:
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{token}"' for token in chat.tokenizer.convert_ids_to_tokens(chat.stop_ids)]
    return "\n".join([*lines, ""])


def _as_go_text(text: str) -> str:
    """A brace could open an action, and quotes could end the value. Ollama's parser drops what can't be printed."""
    return "".join(
        letter
        if letter == "\n" or (letter.isprintable() and letter not in '{"')
        else f'{{{{ "\\U{ord(letter):08x}" }}}}'
        for letter in text.replace(ESCAPE, WORD_JOINER)
    )
