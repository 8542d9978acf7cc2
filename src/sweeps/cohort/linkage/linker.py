"""Accumulate evidence that rows are one person, as the connected components of all links."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sweeps.cohort.linkage.groupings import Grouping, Similarity, measure_agreement, measure_similarity
from sweeps.cohort.linkage.neighbours import find_close_pairs
from sweeps.sets import Floats, Ints

_MAX_COMPONENT_FRACTION = 0.25  # of the cohort: inferred links that join more rows than that are wrong
_SAFE_COMPONENT_SIZE = 8
_MAX_RATIO_DESPITE_CONFLICT = 0.5  # rows this similar are one person, even if their sex or birth date differs


@dataclass
class Linker:
    """`group_ids` has, for each row, the lowest row index that it is linked to.

    `links` has, by evidence, the pairs that joined rows which were still apart. `rejected` names dropped evidence.
    """

    group_ids: Ints
    links: dict[str, Ints] = field(default_factory=dict)
    rejected: list[str] = field(default_factory=list)

    def add_pairs(self, evidence: str, pairs: Ints, *, certain: bool = False) -> None:
        if not self._try_pairs(evidence, pairs, certain):
            self.rejected.append(evidence)

    def add_close_rows(self, evidence: str, coordinates: Sequence[Floats]) -> None:
        """Link rows that are close in `coordinates`. Tighten the threshold while a component would be oversized."""
        for close in (close for values in coordinates for close in find_close_pairs(values, self.group_ids)):
            limits = close.expected_counts.max(initial=0) * np.logspace(0, -4, 9)
            if not any(
                self._try_pairs(evidence, close.pairs[:, close.expected_counts <= limit], False) for limit in limits
            ):
                self.rejected.append(evidence)

    def add_confirmed_groupings(
        self,
        candidates: Sequence[tuple[str, Grouping]],
        max_ratios: Mapping[str, float],
        coordinates: Sequence[Floats],
        fixed_columns: Sequence[Floats] = (),
    ) -> dict[str, Similarity]:
        """Link by each candidate whose rows are similar, most similar first. Return the similarity by evidence.

        A later candidate is tested on the pairs that it would add, so one that merges whole people is left out.
        """

        def confirm_grouping(evidence: str, grouping: Grouping, group_ids: Ints) -> Similarity | None:
            agreement = measure_agreement(grouping, group_ids, fixed_columns)
            similarity = measure_similarity(grouping, group_ids, coordinates)
            max_ratio = min(max_ratios[evidence], _MAX_RATIO_DESPITE_CONFLICT if agreement < 0 else 1)
            return similarity if agreement > 0 or similarity.ratio < max_ratio else None

        confirmed = [
            (similarity, evidence, grouping)
            for evidence, grouping in candidates
            if grouping.could_identify_people and (similarity := confirm_grouping(evidence, grouping, self.group_ids))
        ]
        # Among equally similar groupings, the coarsest covers all of a person's rows.
        confirmed.sort(key=lambda item: (round(item[0].ratio, 1), np.count_nonzero(item[2].sizes)))
        accepted: dict[str, Similarity] = {}
        for similarity, evidence, grouping in confirmed:
            if not accepted or confirm_grouping(evidence, grouping, self.group_ids):
                self.add_pairs(evidence, grouping.list_pairs())
                accepted.setdefault(evidence, similarity)
        return accepted

    def _try_pairs(self, evidence: str, pairs: Ints, certain: bool) -> bool:
        pairs, row_count = pairs[:, self.group_ids[pairs[0]] != self.group_ids[pairs[1]]], len(self.group_ids)
        if not pairs.shape[1]:
            return True
        graph = coo_array((np.ones(pairs.shape[1]), tuple(self.group_ids[pairs])), shape=(row_count, row_count))
        components = connected_components(graph, directed=False)[1][self.group_ids]
        limit = max(_MAX_COMPONENT_FRACTION * row_count, _SAFE_COMPONENT_SIZE, int(np.bincount(self.group_ids).max()))
        if not certain and np.bincount(components).max() > limit:
            return False
        _, first_rows, indices = np.unique(components, return_index=True, return_inverse=True)
        self.group_ids = first_rows[indices]
        self.links[evidence] = np.hstack([self.links.get(evidence, pairs[:, :0]), pairs])
        return True
