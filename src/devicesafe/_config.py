"""Options: their names and values, and the places that they are read from."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from devicesafe import _toml
from devicesafe._errors import InputError, suggest

if TYPE_CHECKING:
    from typing_extensions import Unpack

CHOICES = {
    "fallback": ("auto", "always", "never"),
    "metric_dtype": ("float32", "float64", "keep"),
    "on_fault": ("repair", "warn", "raise"),
    "audit": ("auto", "always", "never"),
}
_DEFAULTS: dict[str, Any] = {
    **{name: choices[0] for name, choices in CHOICES.items()},
    "audit_budget": 0.02,
    "ignore": (),
    "catalog": (),
    "log_file": None,
}
_HELP = {
    "fallback": "when metrics go to the CPU",
    "metric_dtype": "the least precision of metric arithmetic and states",
    "on_fault": "what to do about a model or optimizer op that is known or shown to be wrong",
    "audit": "check real calls against the CPU: on accelerators, on the CPU too, or not at all",
    "audit_budget": "share of wall time for those checks, from 0 to 1",
    "ignore": "catalogue ids, op names and metric paths to leave alone (repeat, or separate with commas)",
    "catalog": "your own rule files (repeat, or separate with commas)",
    "log_file": "write events to this file as JSON Lines",
}
_PREFIX = "DEVICESAFE_"
CACHE_VARIABLE = "DEVICESAFE_CACHE_DIR"
_SWITCH = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
    "": None,
}


class Options(TypedDict, total=False):
    """The keywords that `Config`, `wrap` and the callbacks accept. None means "not given"."""

    fallback: str | None
    metric_dtype: str | None
    on_fault: str | None
    audit: str | None
    audit_budget: float | None
    ignore: str | Sequence[str] | None
    catalog: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    log_file: str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """A frozen set of options.

    An option that is not given comes from `DEVICESAFE_<NAME>`, then from `[tool.devicesafe]` in the nearest
    `pyproject.toml`, then from its default. Both are read when the Config is made.

    >>> Config(fallback="never").fallback
    'never'
    """

    fallback: str
    metric_dtype: str
    on_fault: str
    audit: str
    audit_budget: float
    ignore: tuple[str, ...]
    catalog: tuple[str, ...]
    log_file: str | None

    def __init__(self, **options: Unpack[Options]) -> None:
        values = _checked(options, "keyword")
        if len(values) < len(_DEFAULTS) and switch() is not False:
            values = {**_from_pyproject(), **_from_environment(), **values}
        for name, default in _DEFAULTS.items():
            object.__setattr__(self, name, values.get(name, default))

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a `--devicesafe-<name>` flag for each option, and return the parser."""
        add_flags(parser, prefixes=("--devicesafe-",))
        return parser

    @classmethod
    def from_args(cls, args: argparse.Namespace, **options: Unpack[Options]) -> Config:
        """The Config for flags parsed after `add_arguments`. Keywords overrule flags."""
        flags = {name: getattr(args, f"devicesafe_{name}", None) for name in _DEFAULTS}
        return cls(**{**_checked(flags, "command line"), **_checked(options, "keyword")})


def add_flags(parser: argparse.ArgumentParser, prefixes: tuple[str, ...]) -> None:
    group = parser.add_argument_group("devicesafe")
    for name, text in _HELP.items():
        group.add_argument(
            *(prefix + name.replace("_", "-") for prefix in prefixes),
            dest=f"devicesafe_{name}",
            type=_flag_type(name),
            action="extend" if name in ("ignore", "catalog") else "store",
            metavar="{" + ",".join(CHOICES[name]) + "}" if name in CHOICES else name.upper(),
            help=f"{text} (default: {_DEFAULTS[name] or 'none'})",
        )


def as_variables(config: Config) -> dict[str, str]:
    """The environment that gives `config` to a child process, whatever folder that works in."""
    values = dataclasses.asdict(config) | {
        "ignore": ",".join(config.ignore),
        "catalog": os.pathsep.join(map(os.path.abspath, config.catalog)),
        "log_file": os.path.abspath(config.log_file) if config.log_file else "",
    }
    return {_PREFIX + name.upper(): str(value) for name, value in values.items()}


def resolve(config: Config | Mapping[str, Any] | None, options: Mapping[str, Any]) -> Config:
    """The Config for a call of the form `f(config=None, **options)`."""
    given = _checked(options, "keyword")
    if isinstance(config, Config):
        base = dataclasses.asdict(config)
        merged = object.__new__(Config)
        merged.__dict__.update({**base, **given})
        return merged if given else config
    if isinstance(config, Mapping):
        return Config(**{**_checked(config, "config"), **given})
    if config is not None:
        raise InputError(f"config must be a devicesafe.Config, a mapping or None, not {type(config).__name__}.")
    return Config(**given)


