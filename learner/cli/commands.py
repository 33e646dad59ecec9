"""The `cohort` command. Heavy imports wait until a command has read its config."""

import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from learner.import_conflicts import refuse_import_conflicts

if TYPE_CHECKING:
    from learner.cli.terminal import Terminal


class _UsageError(click.ClickException):
    exit_code = 2


@click.group()
def main() -> None:
    """Train language and vision-language models with GRPO."""


def _command(function: Callable[..., None]) -> click.Command:
    """Registers a command. Bad input exits with one message and status 2, other errors with 1."""

    @main.command(function.__name__.rstrip("_"))
    @click.option("-v", "--verbose", is_flag=True, help="Show libraries' output and tracebacks.")
    @wraps(function)
    def run(verbose: bool, **arguments: Any) -> None:
        refuse_import_conflicts(_UsageError)
        from learner.cli.terminal import Terminal
        from rewards.base.errors import InputError
        from rewards.base.secret_masker import hidden

        terminal = Terminal(verbose)
        try:
            function(terminal, **arguments)
        except KeyboardInterrupt:
            terminal.write("Stopped.", error=True)
            sys.exit(130)
        except Exception as error:
            mistake = isinstance(error, InputError)
            if verbose or terminal.log or not mistake:
                print(hidden(traceback.format_exc()), file=sys.stderr)
            terminal.write(f"{'Error' if mistake else type(error).__name__}: {error}", error=True)
            if terminal.log and not mistake:
                terminal.write(f"The traceback is in {terminal.log}", error=True)
            sys.exit(2 if mistake else 1)

    return run


_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def _with_config(function: Callable[..., None]) -> click.Command:
    return _command(click.argument("config", type=click.Path(path_type=Path))(_overrides(function)))


def _read_config(config: Path, overrides: tuple[str, ...]) -> dict[str, Any]:
    from learner.settings import config_files
    from learner.settings.validation import Settings
    from learner.storage.configs import read_config
    from rewards.base.output_masking import mask_secrets
    from rewards.base.secret_masker import known

    values = read_config(config) | config_files.read_arguments(overrides)
    config_files.refuse_placeholders(values)
    Settings.parse(values)
    mask_secrets(known())
    return values


@_with_config
def train(terminal: "Terminal", config: Path, overrides: tuple[str, ...]) -> None:
    """Train, or go on with the run that output_dir holds."""
    values = _read_config(config, overrides)
    values["output_dir"] = values.get("output_dir") or str(Path("runs", config.stem).absolute())
    terminal.redirect_output(Path(values["output_dir"], "logs"))
    from learner.cli import train_command

    train_command.train(terminal, values)


@_with_config
def check(terminal: "Terminal", config: Path, overrides: tuple[str, ...]) -> None:
    """Check config, data and rewards, without loading weights."""
    values = _read_config(config, overrides)
    from learner.cli.check import findings

    for line in findings(values):
        terminal.write(line)


@_with_config
def eval(terminal: "Terminal", config: Path, overrides: tuple[str, ...]) -> None:
    """Print the reward and pass@k on eval_dataset, of model_id or of a run's model."""
    from learner.settings.config_files import read_arguments
    from learner.storage.configs import read_config

    given = read_arguments(overrides)
    if not config.is_dir():
        _read_config(config, overrides)
    terminal.redirect_output(Path(tempfile.mkdtemp(prefix="cohort-eval-")))
    from learner.cli import eval_command

    if config.is_dir():
        eval_command.evaluate_run(terminal, config, given)
    else:
        eval_command.evaluate(terminal, read_config(config), given)


@_with_config
def import_(terminal: "Terminal", config: Path, overrides: tuple[str, ...]) -> None:
    """Print a TRL YAML file, or a verl script, as a Cohort config."""
    from learner.cli.importing.command import imported

    terminal.write(imported(config, overrides))


@_command
@click.argument("run")
@click.argument("destination", metavar="DEST")
@_overrides
@click.option("--adapter", is_flag=True, help="Write the LoRA adapter alone, not merged.")
def export(
    terminal: "Terminal", run: str, destination: str, overrides: tuple[str, ...], adapter: bool
) -> None:
    """Write a run's last checkpoint, or any other, as a Hugging Face folder."""
    from learner.settings.config_files import read_arguments

    keys = read_arguments(overrides)
    terminal.redirect_output(Path(tempfile.mkdtemp(prefix="cohort-export-")))
    with terminal.bar():
        from learner.cli.export import export

        checkpoint = export(run, destination, adapter, keys)
    terminal.write(f"Wrote iteration {checkpoint.progress.iteration} to {destination}")


@_command
@click.argument("run", type=click.Path(path_type=Path))
@_overrides
def rescore(terminal: "Terminal", run: Path, overrides: tuple[str, ...]) -> None:
    """Score a run's rollouts with today's reward code, or other rewards, and show what changes."""
    from learner.settings.config_files import read_arguments

    keys = read_arguments(overrides)
    from learner.cli.rescoring.command import rescore

    for line in rescore(run, keys):
        terminal.write(line)


@_command
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", default="report.html", show_default=True, type=click.Path(path_type=Path)
)
def report(terminal: "Terminal", runs: tuple[Path, ...], output: Path) -> None:
    """Write one HTML page for runs, or for a Tune experiment."""
    from learner.report.page import write_report

    write_report(runs, output)
    terminal.write(f"Wrote {output}")
