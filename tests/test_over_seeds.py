import numpy as np
import pytest
from scipy import stats

from benchmarks.null_studies import Design, simulate_studies
from fedlens.metrics.intervals import Estimate
from fedlens.metrics.over_seeds import OverSeeds, verdict

VALUES = [0.70, 0.80, 0.78]


def test_with_no_patient_noise_it_is_the_t_interval():
    found = OverSeeds([Estimate(value, np.full(50, value)) for value in VALUES], groups=40)
    for comparisons in (1, 5):
        expected = stats.ttest_1samp(VALUES, 0).confidence_interval(1 - 0.05 / comparisons)
        assert found.interval(comparisons) == pytest.approx(tuple(expected))


def test_seeds_and_patients_by_hand():
    # The seeds' resamples move together, with a variance of 0.0002; the seeds' own is 0.0028.
    found = OverSeeds(
        [Estimate(v, v + np.array([-0.01, 0.01]), limits=(0, 1)) for v in VALUES], groups=11
    )
    reach = np.sqrt(2.2281**2 * 0.0002 + 4.3027**2 * 0.0028 / 3)
    assert found.interval() == pytest.approx((0.76 - reach, 0.76 + reach), abs=1e-5)
    low, high = found.share_interval()
    assert 0.76 - low > reach > high - 0.76


def test_one_seed_covers_the_patients_and_an_undefined_metric_stays_so():
    one = OverSeeds([Estimate(0.5, np.array([0.49, np.nan, 0.51]))], groups=11)
    assert one.interval()[1] == pytest.approx(0.5 + 2.2281 * 0.0002**0.5, abs=1e-5)
    undefined = OverSeeds([Estimate(np.nan, np.full(9, np.nan))] * 2, groups=11)
    assert verdict(*undefined.interval(), margin=0.02) == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.001, 0.1, "better"),
        (-0.01, -0.001, "worse"),
        (-0.019, 0.3, "non-inferior"),
        (-0.021, 0.001, "inconclusive"),
    ],
)
def test_verdicts(low, high, expected):
    assert verdict(low, high, margin=0.02) == expected


@pytest.mark.slow
def test_without_a_true_difference_few_studies_claim_one_and_intervals_cover():
    rates = simulate_studies(Design(cells=3, seeds=3, patients=50, seed_spread=0.15), 200, 100)
    assert rates.false_claim <= 0.06
    assert 0.92 <= rates.mean_covered <= 0.99
    assert 0.93 <= rates.differences_covered <= 0.995
