"""A micro-batch knows which labels of the global batch it holds."""

import numpy as np
import pytest

from loraga.data.batches.prefixes import NO_SHARING, Sharing
from loraga.data.batches.rows import IGNORE
from loraga.parallel.batches import Packer
from loraga.parallel.layout import Layout
from tests.support import ours, tiny


@pytest.mark.parametrize("sharing", [NO_SHARING, Sharing()])
@pytest.mark.parametrize("stages", [1, 2])
def test_each_label_is_found_once_over_the_replicas_and_the_parts(sharing, stages):
    rows = ours.as_rows(tiny.token_rows(9, seed=3))
    rows += rows[:2]  # These are the very same objects.
    labels = np.concatenate([row.labels[row.labels != IGNORE] for row in rows])
    owners = np.repeat(range(len(rows)), [row.label_count for row in rows])
    places = []
    for replica in range(3):
        packer = Packer(Layout(stages=stages, dp_rank=replica, dp_degree=3), sharing=sharing)
        for batch in packer.batches_by_part(rows, [(slice(4), 2), (slice(4, None), 1)]):
            own = batch.labels[batch.labels != IGNORE]
            assert batch.take(labels).tolist() == (own.tolist() or [0])
            assert batch.row_numbers.tolist() == owners[batch.label_places].tolist()
            places += batch.label_places.tolist()
    assert sorted(places) == list(range(len(labels)))
