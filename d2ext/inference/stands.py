"""Counting detections per polygon of a layer, such as forest stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from numpy.typing import NDArray

from d2ext.atomic import atomic_output
from d2ext.errors import InputError
from d2ext.formats import layers
from d2ext.formats.fields import text_of
from d2ext.formats.text import some
from d2ext.inference.results import Result
from d2ext.inference.spreadsheet import write_csv


@dataclass(frozen=True)
class Stands:
    layer: layers.Layer

    @classmethod
    def read(cls, path: Path, layer_name: str | None = None) -> Self:
        names = layers.layer_names(path)
        if layer_name not in names and (layer_name or len(names) != 1):
            raise InputError(f"{path}: has the layers {some(names, 10)}. Name one with --layer.")
        layer = layers.read_layer(path, layer_name or names[0])
        if set(shapely.get_dimensions(layer.geometries)) - {-1} != {2}:  # -1 is a missing shape
            raise InputError(f"{path}: must hold polygons, and nothing else. Give the stands.")
        return cls(layer)

    def count(
        self, results: Sequence[Result], labels: Sequence[str]
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the (stands, labels) counts of centers, and which stands any image touches."""
        counts = np.zeros((len(self.layer.ids), len(labels)), np.int64)
        seen = np.zeros(len(counts), bool)
        for result in results:
            if result.info.transform is None:
                continue
            rows, shapes = self.layer.in_pixels(result.info)
            seen[rows] = True
            centers = shapely.points(result.found.polygons.mean(axis=1))
            stand, found = shapely.STRtree(centers).query(shapely.make_valid(shapes), "intersects")
            # A center on a shared border counts once, for the first stand.
            first = np.unique(found, return_index=True)[1]
            inside = shapely.contains(shapes[stand], centers[found])
            inside[first] |= ~np.isin(found[first], found[inside])
            columns = [labels.index(name) for name in result.found.names[found[inside]]]
            np.add.at(counts, (rows[stand[inside]], np.array(columns, int)), 1)
        return counts, seen

    def write_counts(self, path: Path, results: Sequence[Result], labels: Sequence[str]) -> int:
        """Write a row per stand, with its attributes, and return how many stands were seen.

        The counts of a stand that no image touches are left empty, since they are not zero.
        """
        counts, seen = self.count(results, labels)
        columns = self.layer.columns
        rows = (
            [
                int(number),
                *(_attribute(column[row]) for column in columns.values()),
                *(counts[row].tolist() if seen[row] else [""] * len(labels)),
            ]
            for row, number in enumerate(self.layer.ids)
        )
        with atomic_output(path) as draft:
            write_csv(draft, ["fid", *columns, *(f"count_{name}" for name in labels)], rows)
        return int(seen.sum())


def _attribute(value: object) -> object:
    return value if isinstance(value, int | float) else text_of(value)
