import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage.morphology import thin

from deepsup.recipes.edges._matching import Matching, count_matches


@given(st.integers(0, 9999), st.integers(1, 12), st.integers(1, 12), st.sampled_from([0, 1000]))
def test_the_matching_stays_optimal_as_vertices_come_and_go(seed, left, right, bonus):
    random = np.random.default_rng(seed)
    worth = (random.integers(1, 9, (left, right)) + bonus) * (random.random((left, right)) < 0.4)
    links = [[(left + j, int(w)) for j, w in enumerate(row) if w] for row in worth]
    links += [[(i, int(w)) for i, w in enumerate(column) if w] for column in worth.T]
    matching, present = Matching(links, present=left), np.zeros(right, bool)
    for j in random.integers(right, size=40):
        (matching.remove if present[j] else matching.add)(left + j)
        present[j] ^= True
        pairs = [(i, j) for i, j in enumerate(matching.partner[:left]) if j >= 0]
        assert all(matching.partner[j] == i and present[j - left] for i, j in pairs)
        best = (worth * present)[linear_sum_assignment(worth * present, maximize=True)].sum()
        assert sum(worth[i, j - left] for i, j in pairs) == best


def test_counts_equal_a_fresh_dense_assignment_at_each_threshold():
    random = np.random.default_rng(0)
    levels, people = np.zeros((300, 400), np.int16), np.zeros((3, 300, 400), bool)
    levels[:30, -40:] = random.integers(0, 7, (30, 40)) * (random.random((30, 40)) < 0.4)
    people[:, :30, -40:] = random.random((3, 30, 40)) < [[[0.02]], [[0.05]], [[0.15]]]
    for threshold, (found, marked, right, predicted) in enumerate(count_matches(levels, people, 6)):
        line = np.argwhere(thin(levels > threshold))
        matched = []
        for person in people:
            distance = cdist(line, np.argwhere(person))
            rows, columns = linear_sum_assignment(np.where(distance <= 3.75, distance, 1e4))
            matched += rows[distance[rows, columns] <= 3.75].tolist()
        assert (found, marked, predicted) == (len(matched), people.sum(), len(line))
        assert abs(right - len(set(matched))) <= 6  # equally near pixels may be taken either way
