"""The `labkit` command."""

import contextlib
import inspect
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import labkit
from labkit.errors import InvalidValue, LabkitError, RunWarning, StoppedEarly, warn
from labkit.experiment import SETTINGS, Experiment, choices_of
from labkit.measure import host
from labkit.measure.host import machine
from labkit.measure.host.files import write_bytes
from labkit.measure.host.tree import passed_signals
from labkit.text import check_choice

app = typer.Typer(
    help="Measure what PyTorch's DDP ranks and DataLoader workers really cost.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Out = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep the runs in this folder.")]
LoaderAt = Annotated[
    str | None, typer.Option(metavar="FILE:LINE", help="Which loader, if not the one that trains.")
]
JsonFile = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Also write the result there, for programs."),
]
FailOn = Annotated[
    str | None,
    typer.Option(
        metavar="problem",
        help="Exit with 3 if there is a problem, and 4 if that could not be checked.",
    ),
]
Everything = Annotated[bool, typer.Option("--all", help="In a terminal, fold nothing away.")]
_PASS_THROUGH = {"ignore_unknown_options": True, "allow_extra_args": True}


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option per setting. `Experiment` itself reads and checks the values."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    for name, setting in SETTINGS.items():
        flag = f"--{name.replace('_', '-')}"
        choices = choices_of(name)
        flags = ["--workers", flag] if name == "num_workers" else [flag]
        flags = [f"{flag}/--no-{flag[2:]}"] if setting.type is bool else flags
        listed = f" One of: {', '.join(map(str, choices))}." if choices else ""
        option = typer.Option(
            None, *flags, help=setting.metadata["doc"] + listed, show_default=False
        )
        kind = bool | None if setting.type is bool else str | None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _show(results: "labkit.Results") -> None:
    print(results)
    raise typer.Exit(0 if (results.summary["status"] == "ok").all() else 1)


@app.command(context_settings=_PASS_THROUGH)
def lab(
    context: typer.Context,
    copy_only: Annotated[bool, typer.Option("--copy-only", help="Start no JupyterLab.")] = False,
    room: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Note your progress in the instructor's folder."),
    ] = None,
) -> None:
    """labkit lab [FOLDER] [JUPYTER OPTIONS]: copy the lessons to a folder and open the first.

    The folder is labkit-lessons unless you name one. Files already there are kept.
    """
    from labkit.course import workspace

    if room and copy_only:
        raise InvalidValue(
            "--room needs the JupyterLab that this starts. On a hub, set LABKIT_ROOM instead."
        )
    if room:
        os.environ["LABKIT_ROOM"] = str(room.expanduser().absolute())
    named = bool(context.args) and not context.args[0].startswith("-")
    folder = Path(context.args[0] if named else "labkit-lessons")
    if not copy_only:
        return workspace.open_lab(folder, context.args[named:])
    workspace.copy_lessons(folder.expanduser())
    print(f"Your lessons are in {folder.expanduser().absolute()}.")


@app.command()
def doctor() -> None:
    """Say what this machine can and cannot show."""
    print(labkit.doctor())


@app.command()
@_with_settings
def script(**settings: Any) -> None:
    """Print the training script that an experiment runs."""
    print(Experiment(**_given(settings)).script(), end="")


@app.command()
@_with_settings
def run(out: Out = None, **settings: Any) -> None:
    """Run one experiment."""
    _show(labkit.run(Experiment(**_given(settings)), out=out))


