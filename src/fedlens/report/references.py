"""The works that the methods cite."""

_WORKS = {
    "Abadi et al., 2016": "Deep learning with differential privacy. ACM CCS, 308-318.",
    "Alexandari et al., 2020": "Maximum likelihood with bias-corrected calibration is hard-to-beat "
    "at label shift adaptation. ICML, PMLR 119, 222-232.",
    "Beutel et al., 2020": "Flower: a friendly federated learning research framework. "
    "arXiv:2007.14390.",
    "Bonawitz et al., 2017": "Practical secure aggregation for privacy-preserving machine "
    "learning. ACM CCS.",
    "Chaudhuri et al., 2011": "Differentially private empirical risk minimization. Journal of "
    "Machine Learning Research 12, 1069-1109.",
    "Karimireddy et al., 2020": "SCAFFOLD: stochastic controlled averaging for federated learning. "
    "ICML, 5132-5143.",
    "Li et al., 2020": "Federated optimization in heterogeneous networks. MLSys.",
    "McMahan et al., 2017": "Communication-efficient learning of deep networks from decentralized "
    "data. AISTATS, 1273-1282.",
    "Newcombe, 2006": "Confidence intervals for an effect size measure based on the Mann-Whitney "
    "statistic. Part 2: asymptotic methods and evaluation. Statistics in Medicine 25, 559-573.",
    "Oquab et al., 2024": "DINOv2: learning robust visual features without supervision. "
    "Transactions on Machine Learning Research.",
    "Reddi et al., 2021": "Adaptive federated optimization. ICLR.",
    "Wilson, 1927": "Probable inference, the law of succession, and statistical inference. Journal "
    "of the American Statistical Association 22, 209-212.",
    "Zhang et al., 2015": "Divide and conquer kernel ridge regression: a distributed algorithm "
    "with minimax optimal rates. Journal of Machine Learning Research 16, 3299-3340.",
}


def references(text: str) -> list[str]:
    """List the works that this text cites by author and year."""
    return [f"{name}. {work}" for name, work in _WORKS.items() if name in text]
