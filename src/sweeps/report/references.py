"""Full citations of the works that a report names."""

import re
from collections.abc import Sequence

from sweeps.report.blocks import Section, Text

_CITATIONS = {
    "Akiba et al. 2019": (
        "Akiba T, Sano S, Yanase T, Ohta T, Koyama M (2019). Optuna: a next-generation hyperparameter optimization "
        "framework. Proceedings of KDD 2019, 2623–2631."
    ),
    "Breiman 2001": "Breiman L (2001). Random forests. Machine Learning 45:5–32.",
    "Collins et al. 2024": (
        "Collins GS, Moons KGM, Dhiman P, et al. (2024). TRIPOD+AI statement: updated guidance for reporting "
        "clinical prediction models that use regression or machine learning methods. BMJ 385:e078378."
    ),
    "Hand and Till 2001": (
        "Hand DJ, Till RJ (2001). A simple generalisation of the area under the ROC curve for multiple class "
        "classification problems. Machine Learning 45:171–186."
    ),
    "Holm 1979": (
        "Holm S (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of Statistics "
        "6:65–70."
    ),
    "Holzmüller et al. 2024": (
        "Holzmüller D, Grinsztajn L, Steinwart I (2024). Better by default: strong pre-tuned MLPs and boosted trees "
        "on tabular data. Advances in Neural Information Processing Systems 37."
    ),
    "Jamieson and Talwalkar 2016": (
        "Jamieson K, Talwalkar A (2016). Non-stochastic best arm identification and hyperparameter optimization. "
        "Proceedings of AISTATS 2016, 240–248."
    ),
    "Johnson et al. 2007": (
        "Johnson WE, Li C, Rabinovic A (2007). Adjusting batch effects in microarray expression data using "
        "empirical Bayes methods. Biostatistics 8:118–127."
    ),
    "Ke et al. 2017": (
        "Ke G, Meng Q, Finley T, et al. (2017). LightGBM: a highly efficient gradient boosting decision tree. "
        "Advances in Neural Information Processing Systems 30."
    ),
    "Li and Li 2019": (
        "Li F, Li F (2019). Propensity score weighting for causal inference with multiple treatments. Annals of "
        "Applied Statistics 13:2389–2415."
    ),
    "Li et al. 2018": (
        "Li F, Morgan KL, Zaslavsky AM (2018). Balancing covariates via propensity score weighting. Journal of the "
        "American Statistical Association 113:390–400."
    ),
    "Møller 1993": (
        "Møller MF (1993). A scaled conjugate gradient algorithm for fast supervised learning. Neural Networks "
        "6:525–533."
    ),
    "Nichols and Holmes 2002": (
        "Nichols TE, Holmes AP (2002). Nonparametric permutation tests for functional neuroimaging: a primer with "
        "examples. Human Brain Mapping 15:1–25."
    ),
    "Peng et al. 2021": (
        "Peng H, Gong W, Beckmann CF, Vedaldi A, Smith SM (2021). Accurate brain age prediction with lightweight "
        "deep neural networks. Medical Image Analysis 68:101871."
    ),
    "Tsamardinos et al. 2018": (
        "Tsamardinos I, Greasidou E, Borboudakis G (2018). Bootstrapping the out-of-sample predictions for "
        "efficient and accurate cross-validation. Machine Learning 107:1895–1922."
    ),
    "Vickers and Elkin 2006": (
        "Vickers AJ, Elkin EB (2006). Decision curve analysis: a novel method for evaluating prediction models. "
        "Medical Decision Making 26:565–574."
    ),
    "Vyškovský et al. 2022": (
        "Vyškovský R, Schwarz D, Churová V, Kašpárek T (2022). Structural MRI-based schizophrenia classification "
        "using autoencoders and 3D convolutional neural networks in combination with various pre-processing "
        "techniques. Brain Sciences 12:615."
    ),
}


def build_references_section(sections: Sequence[Section]) -> Section:
    """Return the citation of each work that the text or a caption of `sections` names."""
    texts = (
        block.text if isinstance(block, Text) else block.caption for section in sections for block in section.blocks
    )
    text = re.sub(r"[()]", "", " ".join(texts))
    return Section("References", [Text(citation) for name, citation in _CITATIONS.items() if name in text])
