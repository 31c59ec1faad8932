"""A tool is a struct: its fields are the arguments, and its docstring is what the model reads."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from pgfs.api.handle import WorkspaceHandle
from pgfs.errors import UsageError

_REFS = (
    'A ref is a savepoint, a branch, "now", a version (v123), step:42 (just after it), step:42^ (just before it), '
    'task:3 and task:3^ likewise, or a time ("10m ago", "14:03"). BRANCH@REF is a ref on another branch.'
)

Offset = Annotated[int, Meta(ge=0, description="How many entries to skip.")]
Limit = Annotated[int, Meta(ge=1, description="The most entries to return.")]
DryRun = Annotated[bool, Meta(description="List what would change, and change nothing.")]

_LARGEST_NUMBER = 1 << 60


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    access: ClassVar[Literal["reads", "adds", "rewrites"]] = "reads"
    explains_refs: ClassVar[bool] = False

    def run(self, workspace: WorkspaceHandle) -> str:
        raise NotImplementedError

    @classmethod
    def called(cls) -> str:
        return re.sub(r"\B(?=[A-Z])", "_", cls.__name__.removesuffix("Tool")).lower()

    @classmethod
    def description(cls) -> str:
        return " ".join([*(cls.__doc__ or "").split(), *[_REFS] * cls.explains_refs])

    @classmethod
    def schema(cls) -> dict[str, Any]:
        """Flat, with one type for each argument: not every model's API takes $ref or anyOf."""
        full = msgspec.json.schema(cls)["$defs"][cls.__name__]
        properties = {name: _plain(field) for name, field in full["properties"].items()}
        return {"type": "object", "properties": properties, "required": full["required"], "additionalProperties": False}

    @classmethod
    def parse(cls, arguments: Mapping[str, object]) -> Self:
        """Models write null for an argument that they mean to leave out."""
        hint = f"{cls.called()} takes {', '.join(cls.__struct_fields__)}"
        given = {name: value for name, value in arguments.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, int) and value > _LARGEST_NUMBER:
                raise UsageError(f"The arguments are wrong: `{name}` is too large.", hint)
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"The arguments are wrong: {str(error).replace('$.', '')}.", hint) from None


def _plain(field: dict[str, Any]) -> dict[str, Any]:
    choices = [choice for choice in field.get("anyOf", ()) if choice != {"type": "null"}]
    merged = {key: value for part in (*choices, field) for key, value in part.items()}
    if "enum" in merged:
        merged |= {"type": "string", "enum": [value for value in merged["enum"] if value is not None]}
    return {key: value for key, value in merged.items() if key != "anyOf" and value not in (None, [], ())}
