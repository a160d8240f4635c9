"""A kernel's arguments by name. They are declared once, in its `struct Args`, whose layout is read from the source."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "float": "f", "TensorMap": "128s"}
_MEMBERS = re.compile(r"^  (?:const )?(\w+)(?:<.*>)?(\*?) ([\w, *]+);", re.MULTILINE)


class Field(NamedTuple):
    offset: int
    code: str  # as `struct` has it
    names: tuple[str, ...] = ()  # an enum's


class Struct:
    """A struct's scalar members by their paths, such as "routing.ids.data", at the offsets that C++ gives them."""

    def __init__(self, source: str, name: str) -> None:
        self.fields: dict[str, Field] = {}
        self.size, self.alignment = 0, 1
        if name in _SCALARS or name == "*":
            self._become(Field(0, _SCALARS.get(name, "Q")))
        elif enum := re.search(rf"^enum {name} {{(.*?)}};", source, re.MULTILINE | re.DOTALL):
            self._become(Field(0, "i", tuple(re.findall(r"\w+", enum[1]))))
        else:
            (body,) = re.findall(rf"struct {name} {{$(.*?)^}};", source, re.MULTILINE | re.DOTALL)
            for kind, star, members in _MEMBERS.findall(body):
                for member in members.split(", "):
                    self._append(member.lstrip("*"), Struct(source, "*" if star or "*" in member else kind))
            self.size += -self.size % self.alignment

    def _become(self, scalar: Field) -> None:
        self.fields[""], self.size = scalar, struct.calcsize(scalar.code)
        self.alignment = min(self.size, 64)

    def _append(self, name: str, member: Struct) -> None:
        start = self.size + -self.size % member.alignment
        for path, field in member.fields.items():
            self.fields[f"{name}.{path}".rstrip(".")] = field._replace(offset=start + field.offset)
        self.size, self.alignment = start + member.size, max(self.alignment, member.alignment)

    def write(self, packed: Any, path: str, value: Any) -> None:
        offset, code, names = self.fields[path]
        struct.pack_into(code, packed, offset, names.index(value) if names else value)


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value's path. A nested struct is given as a dict, and what is None or left out stays zero."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value
