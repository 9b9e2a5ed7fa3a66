"""`python scripts/api.py`: generate docs/api.md from the NumPy docstrings of the library's public names."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

MODULES = ("earmark.birds", "earmark.birds.released", "earmark.polyphony", "earmark.losses", "earmark.datasets")
OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
LIST_SECTIONS = ("Parameters", "Returns", "Attributes", "Raises")


def format_prose(text: str) -> str:
    """Convert reStructuredText's literals to Markdown's."""
    return text.strip().replace("``", "`")


def format_list(text: str) -> str:
    """Convert entries of the form `name : type`, each with an indented description, to a Markdown list."""
    items = []
    for entry in re.split(r"\n(?=\S)", text.strip()):
        heading, _, description = entry.partition("\n")
        name, _, type_name = heading.partition(" : ")
        label = f"`{name}` ({type_name})" if type_name else f"`{name}`"
        description = format_prose(textwrap.dedent(description))
        items.append(f"- {label}: {description}".replace("\n", "\n  ") if description else f"- {label}")
    return "\n".join(items)


def format_section(title: str, text: str) -> str:
    """Convert one section of a docstring."""
    if title == "Examples":
        paragraphs = text.strip().split("\n\n")
        blocks = [f"```pycon\n{part}\n```" if part.startswith(">>>") else format_prose(part) for part in paragraphs]
        return "\n\n".join(["**Examples**", *blocks])
    return f"**{title}**\n\n{format_list(text) if title in LIST_SECTIONS else format_prose(text)}"


def format_docstring(member: object) -> str:
    """Convert a NumPy docstring to Markdown."""
    summary, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(member) or "", flags=re.MULTILINE)
    sections = [format_section(title, text) for title, text in zip(parts[::2], parts[1::2], strict=True)]
    return "\n\n".join([format_prose(summary), *sections])


def format_signature(name: str, member: object) -> str:
    """Format a call without annotations, as the docstring gives the types."""
    if not inspect.isfunction(member):
        return f"class {name}"
    parameters = inspect.signature(member).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"{name}{signature}"


def generate_reference() -> str:
    """Generate the whole page: an index, then each module's public names."""
    index = ["| Module | Names |", "|---|---|"]
    sections = []
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        index.append(f"| `{module_name}` | {links} |")
        sections += [f"## `{module_name}`", format_docstring(module)]
        for name in names:
            member = getattr(module, name)
            signature = format_signature(f"{module_name}.{name}", member)
            sections += [f"### `{name}`", f"```python\n{signature}\n```", format_docstring(member)]
    introduction = "Generated from the docstrings by `python scripts/api.py`. Each example runs as a doctest."
    return "\n\n".join(["# API reference", introduction, "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8", newline="\n")
