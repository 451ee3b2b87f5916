"""`fedlens coordinator`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedlens.cli.arguments import Arguments, command_group, read_arguments, read_settings, words
from fedlens.errors import ParamsError, short_path

if TYPE_CHECKING:
    from fedlens.deploy.coordinator.folder import CoordinatorFolder
    from fedlens.deploy.coordinator.running import Files
    from fedlens.deploy.coordinator.study import Study
    from fedlens.experiments.run import Run

app = command_group("Coordinate a study across real sites. See docs/deploy.md.")
Folder = Annotated[Path, typer.Option(help="The coordinator's folder.")]
Exchange = Annotated[Path | None, typer.Option(help="Work by the files in this folder.")]
Without = Annotated[str, typer.Option(help="Go on without these sites, whose replies are awaited.")]
HERE = Path("coordinator")


def _open(folder: Path) -> "CoordinatorFolder":
    from fedlens.deploy.coordinator.folder import CoordinatorFolder

    return CoordinatorFolder.open(folder)


@app.command()
def init(
    address: Annotated[str, typer.Argument(help="HOST[:PORT], as the sites will dial it.")] = "",
    files: Annotated[bool, typer.Option("--files", help="Work by files, with no address.")] = False,
    listen: Annotated[str, typer.Option(help="HOST:PORT here; all addresses by default.")] = "",
    folder: Folder = HERE,
) -> None:
    """Make the certificates, and the invitation for the sites."""
    from fedlens.deploy.coordinator.folder import CoordinatorFolder
    from fedlens.deploy.invitation import INVITATION, Address
    from fedlens.deploy.keys import fingerprint

    if bool(address) == files or (files and listen):
        raise ParamsError("Give the address that the sites will dial, or else --files alone.")
    made = CoordinatorFolder.create(
        folder, *(Address.parse(t) if t else None for t in (address, listen))
    )
    print(f"Send {folder / INVITATION} to each site.")
    print(f"Its fingerprint, to compare by telephone: {fingerprint(made.invitation.certificate)}")


@app.command()
def add(
    keys: Annotated[list[Path], typer.Argument(help="The site.pub of each site.")],
    folder: Folder = HERE,
) -> None:
    """Let sites join."""
    from fedlens.deploy.keys import fingerprint, read_public_key

    for name, key in [read_public_key(file) for file in keys]:
        _open(folder).add(name, key)
        print(f"Added {name}. Its key's fingerprint: {fingerprint(key)}")


@app.command()
def remove(name: str, folder: Folder = HERE) -> None:
    """Shut a site out."""
    _open(folder).remove(name)
    print(f"Removed {name}.")


@app.command()
def start(folder: Folder = HERE) -> None:
    """Listen for the sites, until stopped."""
    from fedlens.deploy.coordinator.service import serve
    from fedlens.deploy.processes import end_cleanly_on_sigterm

    end_cleanly_on_sigterm()
    serve(_open(folder))


@app.command()
def run(
    arguments: Arguments = None,
    sites: Annotated[str, typer.Option(help="Names with spaces between; all by default.")] = "",
    files: Exchange = None,
    without: Without = "",
    folder: Folder = HERE,
) -> None:
    """Train, evaluate and calibrate on the sites. The same command resumes a run."""
    home, (params_file, overrides) = _open(folder), read_arguments(arguments or [])
    if not files:
        home.link()  # It fails before the slow imports.

    from fedlens.deploy.coordinator.admission import deployed_params
    from fedlens.deploy.coordinator.running import run_deployed

    params = deployed_params(params_file, overrides, list(home.sites), words("--sites", sites))
    _present(run_deployed(home, params, _by_files(files, without)))


@app.command()
def evaluate(
    run_id: Annotated[str, typer.Argument(metavar="RUN")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[evaluate.KEY=VALUE]...")] = None,
    files: Exchange = None,
    without: Without = "",
    folder: Folder = HERE,
) -> None:
    """Ask the sites about a finished run again, with other settings."""
    from fedlens.deploy.coordinator.running import evaluate_again

    overrides = read_settings(settings or [])
    _present(evaluate_again(_open(folder), run_id, overrides, _by_files(files, without)))


def _by_files(exchange: Path | None, without: str) -> "Files | None":
    from fedlens.deploy.coordinator.running import Files

    if without and not exchange:
        raise ParamsError("--without is for a study by files. Online, set deployment.min_sites.")
    return Files(exchange, words("--without", without)) if exchange else None


def _present(run: "Run | Study") -> None:
    import fedlens
    from fedlens.deploy.coordinator.study import Study
    from fedlens.report.results import comparison_table, metrics_table

    if isinstance(run, Study):
        print(*run.status(), "Put their replies in that folder, and repeat this command.", sep="\n")
        return
    print(f"\n{metrics_table(run)!r}\n\n{comparison_table(fedlens.compare(run))!r}\n")
    page = fedlens.write_report(fedlens.evaluate(run))
    print(f"Run {run.run_id}. Its report: {short_path(page)}")


@app.command()
def status(folder: Folder = HERE) -> None:
    """Show the service, the sites, and whom a study awaits."""
    from fedlens.deploy.coordinator import service

    print(*service.status(_open(folder)), sep="\n")


@app.command()
def stop(folder: Folder = HERE) -> None:
    """End the service. A run stops at its last checkpoint."""
    from fedlens.deploy.coordinator import service

    print("Stopped." if service.stop(_open(folder)) else "It was not up.")
