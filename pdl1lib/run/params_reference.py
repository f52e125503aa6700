"""Writes docs/parameters.md from the schema: `make docs`."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from pdl1lib.params.base import iterate_fields
from pdl1lib.run.params_files import MAX_EXTENDS_FILES
from pdl1lib.run.schema import Params
from pdl1lib.run.yaml_reader import MAX_BYTES, MAX_DEPTH, MAX_KEYS, MAX_VALUES

INTRODUCTION = f"""# Parameters

`make docs` writes this page from the schema.

A params file is YAML. Paths are relative to the file that names them. `extends: other.yaml` starts from another
file's values, except its `name` and `out`. `pdl1 run FILE -p milts.epochs 5` overrides one value, with paths
relative to the current directory. In a notebook, set it in the parameters cell (`milts = {{"epochs": 5}}`), with paths
relative to the directory that contains `notebooks/`. An unknown key stops the run before any work.
Each `external` cohort takes a `name` and the keys from `slides` to `where`.

A params file or `-p` value is limited to {MAX_BYTES // 2**20} MB, {MAX_KEYS:,} keys, {MAX_VALUES:,} values and \
{MAX_DEPTH} levels of nesting, with each YAML alias
counted in full. An `extends` chain is limited to {MAX_EXTENDS_FILES} files.
"""


def render_reference() -> str:
    sections: dict[str, list[str]] = {}
    for name, field in iterate_fields(Params):
        default = field.get_default(call_default_factory=True)
        section = name.partition(".")[0] if "." in name else "Study"
        if section == "external":
            continue
        is_empty = default is None or default in ([], {}) or isinstance(default, BaseModel)
        default_text = "" if is_empty else f"`{json.dumps(to_jsonable_python(default)).replace(chr(34), '')}`"
        choices = ", ".join(f"`{choice}`" for choice in _iterate_choices(field.annotation))
        description = " ".join((field.description or "").split()) + (f" Choices: {choices}." if choices else "")
        sections.setdefault(section, []).append(f"| `{name}` | {default_text} | {description} |\n")
    header = "| Key | Default | Meaning |\n| --- | --- | --- |\n"
    return INTRODUCTION + "".join(f"\n## {title}\n\n{header}{''.join(rows)}" for title, rows in sections.items())


def _iterate_choices(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal:
            yield argument
        else:
            yield from _iterate_choices(argument)


if __name__ == "__main__":
    print(render_reference(), end="")
