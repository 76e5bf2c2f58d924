"""What each term that `ironmargin theory` prints means."""

import re

# Each term's pattern in the output, and its meaning.
TERMS = {
    "Comp-sum": (
        r"(?i:comp-sum)",
        "the losses of Mao, Mohri and Zhong (2023), which include the cross-entropy, and their paper.",
    ),
    "PSAL": (r"(?i:psal)", "the smooth adversarial loss of Awasthi, Mao, Mohri and Zhong (2023), and their paper."),
    "the papers": (r"the papers", "the two that introduce the losses ADV-COMP-SUM and PSAL."),
    "ironmargin's error bound": (
        r"ironmargin's error bound",
        "an example that can be attacked has at least a known loss, so the mean loss caps the share of such examples.",
    ),
    "clean error": (r"clean error", "the share of examples that the model gets wrong as they are."),
    "adversarial error": (
        r"adversarial error",
        "the share of examples for which some allowed change of the input makes the model wrong.",
    ),
    "supremum over the ball": (r"supremum", "the worst case over all allowed changes of an input."),
    "protocol": (r"protocol", "a fixed list of attacks. An example counts as an error if any of them succeeds."),
    "surrogate loss": (r"surrogate loss", "the loss that training lowers in place of the error."),
    "factor × loss": (r"factor × loss", "the bound's ceiling on the error, with the worst case as attacks found it."),
    "regret": (r"regret", "how far a loss, or for 0/1 regret the error, is above the least possible at each input."),
    "excess risk": (r"excess risk", "a model's mean loss less that of the best model of its kind."),
    "minimizability gap": (
        r"minimizability",
        "what the best model of a kind loses by having to serve all inputs at once.",
    ),
    "H-consistent": (r"H-consistent", "of a loss: a model that minimises it also has the least error of its kind."),
    "symmetric class": (r"symmetric", "a kind of model that treats all labels alike, as usual networks do."),
    "complete class": (r"complete class", "a kind of model whose scores can be any real numbers."),
    "locally ρ-consistent": (
        r"locally ρ-consistent",
        "at each input, some model of this kind keeps its scores ρ apart and in order under every allowed change.",
    ),
    "margin loss": (
        r"margin loss",
        "a count of the rival labels, each worth 1 if it ties or wins, and less down to 0 if it trails by ρ.",
    ),
    "ramp": (r"\bramp\b", "the function by which a rival's worth falls from 1 to 0."),
    "Lipschitz constant": (r"Lipschitz", "a function's steepest slope."),
    "smooth term": (r"smooth term|smooth margin", "how far an attack can move the label's leads over its rivals."),
    "plain norm": (r"(plain|squared) norm", "the smooth term as a length. The squared norm is its square."),
    "form": (r"\bform\b", "whether PSAL scores every rival (sum, constrained) or only the strongest (max, binary)."),
    "auxiliary": (r"auxiliary", "the function that turns a lead over a rival into a loss."),
    "logits": (r"(?i:logits|softmax)", "a model's raw scores. Softmax outputs are the probabilities made from them."),
    "label smoothing": (r"(?i:smoothing)", "moving a share of each label's weight onto all the classes."),
    "Γ_τ": (r"Γ_τ", "the function that turns a regret of the loss into the largest 0/1 regret that it allows."),
    "τ": (r"τ|\btau\b", "which comp-sum loss: 0 is the exponential, 1 the cross-entropy and 2 the absolute error."),
    "ρ": (r"ρ|\brho\b", "the lead over a rival label that counts as safe."),
    "ν": (r"ν|\bnu\b", "the weight of the smooth term."),
    "β": (r"β", "the weight on the difference between the predictions with and without an attack."),
    "angle": (r"\bangle\b", "the direction of a linear classifier's weights in the plane, in radians."),
}


def terms_in(text: str) -> dict[str, str]:
    """The meaning of each term that the text uses, wherever its lines break, and of those that the meanings use."""
    found: dict[str, str] = {}
    while True:
        words = " ".join([*text.split(), *found.values()])
        used = {term: meaning for term, (pattern, meaning) in TERMS.items() if re.search(pattern, words)}
        if used == found:
            return found
        found = used
