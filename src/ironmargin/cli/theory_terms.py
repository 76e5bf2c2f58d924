"""What each term that `ironmargin theory` prints means."""

import re

# Each term's pattern in the output, and its meaning.
TERMS = {
    "the papers": (
        r"the papers|[Nn]either paper",
        "the two that ironmargin implements, called Comp-sum and PSAL here.",
    ),
    "Comp-sum": (
        r"(?i:comp-sum)",
        "the paper by Mao, Mohri and Zhong (2023), and its family of losses, which includes the cross-entropy.",
    ),
    "PSAL": (r"(?i:psal)", "the paper by Awasthi, Mao, Mohri and Zhong (2023), and the loss that it proposes."),
    "TRADES": (r"TRADES", "a widely used loss for robust training, by Zhang and others (2019)."),
    "ironmargin's error bound": (
        r"ironmargin's error bound",
        "every example that can be attacked has at least a known loss, so a low mean loss leaves room for few of them.",
    ),
    "clean error": (r"clean error", "the share of examples that the model gets wrong with no attack."),
    "adversarial error": (
        r"adversarial error",
        "the share of examples for which some allowed change of the input makes the model wrong.",
    ),
    "supremum": (r"supremum", "the worst case over all allowed changes of an input."),
    "protocol": (r"protocol", "a fixed list of attacks. An example counts as an error if any of them succeeds."),
    "surrogate loss": (r"surrogate loss", "the loss that training lowers, since the error itself has no gradient."),
    "factor × loss": (r"factor × loss", "the bound's ceiling on the error, at the worst inputs that attacks found."),
    "factor × excess": (r"factor × excess", "the first sentence's ceiling, at the worst inputs that attacks found."),
    "regret": (
        r"regret",
        "how far a model's loss or error at an input is above the least that is possible there, averaged over inputs.",
    ),
    "H-consistent": (
        r"H-consistent",
        "a loss is H-consistent if, among the models of one kind, those with the least loss also have the least error.",
    ),
    "symmetric": (r"symmetric", "a kind of model is symmetric if it treats all classes alike, as usual networks do."),
    "complete": (r"and complete", "a kind of model is complete if its scores can be any real numbers."),
    "locally ρ-consistent": (
        r"locally ρ-consistent",
        "for each input, some model of this kind gives scores that stay in one order and ρ apart under any attack.",
    ),
    "lead": (r"\bleads?\b", "the score of an example's true class, less the score of another class."),
    "margin loss": (
        r"margin loss",
        "a penalty for each wrong class, which falls from 1 to 0 as the lead over it grows from 0 to ρ. The "
        "adversarial margin loss is its worst case under attack.",
    ),
    "ramp": (r"\bramp\b", "the curve along which the margin loss falls from 1 to 0."),
    "Lipschitz constant": (r"Lipschitz", "a function's steepest slope."),
    "smooth term": (
        r"smooth term|smooth margin",
        "the part of the loss that measures how far an attack moves the leads.",
    ),
    "plain norm": (r"(plain|squared) norm", "the smooth term as a length. The squared norm is its square."),
    "form": (r"\bform\b", "which variant of a loss is used, as its option of that name chooses."),
    "auxiliary": (r"auxiliary", "the function that turns a lead into a loss."),
    "logits": (r"(?i:logits|softmax)", "a model's raw scores. Softmax outputs are the probabilities made from them."),
    "label smoothing": (r"(?i:label.smoothing)", "moving a share of each label's weight onto all the classes."),
    "Γ_τ": (r"Γ_τ", "the function that turns the loss's regret into the largest regret that the clean error can have."),
    "τ (tau)": (
        r"τ|\btau\b",
        "chooses among the comp-sum losses: 0 is the exponential loss, 1 the cross-entropy and 2 the absolute error.",
    ),
    "ρ (rho)": (r"ρ|\brho\b", "the lead that counts as safe."),
    "ν (nu)": (r"ν|\bnu\b", "the weight of the smooth term."),
    "β (beta)": (r"β", "the weight on the difference between the predictions with and without an attack."),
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
