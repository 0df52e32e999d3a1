"""Reads request bodies. msgspec stops at the first fault, so a bad body costs no more than a good one."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from ...configs.sources import suggestion
from ..errors import ApiError, invalid, unsupported
from ..processing.task import IMAGE_MARK, MAX_PARTS, ImagePart, Options, Task

# They cannot change a reply, whatever their value.
BOOKKEEPING = frozenset(
    {"user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "stream_options"}
    | {"inference_geo", "speed", "diagnostics", "user_profile_id", "workspace_id", "storage_routing"}
)
# We have no such features, but these values ask for none.
NEUTRAL: dict[str, Any] = {
    "background": False,
    "best_of": 1,
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "length_penalty": 1,
    "modalities": ["text"],
    "suffix": "",
    "top_logprobs": 0,
    "use_beam_search": False,
    "verbosity": "medium",
}
LONGEST_NEUTRAL = 256
NULL = Raw(b"null")
# Only these fields hold a prompt. The largest of the others are schemas and the list of tools.
PROMPT_FIELDS = {"messages", "prompt", "input", "instructions", "system", "tokens"}
MAX_FIELD_BYTES = 512 << 10
OPTION_GROUPS = {"reasoning", "text", "thinking", "output_config", "structured_outputs", "tool_choice"}


class Body(Options, frozen=True, kw_only=True):
    """What every endpoint that takes a prompt has in common."""

    model: str | None = None
    stream: bool = False

    @abstractmethod
    def task(self) -> Task: ...


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(Struct, frozen=True):
    url: str
    detail: Detail | None = None


class ImageSource(Struct, frozen=True):
    """Anthropic's form, which has one or the other."""

    data: str | None = None
    url: str | None = None


class Part(Struct, frozen=True, gc=False):
    """A part of a message's content, under any of the APIs' names for text and images."""

    TEXT_TYPES: ClassVar = {"text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"}
    IMAGE_TYPES: ClassVar = {"image_url", "input_image", "image"}

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    detail: Detail | None = None
    source: ImageSource | str | None = None

    def image(self, param: str) -> ImagePart:
        url, detail = self.image_url, self.detail
        if isinstance(url, ImageUrl):
            url, detail = url.url, url.detail
        elif isinstance(self.source, ImageSource):
            url = f"data:;base64,{self.source.data}" if self.source.data else self.source.url
        if not url:
            raise invalid(f"A part of type `{self.type}` needs the image's URL or its data", param)
        return ImagePart(url, detail == "low", self.type, param)


Content = str | Annotated[list[Part], Meta(max_length=MAX_PARTS)] | None
S = TypeVar("S", bound=Struct)


def content_of(content: str | Sequence[Part] | None, param: str) -> tuple[str, tuple[ImagePart, ...]]:
    """The text, with a mark for each image, and the images. A line break parts two texts in a row."""
    if content is None or isinstance(content, str):
        return content or "", ()
    pieces, images, separator = [], [], ""
    for part in content:
        if part.type in Part.TEXT_TYPES:
            if part.text is None and part.refusal is None:
                raise invalid("A content part needs `text`, or a `type` other than text", param)
            pieces += [separator, part.text or part.refusal or ""]
            separator = "\n"
        elif part.type in Part.IMAGE_TYPES:
            pieces.append(IMAGE_MARK)
            images.append(part.image(param))
            separator = ""
        else:
            raise unsupported(f"A content part of type `{part.type}`", param)
    return "".join(pieces), tuple(images)


def text_of(content: Content, param: str) -> str:
    text, images = content_of(content, param)
    if images:
        raise unsupported(f"Outside a message, a content part of type `{images[0].type}`", param)
    return text


def decode(body: bytes, kind: type[S]) -> S:
    """A null field counts as absent. A field that we do not know is refused, since it may be meant to matter."""
    known = _field_names(kind)
    try:
        fields = {}
        for name, value in _present(body).items():
            if name in known:
                if len(value) > MAX_FIELD_BYTES and name not in PROMPT_FIELDS:
                    raise invalid(f"`{name}` takes {len(value)} bytes, and the limit is {MAX_FIELD_BYTES}", name)
                fields[name] = _present(value) if name in OPTION_GROUPS and bytes(value).startswith(b"{") else value
            elif name not in BOOKKEEPING and not _is_neutral(name, value):
                message = f"The field `{name}` is not supported{suggestion(name, known)}"
                raise ApiError(400, message, "unsupported_parameter", name)
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\S+)`$|required field `(\w+)`$", str(error))
        raise invalid(str(error).replace("`$.", "`"), place and (place[1] or place[2])) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}", "invalid_json") from None


def _present(fields: bytes | Raw) -> dict[str, Raw]:
    return {name: value for name, value in msgspec.json.decode(fields, type=dict[str, Raw]).items() if value != NULL}


def _is_neutral(name: str, value: Raw) -> bool:
    return name in NEUTRAL and len(value) <= LONGEST_NEUTRAL and msgspec.json.decode(value) == NEUTRAL[name]


@cache
def _field_names(kind: type[Struct]) -> frozenset[str]:
    return frozenset(field.encode_name for field in msgspec.structs.fields(kind))
