"""`fedlens runs` and `fedlens clean`: a day's runs, without opening `runs/`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fedlens.cli.arguments import command_group, read_settings
from fedlens.errors import ParamsError, StorageError, short_path

if TYPE_CHECKING:
    from fedlens.storage.run_index import StoredRun, StoredStudy

app = command_group("List, show, compare, continue, sanitize and delete runs and studies.")
app.info.no_args_is_help = False
Named = Annotated[str, typer.Argument(metavar="RUN", help="An id, its start, a name, or newest.")]
Several = Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", show_default=False)]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
_SHORT = 8


@app.callback(invoke_without_command=True)
def listed_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_them()


@app.command("list")
def list_them(
    best: Annotated[bool, typer.Option("--best", help="From the best on validation.")] = False,
    parts: Annotated[
        bool, typer.Option("--parts", help="With baselines and studies' runs.")
    ] = False,
) -> None:
    """List runs and studies, from the newest."""
    import pandas as pd

    from fedlens.experiments.listing import list_runs
    from fedlens.targets.metric import Criterion

    if (table := list_runs(parts)).empty:
        print("No run has finished in this folder.")
        return
    metrics = [Criterion.built_in(key) for key in table["metric"]]
    table["title"] = [one.title for one in metrics]
    width = max(map(len, ["metric", *table["title"]]))
    if best:
        table["rank"] = -table["val"] * [one.sign for one in metrics]
        table = table.sort_values(["kind", "metric", "rank"], kind="stable")
    heading = f"{'id':{_SHORT}}  {'finished':16}  {'metric':{width}}"
    print(f"{heading}      val     test  parts      MB  name")
    for row in table.itertuples():
        when = row.finished.to_pydatetime().astimezone() if pd.notna(row.finished) else None
        figures = f"{row.val:7.3f}  {row.test:7.3f}".replace("nan", "  -")
        short, name = (
            ("study", row.run_id) if row.kind == "study" else (row.run_id[:_SHORT], row.name)
        )
        finished = f"{when:%Y-%m-%d %H:%M}" if when else "not yet"
        sizes = f"{row.parts:5}  {row.megabytes:6.1f}"
        print(f"{short:{_SHORT}}  {finished:16}  {row.title:{width}}  {figures}  {sizes}  {name}")


@app.command()
def show(run: Named) -> None:
    """Show a run's metrics and params, or a study's runs."""
    from fedlens.storage.run_index import PARAMS, StoredRun, size_of, stored_runs

    (item,) = _found([run])
    size = size_of([item.folder, *item.parts]) / 1e6
    print(f"{item.name}: {short_path(item.folder)}, {size:.1f} MB with its parts\n")
    for stored_run in [item] if isinstance(item, StoredRun) else []:
        _print_table({stored_run.name: _figures(stored_run)})
        if (file := stored_run.folder / PARAMS).exists():
            print(f"\n{short_path(file)}:\n{file.read_text(encoding='utf-8')}")
    for part in (part for part in stored_runs() if part.folder in item.parts):
        key = f"test/{part.metric}"
        print(f"  {part.id[:_SHORT]}  {key} {_figures(part).get(key, '-')}  {part.name}")


@app.command()
def compare(runs: Several = None) -> None:
    """Put runs side by side. Two also get the interval of their difference."""
    from fedlens.experiments.listing import differences
    from fedlens.storage.run_index import StoredRun, stored_runs

    chosen_runs = _found(runs or [])
    parts = {part for one in chosen_runs if not isinstance(one, StoredRun) for part in one.parts}
    chosen = [one for one in chosen_runs if isinstance(one, StoredRun)]
    chosen += [run for run in stored_runs() if run.folder in parts]
    if len(chosen) < 2:
        raise ParamsError("Name two runs or more, or a study. `fedlens runs` lists them.")
    differing = differences([run.params for run in chosen])
    settings = ({key: values[at] for key, values in differing.items()} for at in range(len(chosen)))
    _print_table(
        {run.id[:_SHORT]: keys | _figures(run) for run, keys in zip(chosen, settings, strict=True)}
    )
    if len(chosen) == 2:
        import fedlens

        print(f"\n{fedlens.compare(*(fedlens.load_run(run.id) for run in chosen))!r}")


@app.command("continue")
def go_on(
    run: Named,
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
) -> None:
    """Train a run's model for further rounds, as a new run. train.rounds says how many."""
    import fedlens
    from fedlens.experiments.continuing import continuation_overrides
    from fedlens.experiments.params_file import as_asked
    from fedlens.report.results import metrics_table
    from fedlens.storage.run_index import PARAMS

    earlier = fedlens.load_run(run)
    if earlier.deployed:
        raise ParamsError(f"Run it at the sites, with train.start_from={earlier.run_id}.")
    changes = continuation_overrides(earlier) | read_settings(settings or [])
    has_file = (file := earlier.folder / PARAMS).exists() and not earlier.auto
    params = file if has_file else as_asked(earlier, chosen=True)
    later = fedlens.train(fedlens.load_params(params, changes))
    print(f"\n{metrics_table(later)!r}\n\nRun {later.run_id}")


