"""`python scripts/api.py`: generate docs/api.md from the NumPy docstrings of the library's public names."""

import importlib
import inspect
import re
from pathlib import Path

MODULES = ("earmark.birds", "earmark.birds.released", "earmark.polyphony", "earmark.losses", "earmark.datasets")
OUTPUT_PATH = Path(__file__).parents[1] / "docs/api.md"
SECTIONS = ("Parameters", "Returns")


def format_prose(text: str) -> str:
    """Convert reStructuredText's literals to Markdown's."""
    return text.strip().replace("``", "`")


def format_entries(title: str, text: str) -> list[str]:
    """Convert a section's entries of the form `name : type`, each with an indented description, to list items."""
    items = []
    for entry in re.split(r"\n(?=\S)", text.strip()):
        heading, _, description = entry.partition("\n")
        name = heading.partition(" : ")[0]
        label = f"Returns `{name}`" if title == "Returns" else f"`{name}`"
        description = " ".join(format_prose(description).split())
        items.append(f"- {label}: {description}" if description else f"- {label}")
    return items


def format_docstring(member: object) -> str:
    """Convert a NumPy docstring's summary and `SECTIONS` to Markdown."""
    summary, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(member) or "", flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    items = [item for title in SECTIONS if title in sections for item in format_entries(title, sections[title])]
    return "\n".join([format_prose(summary), "", *items]).rstrip()


def format_signature(name: str, member: object) -> str:
    """Format a call without annotations."""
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
    introduction = "Generated from the docstrings. `help(detect)` also gives the types, the errors and an example."
    return "\n\n".join(["# API reference", introduction, "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_reference(), encoding="utf-8", newline="\n")