@app.command()
@_with_settings
def sweep(
    command: Annotated[
        list[str] | None, typer.Argument(help="Your own command, after --. It runs unchanged.")
    ] = None,
    out: Out = None,
    repeats: Annotated[int, typer.Option(help="Runs per setting.")] = 1,
    loader_at: LoaderAt = None,
    **settings: Any,
) -> None:
    """Run every combination of the settings. Each takes a list, as in --workers "0, 1, 2".

    With no settings, this is the standard sweep: 2 ranks; 0, 1, 2 and 4 workers; each start method.
    --out also gets summary.csv and two plots. A sweep of experiments that was stopped continues there.
    """
    from labkit.measure.launch import warm

    values = _given(settings)
    if command:
        values["loader_at"] = loader_at
    elif loader_at:
        raise InvalidValue("--loader-at is for a script of your own. Add its command after --.")
    elif values.setdefault("launcher", machine.quick_launcher()) == "warm":
        warm.start()  # It imports torch while this process imports pandas and matplotlib.
    from labkit import plot
    from labkit.lab.sweep import STANDARD_WORKERS

    values.setdefault("num_workers", STANDARD_WORKERS)
    values.setdefault("start_method", host.system.start_methods())
    results = labkit.sweep(command or None, repeats=repeats, out=out, **values)
    if out:
        for picture in (plot.memory_per_worker, plot.startup_time):
            write_bytes(out.expanduser() / f"{picture.__name__}.png", plot.png(picture, results))
    _show(results)


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Annotated[list[str], typer.Argument(help="Your command, after --.")],
    out: Out = None,
    seconds: Annotated[float | None, typer.Option(help="Stop the command after this long.")] = None,
    grace: Annotated[float, typer.Option(help="Seconds from SIGTERM to SIGKILL.")] = 30,
    json_file: JsonFile = None,
    fail_on: FailOn = None,
    everything: Everything = False,
) -> None:
    """Run your own script unchanged, then report on standard error.

    The exit code is the script's, or 124 if --seconds stopped it.
    """
    from labkit.diagnose import for_programs

    json_file = _check_for_programs(json_file, fail_on)
    verdict_code = for_programs.UNCHECKED
    with _passing_signals() as control:
        try:
            results = labkit.watch(command, out=out, seconds=seconds, grace=grace, control=control)
            with contextlib.suppress(OSError):  # Standard error may be a pipe that has been closed.
                print("\nlabkit: ", end="", file=sys.stderr)
                results.report().show(sys.stderr, everything)
            verdict_code = _tell_programs(results, json_file)
        except Exception:  # The script's exit code still counts.
            if not control.runs or control.runs[0].meta["status"] == "running":
                raise
            warn(f"The report failed.\n{traceback.format_exc()}")
    meta = control.runs[0].meta
    code = 124 if meta["status"] == "timeout" else meta["exit_code"]
    if fail_on and (code == 0 or meta["status"] == "timeout"):
        code = verdict_code
    if code is not None and code < 0:
        host.system.end_by_signal(-code)
    elif code is not None and code >= 2**31:
        code -= 2**32  # Ctrl-C or a crash on Windows. Unsigned, Python would exit with -1 instead.
    raise typer.Exit(1 if code is None else code)


def _check_for_programs(json_file: Path | None, fail_on: str | None = None) -> Path | None:
    """Refuse bad options before anything runs, and return the path of the file."""
    from labkit.diagnose import for_programs

    if fail_on is not None:
        check_choice("--fail-on value", fail_on, ["problem"])
    return json_file and for_programs.claim(json_file)


def _tell_programs(results: "labkit.Results", json_file: Path | None) -> int:
    """Write the result if a file was named, and return the exit code for --fail-on."""
    from labkit.diagnose import for_programs

    content = for_programs.of_report(results)
    if json_file:
        for_programs.write(json_file, "report", content)
    return for_programs.exit_code(content)


@app.command(context_settings={"allow_interspersed_args": False})
def tune(
    command: Annotated[list[str], typer.Argument(help="Your command, after --.")],
    memory_mib: Annotated[
        float | None, typer.Option(help="The most that the job may take. By default, what is free.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Give the best so far after this long (900).")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the answer, table and picture here.")
    ] = None,
    loader_at: LoaderAt = None,
    grace: Annotated[
        float,
        typer.Option(help="After a stop, seconds to reach the next batch."),
    ] = 30,
    json_file: JsonFile = None,
) -> None:
    """Find the best DataLoader settings for your own script, unchanged.

    The script takes a few real steps, and the files that it changes are put back.
    Ctrl-C gives the best so far.
    """
    from labkit.diagnose import for_programs

    json_file = _check_for_programs(json_file)
    with _passing_signals() as control:
        tuning = labkit.tune(
            command,
            memory_mib=memory_mib,
            seconds=seconds,
            out=out,
            loader_at=loader_at,
            grace=grace,
            control=control,
        )
        print(f"\n{tuning}")
    if json_file:
        for_programs.write(json_file, "tuning", tuning.for_programs())


