"""Chat templates. They are Jinja, and expect the settings and the functions that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

from tensorkiln.core.errors import InputError
from tensorkiln.text.packages import gist, require

Message = Mapping[str, Any]


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The conversation, up to where the assistant's next answer starts."""
    for message in messages:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise InputError(f"each message must be a dict with a role and a content, got {message!r}")
    jinja = require("jinja2", "a chat template")
    try:
        variables = {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens}
        return str(_compiled(template).render(variables, messages=messages))
    except (jinja.TemplateError, TypeError) as error:
        raise InputError(f"the model's chat template failed: {gist(error)}") from error


@lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """Marks the assistant's words, which matters only to training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    # The template comes with a download, so it gets no access to Python.
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(template)
