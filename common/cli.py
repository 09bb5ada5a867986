"""The command line: shared flags, their valid ranges, the paper preset, and one-line errors."""

import inspect
import json
import keyword
import math
import re
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, make_dataclass
from decimal import Decimal
from pathlib import Path
from types import UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    get_args,
    get_origin,
    get_type_hints,
)

from common.errors import CleanailError, ConfigError, SignalInterrupt
from common.run.checkpoint import load_config

import numpy as np
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

# These change no result.
BOOKKEEPING_FLAGS = {"device", "compile", "run_dir", "resume"}
BOOKKEEPING_FLAGS |= {"track", "wandb_project_name", "wandb_entity"}
# These can change on --resume too. `Run` checks that --demos still names the same data.
RESUMABLE_FLAGS = {"total_timesteps", "eval_episodes", "demos"}
RESUMABLE_FLAGS |= {"stop_after", "patience", "target_return"}
RESUMABLE_FLAGS |= {"candidates", "demo_repeat_prob", "tie_margin"}  # used only after training


class Range(NamedTuple):
    """The valid values of a flag, as in `gamma: Annotated[float, Range(0, 1)]`."""

    low: float = -math.inf
    high: float = math.inf
    exclude_low: bool = False


class Paper(NamedTuple):
    """The value of a flag under --preset paper."""

    value: Any


POSITIVE = Range(0, exclude_low=True)