def switch() -> bool | None:
    """What the `DEVICESAFE` variable says: on, off, or nothing."""
    text = os.environ.get("DEVICESAFE", "")
    try:
        return _SWITCH[text.strip().lower()]
    except KeyError:
        raise InputError(
            f"environment: DEVICESAFE={text!r} is not valid. Choose from: 1, true, yes, on; 0, false, no, off."
        ) from None


def cache_dir() -> Path:
    """Where probe results and the simulated device's build are kept."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "devicesafe"


def _checked(values: Mapping[str, Any], source: str, base: Path | None = None) -> dict[str, Any]:
    for name in values:
        if name not in _DEFAULTS:
            raise InputError(
                f"{source}: unknown option {name!r}.{suggest(name, _DEFAULTS)} Options: {', '.join(_DEFAULTS)}."
            )
    return {name: _value(name, raw, f"{source}: {name}", base) for name, raw in values.items() if raw is not None}


def _value(name: str, raw: Any, where: str, base: Path | None = None) -> Any:
    if name in CHOICES:
        word = str(raw).strip().lower().removeprefix("torch.")
        if word not in CHOICES[name]:
            raise InputError(f"{where}={raw!r} is not valid. Choose from: {', '.join(CHOICES[name])}.")
        return word
    if name == "audit_budget":
        try:
            share = float(raw)
        except (TypeError, ValueError, OverflowError):
            share = -1.0
        if isinstance(raw, bool) or not 0 <= share <= 1:
            raise InputError(f"{where}={raw!r} is not valid. Give a share of wall time from 0 to 1, such as 0.02.")
        return share
    if name == "log_file":
        if not isinstance(raw, (str, os.PathLike)):
            raise InputError(f"{where}={raw!r} is not valid. Give the path of a file.")
        return _path(raw, base) if os.fspath(raw) else None
    items = _items(raw, where, "," + os.pathsep if name == "catalog" else ",")
    return tuple(_path(item, base) for item in items) if name == "catalog" else items


def _items(raw: Any, where: str, separators: str) -> tuple[str, ...]:
    if isinstance(raw, str):
        raw = [raw] if os.path.isfile(raw) else re.split(f"[{separators}]", raw)
    elif isinstance(raw, os.PathLike):
        raw = [raw]
    items: list[Any] = list(raw) if isinstance(raw, Iterable) and not isinstance(raw, Mapping) else [None]
    if not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise InputError(f"{where}={raw!r} is not valid. Give a string or a list of strings.")
    return tuple(text for item in items if (text := os.fspath(item).strip()))


def _path(raw: str | os.PathLike[str], base: Path | None) -> str:
    path = os.path.expanduser(raw)
    return os.path.join(base, path) if base else path


def _flag_type(name: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return _value(name, text, name)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _from_environment() -> dict[str, Any]:
    variables = {_PREFIX + name.upper(): name for name in _DEFAULTS}
    values = {}
    for key, text in os.environ.items():
        if not key.upper().startswith(_PREFIX) or key == CACHE_VARIABLE:
            continue
        if key.upper() not in variables:
            raise InputError(
                f"environment: unknown variable {key!r}.{suggest(key.upper(), variables)} "
                f"Variables: {', '.join([*variables, CACHE_VARIABLE])}."
            )
        if text.strip():
            name = variables[key.upper()]
            values[name] = _value(name, text, f"environment: {key}")
    return values


def _from_pyproject() -> dict[str, Any]:
    try:
        here = Path.cwd()
    except OSError:
        return {}
    path = next((p for folder in (here, *here.parents) if os.path.isfile(p := folder / "pyproject.toml")), None)
    if path is None:
        return {}
    try:
        document = _toml.parse(_toml.read_text(path), path)
    except InputError:
        # A fault in somebody's project file is ours to report only if it may hide our options.
        if os.access(path, os.R_OK) and b"devicesafe" in path.read_bytes().lower().replace(b"\0", b""):
            raise
        return {}
    table: Any = document
    for key in ("tool", "devicesafe"):
        found = [value for name, value in table.items() if name.lower() == key and value != {}]
        if not all(isinstance(value, dict) for value in found):
            raise InputError(f"{path}: [tool.devicesafe] must be a table of options: {', '.join(_DEFAULTS)}.")
        table = {name: item for value in found for name, item in value.items()}
    source = f"{path} [tool.devicesafe]"
    return _checked(_toml.fold_keys(table, source), source, path.parent)