@app.command()
def delete(
    runs: Several = None,
    all_but: Annotated[
        bool, typer.Option("--all-but", help="Keep the named ones, and delete the rest.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Delete runs or studies with their parts, here and in MLflow."""
    from fedlens.experiments import housekeeping
    from fedlens.storage.run_index import StoredRun, size_of

    if not (chosen := _found(runs or [])):
        raise ParamsError("Name the runs or studies. `fedlens runs` lists them.")
    kept = housekeeping.needed_by(chosen) if all_but else set()
    if all_but:
        asked_for = (
            one for one in _everything() if not (isinstance(one, StoredRun) and one.auxiliary)
        )
        chosen = [one for one in asked_for if one.folder not in kept]
    folders = housekeeping.folders_of(chosen, kept)
    for one in chosen:
        print(f"  {one.id[:_SHORT]}  {one.name}, with {len(one.parts)} part(s)")
    housekeeping.require_no_dependents(folders)
    if _agreed(f"Delete these, {size_of(folders) / 1e6:,.1f} MB?", bool(folders), yes):
        housekeeping.delete(folders)
        print("Deleted.")


@app.command()
def sanitize(yes: Yes = False) -> None:
    """Remove what tells who trained from models of 0.2.0 and before, here and in MLflow."""
    from fedlens.experiments import housekeeping, sanitizing
    from fedlens.models.adjustment import has_warm_up
    from fedlens.models.exact_statistics import has_exact_statistics
    from fedlens.storage.locations import sqlite_file

    every, exports = sanitizing.bundles_here(), sanitizing.earlier_exports()
    bundles, on_server = list(filter(has_exact_statistics, every)), sqlite_file() is None
    for bundle in bundles:
        print(f"  To rewrite, with the same scores: {short_path(bundle.folder)}")
    for folder in exports:
        print(f"  To delete, and export again: {short_path(folder)}")
    if on_server:
        print("  To rewrite, with the same scores: each such model on the MLflow server")
    if _agreed("Go ahead?", bool(bundles or exports or on_server), yes):
        for bundle in bundles:
            sanitizing.sanitize(bundle)
        housekeeping.delete(exports)
        for model in sanitizing.sanitize_on_server() if on_server else ():
            print(f"  Rewritten on the server: {model}")
        print("Done. fedlens.calibrate(run) lets a model know unfamiliar images again.")
    for bundle in (one for one in every if has_warm_up(one.folder)):
        print(
            f"{short_path(bundle.folder)} keeps a warm-up, which tells who calibrated it, "
            "since its scores depend on that. To drop it, calibrate its run with "
            "evaluate.calibration.warm_up=never."
        )


def clean(
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also the checkpoints of interrupted runs.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Free the space that no finished run needs. It says first what it will remove."""
    from fedlens.experiments import housekeeping

    removable = [(one, size) for one in housekeeping.removable(unfinished) if (size := one.size)]
    for one, size in removable:
        print(f"{size / 1e6:10,.1f} MB  {one.what}")
    if _agreed("Remove these? Finished runs stay.", bool(removable), yes):
        housekeeping.delete([path for one, _ in removable for path in one.paths])
        print("Removed.")


def _agreed(question: str, has_work: bool, yes: bool) -> bool:
    if not has_work:
        print("There is nothing to remove.")
    elif not (yes or sys.stdin.isatty()):
        raise StorageError("Nothing was removed, since nobody can be asked. Add --yes.")
    return has_work and (yes or typer.confirm(question))


def _everything() -> list["StoredRun | StoredStudy"]:
    from fedlens.storage.run_index import stored_runs, stored_studies

    return [*stored_runs(), *stored_studies()]


def _found(names: list[str]) -> list["StoredRun | StoredStudy"]:
    from fedlens.storage.run_index import find

    known = _everything()
    return [find(name, known) for name in names]


def _figures(run: "StoredRun") -> dict[str, str]:
    figures, metrics = {}, run.metrics
    shown = ("/auc", f"/{run.metric}", "privacy/epsilon")
    for key in (key for key in metrics if key.endswith(shown)):
        value, low, high = (metrics.get(key + end) for end in ("", "_low", "_high"))
        if value is not None:
            interval = "" if low is None or high is None else f" ({low:.2f} to {high:.2f})"
            figures[key] = f"{value:.3f}{interval}"
    return dict(sorted(figures.items(), key=lambda item: item[0].startswith("site/")))


def _print_table(columns: dict[str, dict[str, str]]) -> None:
    import pandas as pd

    print(pd.DataFrame(columns).fillna("-").to_string())