@dataclass
class RunArgs:
    """The flags of every run. A field that is not passed follows `resume`, then `preset`."""

    DOMAIN: ClassVar[Literal["atari", "babyai"]]

    exp_name: str = ""
    env_id: str = ""
    total_timesteps: int = 1
    seed: Annotated[int, Range(0)] = 1
    """seed of the experiment"""
    device: str = "auto"
    """a torch device; auto is CUDA if available, else the CPU"""
    track: bool = False
    """also log to Weights & Biases (needs `pip install wandb`)"""
    wandb_project_name: str = "cleanail"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team"""
    run_dir: str | None = None
    """a new directory for the run's files (default: runs/<env>__<exp>__<seed>__<time>)"""
    resume: str | None = None
    """the directory of a run to continue, with the flags that it was started with"""

    def __new__(cls, **explicit_flags: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["explicit_flags"] = explicit_flags  # consumed by __post_init__
        return args

    def __post_init__(self) -> None:
        explicit_flags = vars(self).pop("explicit_flags")
        saved_flags = load_saved_flags(type(self), self.resume) if self.resume else {}
        if (saved_flags | explicit_flags).get("preset") == "paper":
            vars(self).update(get_paper_preset(type(self)))
        vars(self).update(saved_flags | explicit_flags)
        self.validate_flags()

    def validate_flags(self) -> None:
        """Raise ConfigError on an invalid value. A script extends this to relate several flags."""
        validate_fields(self)
        preset = get_paper_preset(type(self)) if vars(self).get("preset") == "paper" else {}
        if preset and all(getattr(self, name) != value for name, value in preset.items()):
            raise ConfigError('preset is "paper", but no flag has its value: pass it to Args()')
        if self.resume and self.run_dir:
            raise ConfigError("--resume continues in its own directory: omit --run-dir")
        saved_flags = load_saved_flags(type(self), self.resume) if self.resume else {}
        for name in saved_flags.keys() - BOOKKEEPING_FLAGS - RESUMABLE_FLAGS:
            if format_value(value := getattr(self, name)) != format_value(saved_flags[name]):
                change = f"{format_flag(name)} from {saved_flags[name]} to {value}"
                raise ConfigError(f"--resume cannot change {change}")


def get_field_types(cls: type) -> dict[str, tuple[Any, ...]]:
    """Each field's type, followed by its `Range` and `Paper` annotations."""
    hints = get_type_hints(cls, include_extras=True)
    field_hints = {field.name: hints[field.name] for field in fields(cls)}
    return {n: get_args(h) if get_origin(h) is Annotated else (h,) for n, h in field_hints.items()}


def get_paper_preset(cls: type) -> dict[str, Any]:
    items = get_field_types(cls).items()
    return {name: x.value for name, metadata in items for x in metadata if isinstance(x, Paper)}


def check_range(name: str, value: float, valid: Range) -> None:
    low, high, exclude_low = valid
    if not (low <= value <= high and abs(value) < math.inf) or (exclude_low and value == low):
        expected = f"{'(' if exclude_low else '['}{low:,}, {high:,}]".replace("inf]", "inf)")
        raise ConfigError(f"{format_flag(name)} is {value}; expected a value in {expected}")


def validate_fields(args: Any) -> None:
    """Check ranges and choices, and convert NumPy scalars and JSON values to the fields' types."""
    for name, (field_type, *metadata) in get_field_types(type(args)).items():
        value = getattr(args, name)
        value = value.item() if isinstance(value, np.generic) else value
        types = get_args(field_type) if get_origin(field_type) is UnionType else (field_type,)
        if isinstance(value, int | float):
            check_range(name, value, next((x for x in metadata if isinstance(x, Range)), Range()))
        if isinstance(value, Path | str) and {Path, str} & set(types):
            value = str(value) if str in types else Path(value)
        if isinstance(value, list) and get_origin(field_type) is tuple:
            value = tuple(value)
        if isinstance(value, float) and int in types and value.is_integer():
            value = int(value)
        if get_origin(field_type) is Literal and value not in (choices := get_args(field_type)):
            raise ConfigError(f"{format_flag(name)} is {value!r}; expected one of {choices}")
        if types[0] in (int, bool) and not isinstance(value, types):
            raise ConfigError(f"{format_flag(name)} is {value!r}; expected {types[0].__name__}")
        setattr(args, name, value)


def get_script_path(cls: type) -> Path:
    """The file that defines this `Args` class."""
    return Path(getattr(sys.modules[cls.__module__], "__file__", "interactive"))


def load_saved_flags(cls: type, run_directory: str) -> dict[str, Any]:
    config, script_name = load_config(Path(run_directory)), get_script_path(cls).stem
    if config["script"] != script_name:
        raise ConfigError(f"{run_directory} is a run of {config['script']}, not of {script_name}")
    for name in config["args"].keys() - get_field_types(cls).keys():
        raise ConfigError(f"{run_directory} used {format_flag(name)}, which {script_name} lacks")
    return config["args"]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_value(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def build_argv(flags: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that set these flags."""
    argv = []
    for name, value in flags.items():
        if isinstance(value, bool):
            argv.append(format_flag(name if value else f"no_{name}"))
        else:
            argv += [format_flag(name), *format_value(value)]
    return argv


def get_non_default_args(flags: Mapping[str, Any], defaults: RunArgs) -> dict[str, Any]:
    """The flags that can change a result and differ from `defaults`."""
    default_flags = json.loads(
        json.dumps(asdict(defaults), default=str)
    )  # as config.json holds them
    changed = {name: value for name, value in flags.items() if value != default_flags.get(name)}
    return {name: value for name, value in changed.items() if name not in BOOKKEEPING_FLAGS}


def parse_int(text: str) -> int:
    """Parse 1000000, 1_000_000 or 1e6."""
    if not float(text).is_integer():
        raise ConfigError(f"{text} is not an integer")
    return int(Decimal(text))


INT_PARSER_REGISTRY = ConstructorRegistry()


@INT_PARSER_REGISTRY.primitive_rule
def _get_int_parser(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda argv: parse_int(argv[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=format_value,
    )


def parse_flags(defaults: RunArgs, description: str | None, argv: list[str] | None) -> Any:
    """Parse with tyro. A `# Topic` comment in `Args` starts a group of flags in --help."""
    cls, topics, docstrings = type(defaults), {}, {}
    for base in reversed(cls.__mro__[:-1]):
        topic = "run"
        pattern = r'^    # (.+)|^    (\w+): .+(?:\n    """((?s:.+?))""")?'
        for comment, name, docstring in re.findall(pattern, inspect.getsource(base), re.MULTILINE):
            title = re.sub(r"\W+", "_", comment.lower()).strip("_")
            topic = title if title.isidentifier() and not keyword.iskeyword(title) else topic
            topics[name], docstrings[name] = topic, " ".join(docstring.split())
    groups, preset = defaultdict(list), get_paper_preset(cls)
    for name, (field_type, *_) in get_field_types(cls).items():
        help_text = docstrings.get(name, "") + (
            f" (paper: {preset[name]})" if name in preset else ""
        )
        annotation = Annotated[field_type, tyro.conf.arg(help=help_text, prefix_name=False)]  # type: ignore[valid-type]
        groups[topics.get(name, "run")].append((name, annotation))
    group_values = {
        topic: make_dataclass("Group", items)(*(getattr(defaults, name) for name, _ in items))
        for topic, items in groups.items()
    }
    root = make_dataclass("Root", [(topic, type(group)) for topic, group in group_values.items()])
    options: dict[str, Any] = {"args": argv, "registry": INT_PARSER_REGISTRY}
    parsed = tyro.cli(root, default=root(**group_values), description=description, **options)
    return {name: value for group in vars(parsed).values() for name, value in vars(group).items()}


def parse_args[T: RunArgs](
    cls: type[T], description: str | None = None, argv: list[str] | None = None
) -> T:
    """An explicit flag overrides a resumed run's, which overrides the preset's and the default."""
    flags = parse_flags(cls(), description, argv)
    if flags["resume"]:
        flags = parse_flags(cls(resume=flags["resume"]), description, argv)
    elif flags.get("preset") == "paper":
        flags = parse_flags(cls(preset="paper"), description, argv)  # type: ignore[call-arg]
    return cls(**flags)


def raise_signal_interrupt(signal_number: int, _frame: object) -> None:
    raise SignalInterrupt(signal_number)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """For `main` only: end the process with one line on an expected error or on a signal."""
    sigterm_handler = signal.signal(signal.SIGTERM, raise_signal_interrupt)
    # TensorBoard's writer thread passes its OSError to the main thread, which reports it.
    print_traceback = threading.excepthook
    threading.excepthook = lambda e: isinstance(e.exc_value, OSError) or print_traceback(e)
    try:
        yield
    except (CleanailError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("allocate|out of memory", str(error)):
            raise  # PyTorch has no exception class for a failed allocation on the CPU
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory'}")
    except KeyboardInterrupt as interrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(128 + (interrupt.args or [signal.SIGINT])[0])
    finally:
        signal.signal(signal.SIGTERM, sigterm_handler)
        threading.excepthook = print_traceback
