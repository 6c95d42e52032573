import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from backthrough.tasks.shared.boosted_trees import BoostedTrees


@pytest.fixture(scope="module")
def fitted():
    x = np.random.default_rng(0).normal(size=(500, 4)).round(1).astype(np.float32)
    targets = {"squared_error": x[:, 0] * x[:, 1], "absolute_error": np.sin(3 * x[:, 2]) + 5}
    return x, [HistGradientBoostingRegressor(loss=loss, max_iter=9).fit(x, y) for loss, y in targets.items()]


def test_the_arrays_predict_as_scikit_learn_does(fitted):
    x, models = fitted
    trees = BoostedTrees.restore(BoostedTrees.of(models, [9, 4]).arrays())
    theirs = [models[0].predict(x), list(models[1].staged_predict(x))[3]]
    np.testing.assert_allclose(trees.predict(x).T, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("child", [0, 2, -1, 10**9])
def test_nodes_that_form_no_tree_are_refused(fitted, child):
    arrays = BoostedTrees.of(fitted[1], [2, 2]).arrays()
    arrays["tree_children"][0] = child
    with pytest.raises(ValueError, match="do not form trees"):
        BoostedTrees.restore(arrays)
