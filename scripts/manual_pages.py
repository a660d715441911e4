"""Write docs/event-codes.md, docs/api.md and docs/patches.md from the source. A test fails if one is out of date."""

import ast
import dataclasses
import importlib.util
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import devicesafe
from devicesafe import testing
from devicesafe._core.events import LEVELS, explanations
from devicesafe._core.trainers.callback import CallbackBase

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/manual_pages.py. Edit {}, not this page. -->"
CODES_HEAD = f"""# Event codes

{NOTE.format("src/devicesafe/_core/events/explanations.toml")}

Each message ends with its code in brackets, and `devicesafe explain CODE` prints its entry from this page. A released
code keeps its name. [Reading a run](events.md) explains the kinds by which they are grouped.
"""
API_HEAD = f"""# API reference

{NOTE.format("the docstrings")}

These are all the public names. `**options` are the [options](options.md), as keywords. Each command has a `--help`.
"""
PATCHES_HEAD = f"""# Patches

{NOTE.format("each `Patch` in the source")}

This is all that devicesafe changes in other libraries and in the process. Each is undone when its last user leaves.
With `checks=[]` only the core's are made, and those in torch only during a metric's call or while a step
on an accelerator is watched for refusals.

| Of | What is patched | While | Why |
|---|---|---|---|
"""
PATCHES_TAIL = """
Three things last longer. A wrapped metric, and a Composer or Hugging Face trainer, keep their subclass, which pickles
as the stock class. A captured graph stays in Dynamo's cache, and passes calls straight on. And a kernel is never
destroyed: it passes calls on while another thread may be running ops. Before torch 2.9, one above autograd always does.

Importing devicesafe patches nothing. It registers handlers for `fork` and for exit, which keep its locks and its log
whole. Each wrapped class is registered with `multiprocessing`, so that a metric stays wrapped in a child process.
"""


class Declaration(NamedTuple):
    owner: str
    what: str
    when: str
    why: str
    targets: tuple[str, ...] = ()


def patch_declarations() -> list[Declaration]:
    """Read them from the source, since no one environment can import every trainer."""
    package, found = Path(devicesafe.__file__).parent, []
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package).parts
        owner = {"_checks": f"`{parts[1 % len(parts)]}`", "_tools": "a tool"}.get(parts[0], "the core")
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if "= Patch(" in source else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Patch":
                found.append(Declaration(owner, **{each.arg: ast.literal_eval(each.value) for each in node.keywords}))
    return sorted(found, key=lambda each: (each.owner != "the core", each.owner))


def patches_page() -> str:
    rows = (f"| {each.owner} | {each.what} | {each.when} | {each.why} |\n" for each in patch_declarations())
    return PATCHES_HEAD + "".join(rows) + PATCHES_TAIL


def codes_page() -> str:
    parts = [CODES_HEAD]
    for kind in LEVELS:
        parts.append(f"## Kind: {kind}\n")
        for each in explanations.by_code().values():
            if each.kind == kind:
                parts.append(f"### {each.code}\n\n**{each.title}.** {each.meaning}\n\nTo do: {each.action}\n")
    return "\n".join(parts)


def signature(member: object) -> str:
    """Write a signature without its annotations, which name private types."""
    parameters = inspect.signature(member).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "unknown")]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def markdown(docstring: str) -> str:
    paragraphs = inspect.cleandoc(docstring).split("\n\n")
    blocks = []
    for paragraph in paragraphs:
        if paragraph.startswith(">>>"):
            blocks.append(f"```pycon\n{paragraph}\n```")
        elif not paragraph.startswith("Args:"):  # the page of options has those
            blocks.append(paragraph)
    return "\n\n".join(blocks)


def entry(name: str, member: object) -> str:
    is_callable = inspect.isfunction(member) or member is devicesafe.Config
    parts = [f"### {name}"]
    if is_callable:
        parts.append(f"`{name.rpartition('.')[2]}{signature(member)}`")
    parts.append(markdown(member.__doc__))
    if inspect.isclass(member) and member.__module__.startswith("devicesafe._"):
        parts += members(member)
    return "\n\n".join(parts) + "\n"


def members(cls: type) -> list[str]:
    lines = []
    if dataclasses.is_dataclass(cls):
        lines.append(f"- Fields: {', '.join(f'`{field.name}`' for field in dataclasses.fields(cls))}.")
    for name, member in inspect.getmembers(cls):
        is_ours = isinstance(member, property) or str(getattr(member, "__module__", "")).startswith("devicesafe")
        if not name.startswith("_") and is_ours and member.__doc__:
            called = "" if isinstance(member, property) else signature(member)
            lines.append(f"- `{name}{called}`: {' '.join(member.__doc__.split())}")
    return ["\n".join(lines)] if lines else []


def callback(trainer: str) -> str:
    """Read a callback's docstring from its source, since no one environment has every trainer."""
    source = Path(importlib.util.find_spec(f"devicesafe.{trainer}").origin).read_text(encoding="utf-8")
    docstring = re.search(r'class DeviceSafe\(.*?"""(.*?)"""', source, re.S)[1]
    return f"### devicesafe.{trainer}.DeviceSafe\n\n{markdown(docstring)}\n"


def api_page() -> str:
    parts = [API_HEAD, "## Callbacks\n", f"`DeviceSafe{signature(CallbackBase.__init__)}`\n"]
    parts.append(f"{markdown(CallbackBase.__doc__)}\n")
    parts += map(callback, ("lightning", "composer", "transformers"))
    for title, is_wanted in (("Functions", inspect.isfunction), ("Classes", inspect.isclass)):
        parts.append(f"## {title}\n")
        public = {name: getattr(devicesafe, name) for name in devicesafe.__all__}
        parts += [entry(f"devicesafe.{name}", member) for name, member in public.items() if is_wanted(member)]
    parts.append("## Testing\n")
    parts += [entry(f"devicesafe.testing.{name}", getattr(testing, name)) for name in testing.__all__]
    return "\n".join(parts)


PAGES = {DOCS / "event-codes.md": codes_page, DOCS / "api.md": api_page, DOCS / "patches.md": patches_page}

if __name__ == "__main__":
    for path, write in PAGES.items():
        path.write_text(write(), encoding="utf-8")
