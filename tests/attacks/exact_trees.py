"""The exact worst case of a two-class tree ensemble, as a mixed-integer program (Kantchelian et al., 2016)."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp


def leaves(model, size):
    """For each tree, its leaves as (low, high, value): boxes low < x ≤ high, whose values add up to the margin."""
    is_forest = not hasattr(model, "learning_rate")

    def walk(tree, node, low, high):
        if tree.children_left[node] < 0:
            value = tree.value[node, 0]
            return [(low, high, value[1] - value[0] if is_forest else model.learning_rate * value[0])]
        at = np.arange(size) == tree.feature[node]
        left = walk(tree, tree.children_left[node], low, np.where(at, np.minimum(high, tree.threshold[node]), high))
        return left + walk(
            tree, tree.children_right[node], np.where(at, np.maximum(low, tree.threshold[node]), low), high
        )

    far = np.full(size, np.inf)
    return [walk(tree.tree_, 0, -far, far) for tree in np.ravel(np.array(model.estimators_, object))]


def worst_point(trees, x, label, eps, p):
    """The point within eps of x, in the norm p, at which the ensemble is least in favour of the label."""
    trees = [[leaf for leaf in tree if np.linalg.norm(_gap(x, *leaf[:2]), p) < eps] for tree in trees]
    boxes = [leaf for tree in trees for leaf in tree]
    # One variable for each leaf, and one for each threshold: whether x′ has crossed it, coming from x.
    edges = {(j, t) for box in boxes for side in box[:2] for j, t in enumerate(side) if abs(t - x[j]) < eps}
    cuts = {cut: len(boxes) + n for n, cut in enumerate(sorted(edges, key=lambda cut: abs(cut[1] - x[cut[0]])))}
    total, matrix, lows, highs = len(boxes) + len(cuts), [], [], []

    def constrain(terms, low, high):
        row = np.zeros(total)
        row[list(terms)] = list(terms.values())
        matrix.append(row), lows.append(low), highs.append(high)

    start = 0
    for tree in trees:
        constrain(dict.fromkeys(range(start, start + len(tree)), 1), 1, 1)
        for (j, t), cut in cuts.items():
            above = [start + n for n, box in enumerate(tree) if box[0][j] == t]
            below = [start + n for n, box in enumerate(tree) if box[1][j] == t]
            beyond, before = (above, below) if x[j] <= t else (below, above)
            if beyond:
                constrain(dict.fromkeys(beyond, 1) | {cut: -1}, -1, 0)
            if before:
                constrain(dict.fromkeys(before, 1) | {cut: 1}, 0, 1)
        start += len(tree)
    last, costs = {}, {}
    for (j, t), cut in cuts.items():
        nearer, distance = last.get((j, x[j] <= t), (None, 0))
        if nearer is not None:
            constrain({cut: 1, nearer: -1}, -1, 0)
        elif opposite := [c for (k, s), c in cuts.items() if k == j and (x[j] <= s) != (x[j] <= t)][:1]:
            constrain({cut: 1, opposite[0]: 1}, 0, 1)
        last[j, x[j] <= t] = cut, abs(t - x[j])
        costs[cut] = 0 if p == np.inf else abs(t - x[j]) ** p - distance**p
    if p != np.inf:
        constrain(costs, 0, eps**p)

    values = np.r_[[box[2] for box in boxes], np.zeros(len(cuts))] * (1 if label else -1)
    whole = np.r_[np.zeros(len(boxes)), np.ones(len(cuts))]
    solution = milp(values, constraints=LinearConstraint(matrix, lows, highs), integrality=whole, bounds=Bounds(0, 1)).x
    point = x.astype(np.float32)
    for (j, t), cut in cuts.items():
        if solution[cut] > 0.5:
            point[j] = np.nextafter(np.float32(t), np.float32(np.inf if x[j] <= t else -np.inf))
    return point


def _gap(x, low, high):
    return np.maximum(0, np.maximum(low - x, x - high))


def robust(model, x, y, eps, p=np.inf):
    """Whether each example is classified rightly everywhere within eps of it."""
    trees = leaves(model, x.shape[1])
    worst = [worst_point(trees, one.astype(float), label, eps, p) for one, label in zip(x, y, strict=True)]
    return model.predict(np.stack(worst)) == y
