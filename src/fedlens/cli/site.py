"""`fedlens site`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedlens.cli.arguments import Arguments, command_group, read_arguments, read_settings, source_of
from fedlens.errors import DataError, FederationError

app = command_group("Take part in a study with images that stay here. See docs/deploy.md.")
Folder = Annotated[Path, typer.Option(help="The site's folder.")]
Yes = Annotated[bool, typer.Option("--yes", help="Agree without being asked.")]
HERE = Path("site")


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="The site's name in the study.")],
    invitation: Annotated[Path, typer.Option(help="The coordinator's invitation.json.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys of site.yaml.")
    ] = None,
    data: Annotated[str, typer.Option(help="The folder of images, or a manifest.")] = "",
    labels: Annotated[str, typer.Option(help="The label sheet of --data.")] = "",
    folder: Folder = HERE,
) -> None:
    """Make the site's key and its settings."""
    from fedlens.deploy.invitation import Invitation
    from fedlens.deploy.keys import fingerprint, read_public_key
    from fedlens.deploy.site.folder import PUBLIC_KEY, SETTINGS, SiteFolder
    from fedlens.params.base import absolute
    from fedlens.params.loading import overlay

    invited, source = Invitation.read(invitation), source_of(data, labels)
    for path in (source[key] for key in source.keys() & {"path", "sheet"}):
        if not absolute(path).exists():
            raise DataError(f"{path} does not exist. Correct --data or --labels.")
    tree = overlay({"name": name, "data": source}, read_settings(settings or []))
    SiteFolder.create(folder, tree, invited)
    where = f" at {invited.address}" if invited.address else ""
    print(f"The coordinator{where}: {fingerprint(invited.certificate)}")
    print(f"This site's key: {fingerprint(read_public_key(folder / PUBLIC_KEY)[1])}")
    print(f"Send {folder / PUBLIC_KEY} to the coordinator, and compare both by telephone.")
    print(f"Then read the policy in {folder / SETTINGS}, and run fedlens site check.")


@app.command()
def check(
    arguments: Arguments = None,
    offline: Annotated[bool, typer.Option("--offline", help="Do not try to connect.")] = False,
    folder: Folder = HERE,
) -> None:
    """Read and audit the data, check PARAMS against the policy, and try the connection."""
    from fedlens.deploy.site import check, service
    from fedlens.deploy.site.folder import SiteFolder

    home = SiteFolder.open(folder)
    for paragraph in check.check(home, *read_arguments(arguments or [])):
        print(paragraph, flush=True)
    if not offline:
        print(service.try_connection(home))


@app.command()
def answer(
    exchange: Annotated[Path, typer.Argument(help="The folder that holds the request.")],
    yes: Yes = False,
    folder: Folder = HERE,
) -> None:
    """Show what a request would take from this site, ask, and write the reply beside it."""
    from fedlens.deploy.site.files import answer_request
    from fedlens.deploy.site.folder import SiteFolder

    print(
        answer_request(SiteFolder.open(folder), exchange, partial(_agrees, "Write the reply?", yes))
    )


@app.command()
def approve(yes: Yes = False, folder: Folder = HERE) -> None:
    """Show the study that is waiting online, and ask whether this site may answer it."""
    from fedlens.deploy.site import approval
    from fedlens.deploy.site.folder import SiteFolder

    if not (waiting := list(approval.waiting(SiteFolder.open(folder)))):
        print("No study is waiting for approval.")
    for study, terms in waiting:
        if agreed := _agrees("Approve this study?", yes, f"Study {study.name[:8]}.\n{terms}"):
            approval.approve(study, terms)
        print("Approved." if agreed else "Not approved. Nothing is sent.")


def _agrees(question: str, yes: bool, terms: str) -> bool:
    print(f"{terms}\n", flush=True)
    try:
        return yes or typer.confirm(question)
    except typer.Abort:
        raise FederationError("Nobody answered, so nothing is sent. To agree, add --yes.") from None


@app.command()
def log(
    run: Annotated[str, typer.Option(help="Only this run: the start of its id.")] = "",
    folder: Folder = HERE,
) -> None:
    """Show each reply that has left: when, for which run and task, its size and its cost."""
    from fedlens.deploy.site.folder import SiteFolder
    from fedlens.deploy.site.sent import log_table

    print(repr(log_table(SiteFolder.open(folder), run)))


@app.command()
def tasks() -> None:
    """List all that a site can be asked, and what each answer reveals."""
    from fedlens.deploy.site.plan import task_table

    print(task_table())


@app.command()
def start(folder: Folder = HERE) -> None:
    """Dial the coordinator and answer it, until stopped."""
    from fedlens.deploy.processes import end_cleanly_on_sigterm
    from fedlens.deploy.site.folder import SiteFolder
    from fedlens.deploy.site.service import serve

    end_cleanly_on_sigterm()
    home = SiteFolder.open(folder)
    print(f"Site {home.settings.name}. Ctrl-C ends it.", flush=True)
    serve(home)
