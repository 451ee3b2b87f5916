"""The methods, from what a run was really given."""

from collections.abc import Iterator, Mapping, Sequence

from fedlens import __version__
from fedlens.display.sections import Lead, Section
from fedlens.errors import listed, plural
from fedlens.evaluation.calibration.calibrated import Calibrated
from fedlens.experiments.evidence import Evidence
from fedlens.experiments.run import Run
from fedlens.methods.pipeline import Pipeline
from fedlens.models.adjustment import is_measured, rule_in_words
from fedlens.params.evaluate import Evaluate
from fedlens.params.model import FEATURES, NOT_FILES, public_name
from fedlens.params.schedule import plan_round
from fedlens.privacy.accounts import rounded_up
from fedlens.report.methods_of_data import data_sentences, image_sentences
from fedlens.report.performance import MASK_METRICS

_FROZEN = {
    "none": "no layer frozen",
    "early": "about a quarter of its layers frozen",
    "partial": "about half of its layers frozen",
    "most": "about three quarters of its layers frozen",
    "full": "fully frozen",
}


def methods_section(parts: Mapping[str, Sequence[str]]) -> Section:
    """Make a paragraph of each part's sentences."""
    return Section(
        "Methods",
        {
            f"methods-{name.lower()}": Lead(f"{name}.", " ".join(sentences))
            for name, sentences in parts.items()
            if sentences
        },
    )


def methods_of(run: Run, settings: Evaluate, calibrated: Calibrated | None) -> dict[str, list[str]]:
    """Return the sentences on each part of the work."""
    if run.deployed:
        trainers = len(Evidence.read(run.folder).roster.holding("train"))
    else:
        trainers = run.manifest.loc[run.manifest["split"] == "train", "client"].nunique()
    parts = {
        "Data": data_sentences(run),
        "Images": image_sentences(run),
        "Model": _model(run),
        "Training": _training(run, trainers),
        "Privacy": _privacy(run),
        "Decisions": _decisions(run, calibrated),
        "Comparison": _comparison(run, settings),
        "Statistics": _statistics(run, settings),
        "Software": _software(run),
    }
    return {name: list(sentences) for name, sentences in parts.items()}


def _comparison(run: Run, settings: Evaluate) -> Iterator[str]:
    if run.role != "federated":
        return
    train, baselines = run.params.train, settings.baselines
    if "standalone" in baselines:
        how = "with the same training"
        if train.standalone.solve or train.solves_at_sites:
            how = "by ridge regression, with penalties judged on its own left-out patients"
        yield f"For comparison, each site trained a model alone on the same split, {how}."
    if "centralized" in baselines and not run.deployed:
        yield "One more model was trained on all sites' training images pooled."
    if baselines and run.params.privacy.dp:
        yield "These baselines had no privacy noise."


def _software(run: Run) -> Iterator[str]:
    if run.params.train.federates:
        how = "ran at the sites" if run.deployed else "was simulated in one process"
        yield f"The federation {how}, with Flower (Beutel et al., 2020)."
    yield f"The model was trained with fedlens {run.bundle.version}, on PyTorch."
    if run.bundle.version != __version__:
        yield f"It was evaluated with fedlens {__version__}."


def _model(run: Run) -> Iterator[str]:
    params = run.params
    branches = [
        f"{b.backbone} "
        f"({b.weights + ' weights' if b.weights in NOT_FILES else 'weights from a local file'}, "
        f"{_FROZEN[level]}{'; Oquab et al., 2024' * ('dinov2' in b.backbone)})"
        for b, level in zip(params.model.branches, plan_round(params, 1).levels, strict=True)
    ]
    if params.segments:
        yield from _model_of_masks(run, " and ".join(branches))
        return
    yield f"The model was a linear head on the features of {' and '.join(branches)}."
    if "layers" in params.model.features:
        yield "It saw the pooled outputs of the blocks at half, three quarters and the full depth."
    if run.bundle.has_cases:
        how = {"mean": "mean", "max": "maximum", "best": "mean or maximum"}[params.model.pooling]
        yield (
            f"A case had the {how} of its images' features, from at most "
            f"{params.data.image.most_frames} evenly spaced frames of a clip, volume or series."
        )
    if params.covariates:
        yield (
            f"The head also saw {listed(params.covariates, 20)}: numbers standardised, with an "
            "indicator where they were missing, and categories as one column each."
        )
    if run.auto and (tried := params.train.auto.backbones):
        yield (
            f"The backbone was chosen among {listed([*map(public_name, tried)], 20)}, by the "
            "error of a ridge regression on data that it had not been fitted to."
        )
    if run.auto:
        how = "by leaving each site out" if "closed_form/left_out_auc" in run.metrics else "alone"
        yield (
            "The backbone, input size, features and penalty, where not given, were chosen "
            f"automatically from the training and validation images {how}."
        )
        if dropped := [n for n in FEATURES if run.metrics.get(f"closed_form/uses_{n}") == 0]:
            yield f"That choice gave no weight to the features of the kind {listed(dropped)}."


