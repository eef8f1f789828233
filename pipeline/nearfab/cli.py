"""The command line. Commands import what they need, so that --help is quick."""

import errno
import json
import logging
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from nearfab.core.errors import NearfabError

app = typer.Typer(
    help="Labelled images in, a verified FPGA bitstream out.\n\n"
    "Each stage first runs whatever earlier ones are missing or stale. A run folder remembers "
    "its options, so a bare command continues the run.",
    epilog="Exit status: 0 done, 1 a gate failed, 2 bad input or usage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown" if sys.stdout.isatty() else None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

COMMANDS = {
    "run": "Run the whole pipeline, from images to a tested bitstream.",
    "estimate": "Choose an architecture from the training images.",
    "train": "Train a Keras model.",
    "freeze": "Write it as plain ONNX.",
    "quantize": "Prune and quantize it, and write QONNX.",
    "compile": "Make the Vitis project and the Verilog, and simulate both.",
    "bitstream": "Synthesise, place and route.",
    "device-test": "Compare every logit from a board, real or simulated.",
}
DEFAULT_OUT = Path("build/default")
FULL_DISK = "The disk is full. Finished stages are whole: free some space, and run it again."


def _text(metavar: str, help: str, **more: Any) -> Any:
    return Option(metavar=metavar, help=help, show_default=False, **more)


Data = Annotated[
    str | None, _text("PATH|NAME", "Labelled images. Default: the embedded MNIST sample.")
]
TestData = Annotated[str | None, _text("PATH", "Test images.")]
ValidationData = Annotated[str | None, _text("PATH", "Validation images.")]
Seed = Annotated[int | None, _text("N", "Default: 0.")]
ConfigFile = Annotated[Path | None, _text("FILE", "Settings, in TOML.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="One of `nearfab settings`. Repeatable."),
]
Out = Annotated[Path, Option(metavar="DIR", help="The run folder.")]
Port = Annotated[
    str | None, _text("PORT", "A real board's serial or SPI port. Default: simulate one.")
]
Level = Annotated[Literal["rtl", "bitstream"], Option(help="What a simulated board is made from.")]


def _stage_command(name: str) -> Callable[..., None]:
    def command(
        data: Data = None,
        test_data: TestData = None,
        validation_data: ValidationData = None,
        model: Annotated[
            str | None,
            _text(
                "RECIPE|FILE",
                "A recipe's name or .toml file, or a trained .keras, .h5, .onnx or .tflite file. "
                "Default: estimate.",
            ),
        ] = None,
        board: Annotated[
            str | None, _text("NAME|FILE", "See `nearfab boards`. Default: icebreaker.")
        ] = None,
        out: Out = DEFAULT_OUT,
        seed: Seed = None,
        config: ConfigFile = None,
        assignments: Assignments = None,
        port: Port = None,
        level: Level = "rtl",
        rebuild: Annotated[
            bool, Option("--rebuild", help="Redo results that an earlier version made.")
        ] = False,
    ) -> None:
        from nearfab import api
        from nearfab.runner.overrides import parse_assignment

        try:
            result = getattr(api, name.replace("-", "_"))(
                data,
                test_data=test_data,
                validation_data=validation_data,
                model=model,
                board=board,
                out=out,
                seed=seed,
                config=config,
                settings=dict(map(parse_assignment, assignments or ())),
                port=port,
                level=level,
                rebuild=rebuild,
            )
        except NearfabError as error:
            if error.exit_status == 1:
                _show_result(api.Result.load(out))
            raise
        _show_result(result)

    return command


def _show_result(result: Any) -> None:
    from nearfab.terminal import show_summary

    show_summary(result.report, {"Bitstream": result.bitstream, "Report": result.page})


for _name, _help in COMMANDS.items():
    app.command(_name, help=_help, rich_help_panel="Stages")(_stage_command(_name))


@app.command(rich_help_panel="Runs")
def predict(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Images, or .npy arrays.")],
    out: Out = DEFAULT_OUT,
    on: Annotated[
        Literal["frozen", "quantized", "hls", "rtl", "device", "camera"] | None,
        Option(help="What computes the answer. Default: quantized, or frozen until there is one."),
    ] = None,
    port: Port = None,
    as_json: Annotated[bool, Option("--json", help="One object a line, with the logits.")] = False,
) -> None:
    """Classify images with one of a run's artifacts."""
    from nearfab.core.certainty import NOT_SURE
    from nearfab.inference import predictions
    from nearfab.runner.result import existing
    from nearfab.terminal import printable, watching

    with watching(sys.stderr):
        found = predictions(existing(out), files, on, port)
    for each in found:
        line = f"{each.file}\t{each.label}" + f"\t{NOT_SURE}" * (not each.sure)
        print(json.dumps(vars(each)) if as_json else printable(line).plain)


@app.command(rich_help_panel="Runs")
def report(out: Out = DEFAULT_OUT) -> None:
    """Show a run's figures, and where its report.html is."""
    from nearfab import api

    result = api.report(out)
    _show_result(result)
    _warn(result.report.get("warnings", ()))


def _warn(warnings: Iterable[str]) -> None:
    from nearfab.terminal import watching

    with watching(sys.stderr):
        for warning in warnings:
            logging.getLogger(__name__).warning("%s", warning)


def _warn_before_deploying(out: Path) -> None:
    from nearfab.runner.artifacts import deployment_warnings
    from nearfab.stages.pipeline import PIPELINE

    _warn(deployment_warnings(out, PIPELINE))


@app.command(rich_help_panel="Runs")
def explore(
    data: Data = None,
    test_data: TestData = None,
    validation_data: ValidationData = None,
    board: Annotated[
        list[str] | None, _text("NAME|FILE", "Repeatable. Default: icebreaker.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="The sweep's folder.")] = Path("build/explore"),
    trials: Annotated[int | None, _text("N", "Designs to quantize. Default: 12.", min=1)] = None,
    scheduler: Annotated[
        str | None, _text("ADDRESS", "A Dask scheduler. Default: use this machine.")
    ] = None,
    workers: Annotated[
        int | None, _text("N", "On this machine. Default: as cores and memory allow.", min=1)
    ] = None,
    seed: Seed = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
) -> None:
    """Try many designs, and show accuracy against frames/s."""
    from nearfab.explore.sweep import explore
    from nearfab.report.sweep_page import SWEEP_PAGE
    from nearfab.runner.overrides import parse_assignment
    from nearfab.runner.request import Options
    from nearfab.terminal import show_sweep, watching

    options = Options(
        test_data=test_data,
        validation_data=validation_data,
        seed=seed,
        config=config,
        settings=dict(map(parse_assignment, assignments or ())),
    )
    with watching():
        sweep = explore(data, board or (), out, options, trials, scheduler, workers)
    show_sweep(sweep, out / SWEEP_PAGE)


@app.command(rich_help_panel="Runs")
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN...", help="Run folders.")],
) -> None:
    """Put runs side by side, and test each one's accuracy against the first's."""
    from nearfab.explore.compare import compare
    from nearfab.terminal import show_table

    show_table(["", *map(str, runs)], compare(runs), right=len(runs))


@app.command(rich_help_panel="Runs")
def settings() -> None:
    """List everything that --set and --config can change."""
    from nearfab.core.settings.manual import entries
    from nearfab.terminal import show_table

    show_table(
        ["Setting", "Default", "Meaning"], [(e.name, e.default, e.meaning) for e in entries()]
    )


@app.command(rich_help_panel="Boards")
def boards() -> None:
    """List the boards that --board knows by name."""
    from nearfab.core.board import board_names, load_board
    from nearfab.terminal import show_table

    known = [load_board(name) for name in board_names()]
    rows = [(b.name, b.title, f"{b.chip.luts:,}", b.chip.dsps, b.chip.brams) for b in known]
    show_table(["Name", "Board", "LUTs", "DSPs", "Block RAMs"], rows, right=3)


@app.command(rich_help_panel="Boards")
def flash(
    out: Out = DEFAULT_OUT,
    to: Annotated[
        Literal["ram", "flash"] | None, Option(help="Default: RAM, where the board allows it.")
    ] = None,
) -> None:
    """Load a run's bitstream, and any weights.bin, onto the board that is plugged in."""
    from nearfab.runner.artifacts import bitstream
    from nearfab.terminal import watching
    from nearfab.toolchain.flash import flash

    _warn_before_deploying(out)
    with watching():
        print(flash(*bitstream(out), to))


@app.command(rich_help_panel="Boards")
def simulate(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE...]", help="Pictures for its camera. Default: the test images."),
    ] = None,
    out: Out = DEFAULT_OUT,
    level: Level = "rtl",
) -> None:
    """Serve a simulated board on a pseudo-terminal, until Ctrl-C."""
    from nearfab.deployment import simulated_port

    with simulated_port(out, level, files or []) as port, suppress(KeyboardInterrupt):
        print(port, flush=True)
        signal.pause()


@app.command(rich_help_panel="Boards")
def capture(
    port: Annotated[str, _text("PORT", "The board's port, or that of `nearfab simulate`.")],
    label: Annotated[str, _text("NAME", "The class of what the camera is looking at.")],
    to: Annotated[Path, _text("FOLDER", "The dataset. The images go in FOLDER/NAME.")],
    count: Annotated[int, Option(metavar="N", min=1, help="How many images.")] = 50,
    interval: Annotated[
        float, Option(metavar="SECONDS", min=0, max=86400, help="The least time between two.")
    ] = 0.2,
    out: Out = DEFAULT_OUT,
) -> None:
    """Save what the network sees through the board's camera, to train on."""
    from nearfab import api
    from nearfab.terminal import printable

    saved = api.capture(port, label, to, count=count, interval=interval, out=out)
    print(printable(f"Saved {len(saved):,} images in {saved[0].parent}").plain)


@app.command(rich_help_panel="Boards")
def bundle(
    destination: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    out: Out = DEFAULT_OUT,
) -> None:
    """Gather what it takes to use the board without nearfab."""
    from nearfab.deployment import bundle

    _warn_before_deploying(out)
    print(bundle(out, destination))


@app.command(rich_help_panel="Boards")
def doctor(port: Annotated[str | None, _text("PORT", "A board to talk to.")] = None) -> None:
    """Check the tools, and the board if its port is given."""
    from nearfab.doctor import examine
    from nearfab.terminal import show_table, watching

    with watching():
        findings = examine(port)
    show_table(["Check", "Result", ""], [(f.name, f.status, f.detail) for f in findings])
    raise typer.Exit(any(finding.status == "failed" for finding in findings))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("nearfab", version("nearfab"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    logging.raiseExceptions = False  # A full disk is told once, not once for each line of the log.
    interrupts = []

    def interrupt(number: int, frame: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    try:
        app(prog_name="nearfab")
    except Exception as error:
        if interrupts:  # Some libraries put an error of their own in its place.
            sys.exit(128 + signal.SIGINT)
        if not isinstance(error, NearfabError | OSError):
            raise
        from nearfab.terminal import printable

        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
        print(FULL_DISK if is_full else printable(error).plain, file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, NearfabError) else 2)
