"""The benchmark's one-to-one matching of predicted pixels with an annotator's, at every threshold.

Solving each threshold afresh repeats nearly all of the work, since the next one adds only a few pixels.
So one optimal matching is kept, and repaired for each pixel that comes or goes.
"""

import math
from heapq import heappop, heappush
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from deepsup.recipes.edges._thinning import thin

TOLERANCE = 0.0075  # of the image's diagonal
_UNIT = 100  # distances are whole hundredths of a pixel, as in the benchmark, so all sums are exact
_OUTLIER = 100  # what an unmatched pixel costs, in tolerances

Links = list[list[tuple[int, int]]]


class Matching:
    """A matching of greatest worth in a bipartite graph whose vertices come and go: the Hungarian method.

    ``links[v]`` lists ``(neighbour, worth)``. Every vertex has a price of at least 0. The matching is optimal
    as long as no link is worth more than its two prices, a matched link is worth exactly that, and an
    unmatched vertex has price 0. An absent vertex has an infinite price, which no link can meet.
    """

    def __init__(self, links: Links, present: int) -> None:
        """The first ``present`` vertices, which must be of one side, are there from the start."""
        self.links = links
        self.partner = [-1] * len(links)
        self.price = [0.0] * present + [math.inf] * (len(links) - present)

    def add(self, vertex: int) -> None:
        price, offer = self.price, 0.0
        for other, worth in self.links[vertex]:
            if worth - price[other] > offer:
                offer = worth - price[other]
        price[vertex] = offer
        if offer:
            self._settle(vertex)

    def remove(self, vertex: int) -> None:
        other = self.partner[vertex]
        self.price[vertex] = math.inf
        if other >= 0:
            self.partner[vertex] = self.partner[other] = -1
            self._settle(other)

    def _settle(self, start: int) -> None:
        """Repair an unmatched vertex with a price, by Dijkstra's search for the cheapest chain of swaps.

        The chain ends at an unmatched vertex of the other side, or at one of this side that gives way.
        """
        links, partner, price = self.links, self.partner, self.price
        cheapest, last, taken = price[start], start, -1
        reached: dict[int, float] = {}
        came_from: dict[int, int] = {}
        queue: list[tuple[float, int]] = []
        passed = []
        vertex, cost = start, 0.0
        while True:
            base = cost + price[vertex]
            if base < cheapest:
                cheapest, last, taken = base, vertex, -1
            for other, worth in links[vertex]:
                total = base + price[other] - worth
                if total < cheapest:
                    if partner[other] < 0:
                        cheapest, last, taken = total, vertex, other
                    elif other not in reached or total < reached[other]:
                        reached[other], came_from[other] = total, vertex
                        heappush(queue, (total, other))
            while queue:
                cost, other = heappop(queue)
                if cost == reached[other]:
                    break
            else:
                break
            if cost >= cheapest:
                break
            passed.append(other)
            vertex = partner[other]

        price[start] -= cheapest
        for other in passed:
            price[other] += cheapest - reached[other]
            price[partner[other]] -= cheapest - reached[other]
        while True:
            given_up, partner[last] = partner[last], taken
            if taken >= 0:
                partner[taken] = last
            if last == start:
                return
            last, taken = came_from[given_up], given_up


def count_matches(levels: NDArray[np.int16], annotators: NDArray[np.bool_], thresholds: int) -> NDArray[np.int64]:
    """For each threshold: the annotators' pixels (found, all) and the predicted pixels (right, all).

    ``levels`` is ``(H, W)``: how many thresholds each pixel reaches. ``annotators`` is ``(annotators, H, W)``.
    """
    lines = [np.flatnonzero(thin(levels > threshold)) for threshold in range(thresholds)]
    predicted = np.unique(np.concatenate(lines))
    shown = np.zeros((thresholds + 1, len(predicted)), bool)
    for row, line in zip(shown, lines, strict=False):
        row[np.searchsorted(predicted, line)] = True

    found = np.zeros(thresholds, np.int64)
    right = np.zeros((thresholds, len(predicted)), bool)
    for annotator in annotators:
        near, links = _link(annotator, predicted)
        marked = len(links) - len(near)
        matching = Matching(links, present=marked)
        for threshold in reversed(range(thresholds)):
            now, before = shown[threshold, near], shown[threshold + 1, near]
            for vertex in (np.flatnonzero(now & ~before) + marked).tolist():
                matching.add(vertex)
            # Second, because a pixel that thinning drops has usually just been given a stand-in.
            for vertex in (np.flatnonzero(before & ~now) + marked).tolist():
                matching.remove(vertex)
            partners = np.array(matching.partner[:marked], np.int64)
            matched = near[partners[partners >= 0] - marked]
            found[threshold] += len(matched)
            right[threshold, matched] = True
    return np.stack([found, np.full(thresholds, annotators.sum()), right.sum(1), shown[:-1].sum(1)], axis=1)


def _link(annotator: NDArray[np.bool_], predicted: NDArray[np.intp]) -> tuple[NDArray[np.intp], Links]:
    """Those of ``predicted`` (flat positions) within reach of the annotator's pixels, and the graph of both.

    The annotator's pixels are the first vertices. A link is worth the two outliers it saves, less its length.
    """
    tolerance = TOLERANCE * math.hypot(*annotator.shape)
    reach = int(tolerance)
    steps = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)
    lengths = np.hypot(*steps)
    order = np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths <= tolerance)]
    worths = math.ceil(2 * _OUTLIER * tolerance * _UNIT) - np.rint(lengths[order] * _UNIT)

    numbers = np.full(annotator.shape, -1)
    numbers.flat[predicted] = np.arange(len(predicted))
    rows, columns = np.argwhere(annotator).T[:, :, None] + steps[:, None, order] + reach
    around = np.pad(numbers, reach, constant_values=-1)[rows, columns]
    step, mark = np.nonzero(around.T >= 0)
    near, pixel = np.unique(around[mark, step], return_inverse=True)

    # Each list runs from the nearest neighbour outwards, which lets a search bound its cost early.
    pixel += len(around)
    tails, heads = np.concatenate([mark, pixel]), np.concatenate([pixel, mark])
    by_tail = np.argsort(tails, kind="stable")
    links = list(zip(heads[by_tail].tolist(), np.tile(worths[step], 2)[by_tail].tolist(), strict=True))
    ends = np.bincount(tails, minlength=len(around) + len(near)).cumsum().tolist()
    return near, [links[start:end] for start, end in pairwise([0, *ends])]