def _model_of_masks(run: Run, backbones: str) -> Iterator[str]:
    params = run.params
    head = "a convolutional decoder" if params.train.in_rounds else "a linear head"
    yield (
        f"The model was {head} on the patch features of {backbones}, from the blocks at half, "
        "three quarters and the full depth."
    )
    if params.train.in_rounds and not params.train.loss:
        yield "Its loss was the cross-entropy plus the soft Dice loss."
    if run.bundle.has_cases:
        yield (
            f"It trained on at most {params.data.image.most_frames} evenly spaced slices of each "
            "volume, and drew every slice by itself."
        )
    if run.auto:
        yield "Settings that were not given were chosen by rule, from the sizes of the data."


def _training(run: Run, sites: int) -> Iterator[str]:
    pipeline, train = Pipeline.of(run.params), run.params.train
    steps = [*pipeline.preparation, pipeline.method]
    if train.keeps_the_head and "lesion" in run.params.model.features:
        yield "The lesion head was that of an earlier run."
    yield from filter(None, (step.describe(run, sites) for step in steps))
    if isinstance(weights := train.class_weights, dict):
        each = [f"{name} {weight:g}" for name, weight in weights.items()]
        yield f"The classes had the weights {listed(each, 20)}."
    elif weights != "none":
        where = " at each site" * (weights == "per_client")
        yield f"The classes were weighted inversely to their frequency{where}."
    if train.fine_tunes:
        yield (
            "At the end, each site trained its own copy of the kept model for "
            f"{plural(train.fine_tune.epochs, 'epoch')}, at a learning rate of "
            f"{train.fine_tune.lr or train.lr:.3g}{' that fell to 0' * train.fine_tune.anneal}, "
            "and that copy was scored there."
        )
    if train.fine_tunes and train.fine_tune.amounts != (1,):
        shares = listed([f"{amount:g}" for amount in train.fine_tune.amounts], 20)
        yield f"Of {shares} times that copy's change, a site kept the best in validation."


def _privacy(run: Run) -> Iterator[str]:
    privacy, guarantee = run.params.privacy, run.bundle.privacy
    if privacy.dp and guarantee:
        how = f"DP-SGD (Abadi et al., 2016) with gradients clipped at {privacy.dp.clip:g}"
        if not run.params.train.in_rounds:
            how = "the Gaussian mechanism, with features of unit length"
        whose = "What the sites lent" if run.params.borrows_privately else "Training"
        yield (
            f"{whose} used {how} and a noise "
            f"multiplier of at least {run.metrics['privacy/noise_multiplier']:.3g}, which gives "
            f"epsilon {rounded_up(guarantee.epsilon)} at delta {guarantee.delta:g} per training "
            f"{guarantee.unit} over the whole run"
            + ("." if guarantee.holds else "; the noise was seeded, so no guarantee holds.")
        )
        if privacy.dp.epsilon and privacy.dp.noise_multiplier:
            yield f"A site stopped before it would have passed epsilon {privacy.dp.epsilon:g}."
    if privacy.secure_aggregation and run.secure:
        yield "All sums used secure aggregation, by pairwise masks (Bonawitz et al., 2017)."


def _statistics(run: Run, settings: Evaluate) -> Iterator[str]:
    unit = (
        ("case" if run.bundle.has_cases else "image")
        if settings.unit == "image"
        else f"patient, by the {settings.pooling} of their images"
    )
    how = (
        "score intervals (Wilson, 1927, for shares; Newcombe, 2006, for the AUC) whose variance "
        "was corrected by"
    )
    if run.params.segments:
        how = "intervals from"
        yield MASK_METRICS
    yield (
        f"Metrics are per {unit}, with 95% {how} {settings.resamples:,} bootstrap resamples of "
        "whole groups. Differences are paired, with Student's intervals. The overall gain is the "
        "plain mean of the gains within sites, with Welch's interval, and the sites' verdicts "
        "have Bonferroni's correction."
    )
    if run.bundle.outcome.kind in ("ordinal", "number"):
        yield "Kappa was weighted quadratically. " * run.bundle.target.is_ordered + (
            "Errors and agreement have Student's intervals from the same resamples."
        )
    if run.deployed:
        yield (
            "For figures of all sites together, each site sent only sums over its groups and "
            "their variances, from which the resamples were drawn."
        )


def _decisions(run: Run, calibrated: Calibrated | None) -> Iterator[str]:
    if calibrated and not run.params.segments:
        rules, sites = calibrated.adjustments.values(), calibrated.summary.sites
        warmed = any(one.statistics for one in rules) or any(sites.get("warmed_up", ()))
        temperatures = [*(one.temperature for one in rules), *sites.get("temperature", ())]
        steps = ["BatchNorm warm-up"] if warmed else []
        if any(own.rescales for one in rules for own in one.questions.values()):
            steps.append("Platt scaling of each finding or cut")
        if run.bundle.target.is_exclusive and any(value != 1 for value in temperatures):
            shifts = calibrated.settings.operating_point and is_measured(calibrated.run.model_dir)
            offsets = " with an offset for each class (Alexandari et al., 2020)" * shifts
            steps.append(f"temperature scaling{offsets}")
        if steps:
            yield f"The model was then calibrated by {' and '.join(steps)}, on {calibrated.source}."
        rule = rule_in_words(calibrated.run.bundle)
        yield f"It predicts {rule}. No test image had a part in that rule."
