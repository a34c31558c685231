"""`python -m gpusim`: runs a command whose Python processes all see a simulated GPU."""

import os
import subprocess
import sys
from typing import Annotated

import typer

from gpusim.build import SOURCE, build, obstacle
from gpusim.cards import CARDS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings={"allow_interspersed_args": False})
def simulate(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments.")],
    card: Annotated[str, typer.Option(help=", ".join(CARDS))] = "h100",
    gpus: Annotated[int, typer.Option(min=1, max=8, help="How many cards.")] = 1,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Interleave programs and warps in a random order.")
    ] = None,
    stub: Annotated[
        bool, typer.Option("--stub", help="Accept launches and execute nothing, to time the host.")
    ] = False,
) -> None:
    """Run COMMAND on a simulated GPU. It shows whether kernels are right, never how fast."""
    if card not in CARDS:
        raise typer.BadParameter(f"card is {card!r}, expected one of {', '.join(CARDS)}")
    if reason := obstacle():
        sys.exit(f"error: {reason}")
    try:
        folder = str(build())
    except subprocess.CalledProcessError:
        sys.exit("error: the simulator does not compile; it needs g++ 12 or later")
    print(f"On a simulated {CARDS[card].model}: no time or rate is a GPU's.", file=sys.stderr)
    paths = [str(SOURCE / "startup"), os.environ.get("PYTHONPATH", ""), str(SOURCE.parent)]
    environment = os.environ | {
        "GPUSIM_CARD": card,
        "GPUSIM_GPUS": str(gpus),
        "GPUSIM_SEED": str(-1 if seed is None else seed),
        "GPUSIM_STUB": str(int(stub)),
        "GPUSIM_BUILD": folder,
        "TRITON_LIBCUDA_PATH": folder,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"error: can't run {command[0]}: {error.strerror}")


app(prog_name="scripts/simulate")