@contextlib.contextmanager
def _passing_signals() -> Iterator[Any]:
    """Yield a `Control` that hands this process's signals on to the script."""
    from labkit.measure.launch.supervise import Control

    control = Control()
    earlier = {
        number: signal.signal(number, lambda heard, _: control.signals.append(heard))
        for number in passed_signals()
    }
    try:
        yield control
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(help="Run folders. Two runs: before and after.")],
    html: Annotated[Path | None, typer.Option(help="Where to write it.")] = None,
    json_file: JsonFile = None,
    fail_on: FailOn = None,
    everything: Everything = False,
) -> None:
    """Print the findings, and write them with pictures to one HTML file (FOLDER/report.html).

    A run that is still going is reported as far as it has got.
    """
    json_file = _check_for_programs(json_file, fail_on)
    made = labkit.report(*folders)
    file = html or (folders[-1] if folders[-1].is_dir() else Path()) / "report.html"
    made.show(sys.stdout, everything)
    verdict_code = _tell_programs(made.results, json_file)
    made.save(file)
    print(f"\nWrote {file}")
    raise typer.Exit(verdict_code if fail_on else 0)


@app.command()
def handout(file: Annotated[Path, typer.Argument()] = Path("handout.html")) -> None:
    """Write the whole course, with solutions and recorded outputs, as one offline HTML file."""
    from labkit.course import workspace

    workspace.write_handout(file)
    print(f"Wrote {file}")


@app.command()
def slides(folder: Annotated[Path, typer.Argument()] = Path("slides")) -> None:
    """Write a deck of slides for each part of the course, as offline HTML files with the speaker's notes."""
    from labkit.course import workspace

    for file in workspace.write_slides(folder):
        print(f"Wrote {file}")


@app.command()
def mystery(
    name: Annotated[str, typer.Argument(help="Your name. It always gives the same job.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where train.py goes.")] = Path(
        "mystery"
    ),
    score: Annotated[
        bool, typer.Option("--score", help="Run your train.py, and score it.")
    ] = False,
) -> None:
    """Write a training script with two or three faults from the course, for you to find and fix."""
    from labkit.course.mystery.job import Mystery

    job = Mystery(name, out)
    if not score:
        print(
            f"{job} It has two or three faults. Once you have fixed them, add --score to this command."
        )
        return
    verdict = job.score()
    print(verdict)
    raise typer.Exit(0 if verdict.passed else 1)


@app.command()
def room(
    folder: Annotated[
        Path, typer.Argument(help="A new folder, in a place that every learner can reach.")
    ],
    once: Annotated[bool, typer.Option("--once", help="Write the pages once, and exit.")] = False,
) -> None:
    """Keep a page up to date on who is where and who is stuck, and one without names for the projector."""
    from labkit.course.room.page import Pages

    pages = Pages(folder.expanduser().absolute())
    pages.write()
    print(f"Learners start with: labkit lab --room {pages.folder}")
    print(f"Your page: {(pages.pages / 'room.html').as_uri()}")
    print(f"For the projector: {(pages.pages / 'projector.html').as_uri()}", flush=True)
    if not once:
        print("They are kept up to date until you press Ctrl-C.", flush=True)
        pages.keep_current()


def main() -> None:
    """Run the command. An error that labkit raises on purpose is shown as one line."""
    if not host.system.posix:  # A redirected stream would be in a code page without └.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8")
    warnings.simplefilter("ignore", RunWarning)  # The results that are printed say the same.
    warnings.simplefilter("default", StoppedEarly)
    try:
        app(prog_name="labkit")
    except (LabkitError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # Nobody reads it. Python would fail at this again, and exit with 120.
            sys.stderr = io.StringIO()
